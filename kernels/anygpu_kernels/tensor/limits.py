"""Refusing a tensor that kernels could not index or numpy could not hold, whether or not it is ever stored."""

from __future__ import annotations

import math

from anygpu_graph.errors import TooLarge
from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.symbolic.sizes import Dim, same, same_shape, value_of

from .lazy import LazyTensor, Step

MOST_AXES = 64  # numpy's.
LARGEST_EMPTY = 2**59  # numpy multiplies an empty array's other sizes too.


def refuse_if_too_large(tensor: LazyTensor) -> None:
    """Check an operator's result. With symbolic sizes, this records a guard."""
    if tensor.rank > MOST_AXES:
        raise TooLarge(f"a tensor of {tensor.rank} axes is too large: numpy takes at most {MOST_AXES}")
    if value_of(tensor.count) == 0:
        now = list(map(value_of, tensor.shape))
        if math.prod(filter(None, now)) > LARGEST_EMPTY:
            raise TooLarge(f"the shape {now} is too large, even for an empty tensor")
    if not _may_be_scores(tensor):
        refuse_count(tensor.count)


def refuse_large_targets(step: Step) -> None:
    """Check a step that will run. This catches the GEMMs that fused attention did not take over."""
    for view in step.targets:
        refuse_count(view.storage.count, f"{step.origin}: ")


def _may_be_scores(tensor: LazyTensor) -> bool:
    """Whether it is made from a GEMM's result, and has the same rows, columns and count.

    Fused attention indexes such a tensor by batch, row and column, and never as a whole. Any other reader needs the
    GEMM to run, and its result is just as large.
    """
    for leaf in tensor.leaves:
        if leaf.gemm_operands and same(leaf.count, tensor.count):
            sides = [operand.shape[-2] for operand in leaf.gemm_operands]
            if same_shape(sides, tensor.shape[-2:]):
                return True
    return False


def refuse_count(count: Dim, prefix: str = "") -> None:
    """Check a number of elements that a kernel will count through with one index."""
    if count > MOST_ELEMENTS:
        limit = f"kernels take at most {MOST_ELEMENTS:,}"
        raise TooLarge(f"{prefix}a tensor of {value_of(count):,} elements is too large: {limit}")
