"""Scalar values with overloaded operators. Float arithmetic is not contracted or reordered: see ir/precision.py."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Op, current
from anygpu_shaders.ir.types import BOOL, I32, Scalar

FOLDS: dict[Opcode, Callable[[Any, Any], Any]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
    Opcode.LT: operator.lt,
    Opcode.LE: operator.le,
    Opcode.EQ: operator.eq,
    Opcode.NE: operator.ne,
}
COMPARISONS = frozenset({Opcode.LT, Opcode.LE, Opcode.EQ, Opcode.NE})
COMMUTATIVE = frozenset({Opcode.ADD, Opcode.MUL, Opcode.AND, Opcode.OR, Opcode.XOR})
IDEMPOTENT = frozenset({Opcode.AND, Opcode.OR})
CONSTANT = Opcode.CONSTANT  # Looking it up in the enum costs more than all else in `Value.number`.
RIGHT_IDENTITY = {
    Opcode.ADD: 0,
    Opcode.SUB: 0,
    Opcode.OR: 0,
    Opcode.XOR: 0,
    Opcode.SHL: 0,
    Opcode.SHR: 0,
    Opcode.MUL: 1,
    Opcode.DIV: 1,
}


def _forward(code: Opcode) -> Callable[[Value, Any], Value]:
    return lambda a, b: binary(code, a, b)


def _backward(code: Opcode) -> Callable[[Value, Any], Value]:
    return lambda a, b: binary(code, b, a)


class Value:
    """A bool, or a number of 32 or 64 bits, in one thread. Both operands must have one type.

    Integers wrap. `/` is the driver's own: approximate for floats, truncating for integers, and
    undefined for an integer zero. `maths.divide` has none of these faults.
    """

    __slots__ = ("_op",)
    __array_ufunc__ = None

    def __init__(self, op: Op) -> None:
        self._op = op

    @property
    def op(self) -> Op:
        return self._op

    @property
    def type(self) -> Scalar:
        return self._op.type

    @property
    def key(self) -> Hashable:
        return self._op

    @property
    def number(self) -> Any:
        """The Python number, if this is a constant, else None."""
        return self._op.attr if self._op.code is CONSTANT else None

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth value while the kernel is built: use where() or when()")

    def to(self, type: Scalar) -> Value:
        """Convert as C does. Floats outside an integer's range are undefined: see `conversions.cast`."""
        type = type.register
        if type is self.type:
            return self
        if self.number is not None and not (self.type.is_float and type.is_integer):
            return constant(self.number, type)
        if type is BOOL:
            return self != 0
        if self.type is BOOL:
            return where(self, constant(1, type), 0)
        op = self.op
        if op.code is Opcode.CONVERT and op.args[0].type is type and type.is_integer and op.type.bits == 64:
            return Value(op.args[0])
        if type.is_integer and self.type.is_integer and type.bits == self.type.bits:
            return self.bitcast(type)
        return Value(current().pure(Opcode.CONVERT, type, op))

    def bitcast(self, type: Scalar) -> Value:
        if type is self.type:
            return self
        if self.number is not None:
            return constant(np.array(self.number, self.type.numpy).view(type.numpy).item(), type)
        op = self.op
        if op.code is Opcode.BITCAST:
            return Value(op.args[0]).bitcast(type)
        return Value(current().pure(Opcode.BITCAST, type, op))

    def __neg__(self) -> Value:
        return call(Opcode.NEG, self) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (True if self.type is BOOL else -1)

    def __abs__(self) -> Value:
        if self.type.is_float:
            return call(Opcode.ABS, self)
        return where(self < 0, -self, self) if self.type.kind == "int" else self

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return binary(Opcode.EQ, self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return binary(Opcode.NE, self, other)

    __add__, __radd__ = _forward(Opcode.ADD), _backward(Opcode.ADD)
    __sub__, __rsub__ = _forward(Opcode.SUB), _backward(Opcode.SUB)
    __mul__, __rmul__ = _forward(Opcode.MUL), _backward(Opcode.MUL)
    __truediv__, __rtruediv__ = _forward(Opcode.DIV), _backward(Opcode.DIV)
    __and__, __rand__ = _forward(Opcode.AND), _forward(Opcode.AND)
    __or__, __ror__ = _forward(Opcode.OR), _forward(Opcode.OR)
    __xor__, __rxor__ = _forward(Opcode.XOR), _forward(Opcode.XOR)
    __lshift__, __rlshift__ = _forward(Opcode.SHL), _backward(Opcode.SHL)
    __rshift__, __rrshift__ = _forward(Opcode.SHR), _backward(Opcode.SHR)
    __lt__, __gt__ = _forward(Opcode.LT), _backward(Opcode.LT)
    __le__, __ge__ = _forward(Opcode.LE), _backward(Opcode.LE)


@functools.lru_cache(1024)
def _rounded(number: Any, type: Scalar) -> float:
    with np.errstate(over="ignore"):
        return float(type.numpy.type(number))


def constant(number: Any, type: Scalar) -> Value:
    """A literal, rounded or wrapped to the type."""
    type = type.register
    if type is I32 and number.__class__ is int and -(2**31) <= number < 2**31:
        return Value(current().constant(type, number))
    if type.is_float:
        number = _rounded(number, type) if number else float(number)
    elif type is BOOL:
        number = bool(number)
    else:
        lowest = int(type.lowest)
        number = (int(number) - lowest) % (1 << type.bits) + lowest
    return Value(current().constant(type, number))


def as_value(item: Any, type: Scalar) -> Value:
    """Give a Python number or a size the type of its neighbour; a value must have that type already."""
    if isinstance(item, Value):
        if item.type is not type.register:
            raise TypeError(f"expected a {type.register} value, got {item.type}")
        return item
    if isinstance(item, (int, float, np.generic)):
        if isinstance(item, float) and not type.is_float:
            raise TypeError(f"expected a {type} value, got the float {item}")
        return constant(item, type)
    convert = current().convert
    if convert is None:
        raise TypeError(f"{item!r} is not a kernel value")
    return convert(item).to(type)


def alike(*items: Any) -> list[Value]:
    """The items as values, with the type of the first that is one."""
    for first in items:
        if isinstance(first, Value):
            type = first.type
            return [as_value(item, type) for item in items]
    raise TypeError("at least one operand must be a kernel value")


def binary(code: Opcode, left: Any, right: Any) -> Value:
    """Apply a binary operation, folding constants and identities."""
    type = left.type if isinstance(left, Value) else right.type
    a, b = as_value(left, type), as_value(right, type)
    result = BOOL if code in COMPARISONS else type
    x, y = a.number, b.number
    if x is not None and y is not None and code in FOLDS:
        return constant(FOLDS[code](x, y), result)
    if x is not None and code in COMMUTATIVE:
        a, b, y = b, a, x
    if y is not None:
        if y == RIGHT_IDENTITY.get(code) and not (type.is_float and y == 0):
            return a
        if type is BOOL and code in IDEMPOTENT:
            return a if y == (code is Opcode.AND) else b
    elif code in IDEMPOTENT and a.op is b.op:
        return a
    return Value(current().pure(code, result, a.op, b.op))


def call(code: Opcode, *items: Any) -> Value:
    """Apply one of the driver's own functions. Most are wrong somewhere: prefer `maths`."""
    values = alike(*items)
    return Value(current().pure(code, values[0].type, *[value.op for value in values]))


def fma(a: Any, b: Any, c: Any) -> Value:
    """Return a * b + c, with one rounding where the device can."""
    a, b, c = alike(a, b, c)
    return call(Opcode.FMA, a, b, c) if a.type.is_float else a * b + c


def where(condition: Value | bool, if_true: Any, if_false: Any) -> Value:
    """One of two values. Both are computed."""
    a, b = alike(if_true, if_false)
    condition = as_value(condition, BOOL)
    if condition.number is not None:
        return a if condition.number else b
    if a.op is b.op:
        return a
    return Value(current().pure(Opcode.SELECT, a.type, condition.op, a.op, b.op))
