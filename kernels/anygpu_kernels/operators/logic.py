"""Comparisons, logic, and work on bits."""

from __future__ import annotations

import operator as python
from collections.abc import Callable

from anygpu_graph.errors import Error
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, Index, Value, where
from anygpu_shaders.language.conversions import pack, unpack

from .arguments import of_one_type, type_of
from .arithmetic import binary, unary
from .registry import operator


def comparison(op_type: str, function: Callable[[Value, Value], Value]) -> None:
    operator(op_type)(lambda a, b: pointwise(function, *of_one_type(a, b), dtype=BOOL))


comparison("Equal", python.eq)
comparison("Less", python.lt)
comparison("LessOrEqual", python.le)
comparison("Greater", python.gt)
comparison("GreaterOrEqual", python.ge)
for _prefix in ("", "Bitwise"):
    unary(f"{_prefix}Not", python.invert)
    binary(f"{_prefix}And", python.and_)
    binary(f"{_prefix}Or", python.or_)
    binary(f"{_prefix}Xor", python.xor)


@operator("Where")
def choose(condition: LazyTensor, if_true: LazyTensor, if_false: LazyTensor) -> LazyTensor:
    if condition.dtype is not BOOL:
        raise Error(f"its condition must be bool, not {condition.dtype}")
    return pointwise(where, condition, *of_one_type(if_true, if_false), dtype=if_true.dtype)


@operator("IsNaN")
def is_nan(x: LazyTensor) -> LazyTensor:
    return pointwise(maths.is_nan, x, dtype=BOOL)


@operator("IsInf")
def is_infinite(x: LazyTensor, *, detect_negative: int = 1, detect_positive: int = 1) -> LazyTensor:
    def element(value: Value) -> Value:
        return (value == maths.INF) & bool(detect_positive) | (value == -maths.INF) & bool(detect_negative)

    return pointwise(element, x, dtype=BOOL)


@operator("BitShift")
def bit_shift(x: LazyTensor, amounts: LazyTensor, *, direction: str) -> LazyTensor:
    if direction not in ("LEFT", "RIGHT"):
        raise Error(f"direction must be 'LEFT' or 'RIGHT', not {direction!r}")

    def element(value: Value, amount: Value) -> Value:
        """Devices take an amount modulo the width, where ONNX shifts every bit out."""
        inside, last = (amount >= 0) & (amount < x.dtype.bits), x.dtype.bits - 1
        if direction == "LEFT":
            return where(inside, value << (amount & last), 0)
        return where(inside, value >> (amount & last), value >> last >> 1)

    return pointwise(element, *of_one_type(x, amounts), cost=3)


@operator("BitCast")
def bit_cast(x: LazyTensor, *, to: int) -> LazyTensor:
    dtype = type_of(to)
    if dtype.bits != x.dtype.bits:
        raise Error(f"{x.dtype} and {dtype} differ in width")
    return pointwise(lambda value: unpack(pack([value], x.dtype), Index(), dtype), x, dtype=dtype)
