"""Refusing a tensor that kernels could not index, whether or not it is ever stored."""

from __future__ import annotations

import math

from anygpu.graph.errors import Error
from anygpu.graph.limits import MOST_ELEMENTS
from anygpu.graph.sizes import Size, value_of
from anygpu.kernels.tensor import Tensor


def refuse_if_too_large(tensor: Tensor | None) -> None:
    if tensor is None:
        return
    # Sizes far from the limit record no guard, which every run with new sizes would pay for.
    if math.prod(max(size.samples) if isinstance(size, Size) else size for size in tensor.shape) <= MOST_ELEMENTS:
        return
    # Attention never indexes its scores as a whole. A product that does get stored is refused by its plan.
    if not any(leaf.factors for leaf in tensor.leaves) and tensor.count > MOST_ELEMENTS:
        count = value_of(tensor.count)
        raise Error(f"a tensor of {count:,} elements is too large: kernels take at most {MOST_ELEMENTS:,}")
