"""Tensors that are computed from their indices."""

from __future__ import annotations

import math

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.functions import range_length
from anygpu_graph.symbolic.sizes import Dim, ceil_div, derive
from anygpu_kernels.tensor.constants import from_array, number
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_shaders.language import I32, Index, Value, cast, fma, where
from anygpu_shaders.language.conversions import wrap
from anygpu_shaders.language.index import LIMIT

from .arguments import of_one_type, sizes_in, type_of
from .registry import operator


def _integer_length(start: Dim, limit: Dim, delta: Dim) -> Dim:
    if delta == 0:
        raise Error("its step is 0")
    span, step = (limit - start, delta) if delta > 0 else (start - limit, -delta)
    return ceil_div(span, step) if span > 0 else 0


@operator("Range")
def range_of(start: LazyTensor, limit: LazyTensor, delta: LazyTensor, *, stash_type: int = 1) -> LazyTensor:
    """Range. Each element is start + i * delta, so rounding errors do not pile up along the range."""
    dtype = of_one_type(start, limit, delta)[0].dtype
    if any(tensor.count != 1 for tensor in (start, limit, delta)):
        raise Error("its start, limit and step must be single numbers")
    first, last, step = (tensor.values()[0] for tensor in (start, limit, delta))
    if dtype.is_float:
        length = derive(range_length, first, last, step, dtype.register.name, least=0)
    else:
        length = _integer_length(first, last, step)

    def element(index: Index) -> Value:
        return wrap(fma(Value(index.op).to(dtype), number(step, dtype), number(first, dtype)), dtype)

    return computed([length], dtype, element)


@operator("ConstantOfShape")
def constant_of_shape(shape: LazyTensor, *, value: np.ndarray | None = None) -> LazyTensor:
    fill = np.float32(0) if value is None else value.reshape(())
    return broadcast_to(from_array(fill), sizes_in(shape))


@operator("EyeLike")
def eye_like(like: LazyTensor, *, dtype: int | None = None, k: int = 0) -> LazyTensor:
    if like.rank != 2:
        raise Error(f"its input must be a matrix, not of shape {list(like.shape)}")
    type = like.dtype if dtype is None else type_of(dtype)
    diagonal = max(-LIMIT, min(k, LIMIT))
    return computed(like.shape, type, lambda row, column: (column - row == diagonal).to(type))


@operator("Trilu")
def triangle(x: LazyTensor, k: LazyTensor | None = None, *, upper: int = 1) -> LazyTensor:
    if x.rank < 2 or (k and k.count != 1):
        raise Error("it takes a tensor of rank 2 or more, and one diagonal")
    diagonal = reshape(k, ()) if k else from_array(0, I32)

    def element(*place: Index) -> Value:
        distance = Value((place[-1] - place[-2]).op).to(diagonal.dtype)
        return where(distance >= diagonal[()] if upper else distance <= diagonal[()], x[place], 0)

    return computed(x.shape, x.dtype, element, [x, diagonal], cost=2, order=x.layout.order)


@operator("OneHot")
def one_hot(indices: LazyTensor, depth: LazyTensor, values: LazyTensor, *, opset: int, axis: int = -1) -> LazyTensor:
    if depth.count != 1 or values.count != 2:
        raise Error("it takes one depth, and two values")
    classes = derive(math.trunc, depth.values()[0]) if depth.dtype.is_float else depth.values()[0]
    if classes < 0:
        raise Error(f"its depth is {classes!r}")
    axis, indices, values = shapes.axis_of(axis, indices.rank + 1), indices.cheap(), reshape(values, [2])

    def element(*place: Index) -> Value:
        index = indices[place[:axis] + place[axis + 1 :]]
        index = cast(index, I32) if index.type.is_float else index
        is_on = index == place[axis].to(index.type)
        if opset >= 11 and index.type.kind == "int":
            is_on |= index == (place[axis] - classes).to(index.type)
        return where(is_on, values[1], values[0])

    shape = (*indices.shape[:axis], classes, *indices.shape[axis:])
    return computed(shape, values.dtype, element, [indices, values], cost=3)
