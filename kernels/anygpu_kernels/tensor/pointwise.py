"""Lazy elementwise work."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import same, typical
from anygpu_kernels.context import once
from anygpu_shaders.language import Scalar, Value, cast
from anygpu_shaders.language.conversions import wrap

from .lazy import LazyTensor, Width, computed
from .movement import broadcast_to, narrow

COSTLY = 8  # The cost to give a transcendental function.


def pointwise(
    function: Callable[..., Value],
    *inputs: LazyTensor,
    dtype: Scalar | None = None,
    cost: int = 1,
    width: Width | None = None,
) -> LazyTensor:
    """Apply a function of values to broadcast tensors. By default the result has the first one's type."""
    type = dtype or inputs[0].dtype
    layouts = [tensor.layout for tensor in inputs]
    shape = once(("broadcast", *layouts), lambda: shapes.broadcast(*(layout.shape for layout in layouts)))
    operands = [broadcast_to(tensor, shape) for tensor in inputs]
    if any(layout.is_broadcast for layout in layouts) and (narrowed := _without_repeats(operands)) != operands:
        return broadcast_to(pointwise(function, *narrowed, dtype=type, cost=cost, width=width), shape)
    whole = [operand for operand in operands if not operand.layout.is_broadcast]
    # Of two layouts, the one that is not row-major was chosen for a reason.
    row_major = (len(shape) - 1,)
    if len({each.layout.order for each in whole}) > 1:
        whole.sort(key=lambda each: (each.layout.order[-1:] == row_major, -_largest_read(each)))
    return computed(
        shape,
        type,
        lambda *indices: wrap(function(*(operand[indices] for operand in operands)), type),
        operands,
        cost=cost,
        width=width,
        order=whole[0].layout.order if whole else None,
        move=lambda layout: layout,
        tilings=next((operand.tilings for operand in operands if operand.tilings), ()),
    )


def _without_repeats(operands: list[LazyTensor]) -> list[LazyTensor]:
    """One position of each axis along which all the operands repeat, as an expanded padding mask does."""
    for axis, size in enumerate(operands[0].shape):
        if not same(size, 1) and all(same(each.layout.strides[axis], 0) for each in operands):
            operands = [narrow(each, axis, 0, 1) for each in operands]
    return operands


def _largest_read(tensor: LazyTensor) -> int:
    """The size of the largest storage that it reads."""
    return max((typical(leaf.count) for leaf in tensor.leaves), default=0)


def convert(x: LazyTensor, dtype: Scalar) -> LazyTensor:
    """Cast, with the rounding or wrapping of the new type."""
    if x.dtype is dtype:
        return x
    result = pointwise(lambda value: cast(value, dtype), x, dtype=dtype)
    if dtype.is_float:
        result.made_as, result.stays_lazy = x.made_as, x.stays_lazy
    return result


def widened(x: LazyTensor) -> LazyTensor:
    """A float16 or bfloat16 tensor as float32, so that what is stored on the way to a result is exact."""
    if not x.dtype.is_float or x.dtype.bits >= 32:
        return x
    if x.storage:
        return dataclasses.replace(x, dtype=x.dtype.register)
    return pointwise(lambda value: value, x, dtype=x.dtype.register, cost=0)
