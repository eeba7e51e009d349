"""Softmax and the normalisations. Each is a few reductions, which fusion makes one kernel."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.graph import shapes
from anygpu.graph.errors import Error
from anygpu.graph.nodes import INTERNAL
from anygpu.graph.sizes import product
from anygpu.shaders import Value, maths, where

from ..movement import reshape
from ..pointwise import pointwise, widened
from ..reduction import MAXIMUM, reduce
from ..registry import operator
from ..tensor import Tensor
from .reducing import l1_norm, l2_norm, total


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise Error(f"p must be 1 or 2, not {p}")
    x = x.cheap()
    norm = (l1_norm if p == 1 else l2_norm)(widened(x), [shapes.axis_of(axis, x.rank)])
    return pointwise(lambda value, length: where(length == 0, 0, maths.divide(value, length)), x, norm, cost=2)


@dataclass(frozen=True)
class Softmax:
    """Marks a softmax along the last axis, so that a matrix product that reads it can become attention."""

    scores: Tensor
    zeroes_nan: bool


def softmax(x: Tensor, axis: int, zeroes_nan: bool = False) -> Tensor:
    """With `zeroes_nan`, a row that is wholly masked by minus infinity gives zeros."""
    largest = reduce(x, [axis], MAXIMUM)
    weights = pointwise(lambda value, top: maths.exp_nonpositive(value - top), x, largest, dtype=largest.dtype, cost=2)

    def share(weight: Value, summed: Value) -> Value:
        result = weight * (1 / summed)
        return where(maths.is_nan(result), 0, result) if zeroes_nan else result

    result = pointwise(share, weights, total(weights, [axis]), dtype=x.dtype)
    result.made_as = Softmax(x, zeroes_nan) if axis == x.rank - 1 else None
    return result


@operator("Softmax")
def softmax_along(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    axis = shapes.axis_of((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    if opset >= 13 or axis == x.rank - 1:
        return softmax(x, axis)
    return reshape(softmax(reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])]), 1), x.shape)


@operator("SafeSoftmax", domain=INTERNAL)
def safe_softmax(x: Tensor, *, axis: int) -> Tensor:
    return softmax(x, shapes.axis_of(axis, x.rank), zeroes_nan=True)
