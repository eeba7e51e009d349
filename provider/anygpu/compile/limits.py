"""Refusing a tensor that kernels could not index or numpy could not hold, whether or not it is ever stored."""

from __future__ import annotations

import math

from anygpu_graph.errors import TooLarge
from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.symbolic.sizes import value_of
from anygpu_kernels.tensor.lazy import LazyTensor

MOST_AXES = 64  # numpy's.
LARGEST_EMPTY = 2**59  # numpy multiplies an empty array's other sizes too.


def refuse_if_too_large(tensor: LazyTensor | None) -> None:
    if tensor is None:
        return
    if tensor.rank > MOST_AXES:
        raise TooLarge(f"a tensor of {tensor.rank} axes is too large: numpy takes at most {MOST_AXES}")
    now = list(map(value_of, tensor.shape))
    if 0 in now and math.prod(filter(None, now)) > LARGEST_EMPTY:
        raise TooLarge(f"the shape {now} is too large, even for an empty tensor")
    # Attention never indexes its scores as a whole. A product that does get stored is refused by its plan.
    if not any(leaf.factors for leaf in tensor.leaves) and tensor.count > MOST_ELEMENTS:
        count = value_of(tensor.count)
        raise TooLarge(f"a tensor of {count:,} elements is too large: kernels take at most {MOST_ELEMENTS:,}")
