"""Folding float16 and bfloat16 as the kernels compute them: in float32, rounded only where a result is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu_graph.nodes import MOVEMENTS
from anygpu_graph.symbolic.known import Known

# They use an input's type or shape, or compute in that type.
TYPED = ("CastLike", "DequantizeLinear", "EyeLike", "MelWeightMatrix", "QuantizeLinear", "Shape", "Size")
# They do no arithmetic, so a weight can pass through them as it is.
EXACT = ("Cast", "Concat", *MOVEMENTS)


class Rounded(Known):
    """A 16-bit result that remembers its float32 value, as a fused kernel does in its registers."""

    __slots__ = ("wide",)

    def __init__(self, wide: Known, dtype: np.dtype[Any]) -> None:
        super().__init__(wide.array.astype(dtype), dtype)
        self.wide = wide


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.name in ("float16", "bfloat16")


def narrow_type(op_type: str, inputs: Sequence[Known]) -> np.dtype[Any] | None:
    """The 16-bit type of a node that is to be computed in float32, or else None."""
    floats = [each for each in inputs if "float" in each.dtype.name]
    if not floats or not is_narrow(floats[0].dtype) or op_type in TYPED or any(each.is_symbolic for each in inputs):
        return None
    if op_type in EXACT and not any(isinstance(each, Rounded) for each in floats):
        return None
    return floats[0].dtype


def widened(x: Known) -> Known:
    if isinstance(x, Rounded):
        return x.wide
    return Known.of(x.array, np.float32) if is_narrow(x.dtype) else x
