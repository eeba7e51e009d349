"""Refusing a tensor that kernels could not index or numpy could not hold, whether or not it is ever stored."""

from __future__ import annotations

import math

from anygpu_graph.errors import Error
from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.symbolic.sizes import Dim, Size, value_of
from anygpu_kernels.tensor.lazy import LazyTensor

MOST_AXES = 64  # numpy's.
LARGEST_EMPTY = 2**59  # numpy multiplies an empty array's other sizes too.


def top_of_class(size: Dim) -> int:
    """A plan serves whole classes of sizes."""
    return max(size.samples) if isinstance(size, Size) else size


def refuse_if_too_large(tensor: LazyTensor | None) -> None:
    if tensor is None:
        return
    if tensor.rank > MOST_AXES:
        raise Error(f"a tensor of {tensor.rank} axes is too large: numpy takes at most {MOST_AXES}")
    largest = list(map(top_of_class, tensor.shape))
    if 0 in largest and math.prod(filter(None, map(value_of, tensor.shape))) > LARGEST_EMPTY:
        raise Error(f"the shape {list(map(value_of, tensor.shape))} is too large, even for an empty tensor")
    # Sizes far from the limit record no guard, which every run with new sizes would pay for.
    if math.prod(largest) <= MOST_ELEMENTS:
        return
    # Attention never indexes its scores as a whole. A product that does get stored is refused by its plan.
    if not any(leaf.factors for leaf in tensor.leaves) and tensor.count > MOST_ELEMENTS:
        count = value_of(tensor.count)
        raise Error(f"a tensor of {count:,} elements is too large: kernels take at most {MOST_ELEMENTS:,}")
