"""Reading and checking the inputs and attributes that many operators have."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.tensor.constants import scalar_type
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import reshape
from anygpu_shaders.language import Scalar


def type_of(code: int) -> Scalar:
    """The type that an attribute names by its number in TensorProto."""
    return scalar_type(ir.DataType(code).numpy())


def of_one_type(*tensors: LazyTensor) -> tuple[LazyTensor, ...]:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise Error(f"its inputs must have one type, but are {' and '.join(str(t.dtype) for t in tensors)}")
    return tensors


def scalar(x: LazyTensor, name: str) -> LazyTensor:
    if x.count != 1:
        raise Error(f"its {name} must be one number, but has the shape {list(x.shape)}")
    return reshape(x, ())


def scalar_value(x: LazyTensor, name: str) -> Any:
    """The one number, perhaps symbolic, of an input that decides a shape."""
    scalar(x, name)
    return x.values()[0]


def sizes_in(shape: LazyTensor) -> tuple[Dim, ...]:
    sizes = tuple(shape.values())
    if any(size < 0 for size in sizes):
        raise Error(f"the shape {list(sizes)} has a negative size")
    return sizes
