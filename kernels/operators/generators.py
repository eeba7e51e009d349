"""Tensors that are computed from their indices alone."""

from __future__ import annotations

import numpy as np

from anygpu.graph import shapes
from anygpu.graph.errors import Error
from anygpu.graph.sizes import Dim, ceil_div, derive
from anygpu.shaders import Index, Value, fma
from anygpu.shaders.conversions import wrap

from ..constants import from_array, number
from ..movement import broadcast_to
from ..registry import operator
from ..tensor import Tensor, computed
from .arithmetic import of_one_type
from .shaping import sizes_in


def _integer_length(start: Dim, limit: Dim, delta: Dim) -> Dim:
    if delta == 0:
        raise Error("its step is 0")
    span, step = (limit - start, delta) if delta > 0 else (start - limit, -delta)
    return ceil_div(span, step) if span > 0 else 0


@operator("Range")
def range_of(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """Each element is start + i * delta, so rounding errors do not pile up along the range."""
    dtype = of_one_type(start, limit, delta)[0].dtype
    if any(tensor.count != 1 for tensor in (start, limit, delta)):
        raise Error("its start, limit and step must be single numbers")
    first, last, step = (tensor.values()[0] for tensor in (start, limit, delta))
    if dtype.is_float:
        length = derive(shapes.range_length, first, last, step, dtype.register.numpy, least=0)
    else:
        length = _integer_length(first, last, step)

    def element(index: Index) -> Value:
        return wrap(fma(Value(index.op).to(dtype), number(step, dtype), number(first, dtype)), dtype)

    return computed([length], dtype, element)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    fill = np.float32(0) if value is None else value.reshape(())
    return broadcast_to(from_array(fill), sizes_in(shape))
