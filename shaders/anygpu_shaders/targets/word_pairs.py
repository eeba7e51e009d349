"""64-bit integers for devices that have none: a pass that rewrites each as two words, exactly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Builder, Op, Region, current
from anygpu_shaders.ir.types import F32, F64, I32, I64, U32, U64, Scalar
from anygpu_shaders.language.control import Variable, loop
from anygpu_shaders.language.index import Index
from anygpu_shaders.language.values import Value, binary, constant, where
from anygpu_shaders.maths.elementary import binary_exponent, power_of_two

WORD = 2.0**32


class Pair(NamedTuple):
    low: Value
    high: Value

    @property
    def is_negative(self) -> Value:
        return self.high.to(I32) < 0


def split_wide_integers(builder: Builder) -> None:
    """Rewrite all that the current builder holds so far."""
    block, builder.block, builder.known = builder.block, [], {}
    _Splitter().block(block)


class _Splitter:
    def __init__(self) -> None:
        self.results: dict[Op, Pair | Value] = {}
        self.arrays: dict[Region, list[Region]] = {}

    def block(self, block: list[Op]) -> None:
        builder = current()
        for op in block:
            if op.type in (I64, U64) or any(arg.type in (I64, U64) for arg in op.args):
                self.results[op] = self.rewrite(op, [self.operand(arg) for arg in op.args])
                continue
            op.args = tuple(self.results[arg].op if arg in self.results else arg for arg in op.args)  # type: ignore[union-attr]
            builder.block.append(op)
            if (body := op.body) is not None:
                with builder.inside(op):
                    self.block(body)

    def operand(self, op: Op) -> Pair | Value:
        if op.code is Opcode.CONSTANT and op.type in (I64, U64):
            return Pair(constant(op.attr, U32), constant(op.attr >> 32, U32))
        return self.results[op] if op in self.results else Value(op)

    def rewrite(self, op: Op, args: list[Any]) -> Any:
        builder, is_signed = current(), op.args[0].type is I64
        match op.code:
            case Opcode.AND | Opcode.OR | Opcode.XOR:
                return Pair(*(binary(op.code, a, b) for a, b in zip(*args)))
            case Opcode.LT:
                return _less(args[0], args[1], is_signed)
            case Opcode.LE:
                return ~_less(args[1], args[0], is_signed)
            case Opcode.SHR:
                return _shift_right(args[0], args[1].low, is_signed)
            case Opcode.DIV:
                return _divide_signed(*args) if is_signed else _divide(*args)
            case Opcode.WORD:
                return args[0][op.attr]
            case Opcode.BITCAST if op.type is F64:
                return Value(builder.pure(Opcode.JOIN, F64, *(word.op for word in args[0])))
            case Opcode.BITCAST if op.args[0].type is F64:
                return Pair(*(Value(builder.pure(Opcode.WORD, U32, args[0].op, attr=half)) for half in (0, 1)))
            case Opcode.CONVERT if isinstance(args[0], Value):
                return _widen(args[0])
            case Opcode.CONVERT:
                return _to_float(args[0], op.type, is_signed) if op.type.is_float else args[0].low.to(op.type)
            case Opcode.READ:
                return Pair(
                    *(Value(builder.append(Opcode.READ, U32, args[0].op, attr=(each,))) for each in self.halves(op))
                )
            case Opcode.ASSIGN:
                for region, word in zip(self.halves(op), args[1]):
                    builder.append(Opcode.ASSIGN, None, args[0].op, word.op, attr=(region,))
                return None
        return WITHOUT_SIGN[op.code](*args)

    def halves(self, op: Op) -> list[Region]:
        return self.arrays.setdefault(op.attr[0], [Region("private", op.attr[0].length, U32) for _ in range(2)])


def _choose(condition: Value, a: Pair, b: Pair) -> Pair:
    return Pair(where(condition, a.low, b.low), where(condition, a.high, b.high))


def _add(a: Pair, b: Pair) -> Pair:
    low = a.low + b.low
    return Pair(low, a.high + b.high + (low < a.low).to(U32))


def _subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.low - b.low, a.high - b.high - (a.low < b.low).to(U32))


def _negated_if(condition: Value, a: Pair) -> Pair:
    return _choose(condition, _subtract(_widen(constant(0, U32)), a), a)


def _multiply(a: Pair, b: Pair) -> Pair:
    (a0, a1), (b0, b1) = ((word & 0xFFFF, word >> 16) for word in (a.low, b.low))
    middle = a1 * b0 + (a0 * b0 >> 16)
    carried = a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)
    return Pair(a.low * b.low, carried + a.low * b.high + a.high * b.low)


def _less(a: Pair, b: Pair, is_signed: bool) -> Value:
    type = I32 if is_signed else U32
    return where(a.high == b.high, a.low < b.low, a.high.to(type) < b.high.to(type))


def _shift_left(a: Pair, count: Value) -> Pair:
    """Words are only shifted by less than 32, since more is undefined."""
    bits = count & 31
    near = Pair(a.low << bits, a.high << bits | a.low >> 1 >> 31 - bits)
    return _choose(count < 32, near, Pair(constant(0, U32), near.low))


def _shift_right(a: Pair, count: Value, is_signed: bool) -> Pair:
    bits, type = count & 31, I32 if is_signed else U32
    near = Pair(a.low >> bits | a.high << 1 << 31 - bits, (a.high.to(type) >> bits.to(type)).to(U32))
    return _choose(count < 32, near, Pair(near.high, _widen(a.high.to(type)).high))


def _divide(a: Pair, b: Pair) -> Pair:
    """Long division, unless one word is enough. The quotient's bits enter as the dividend's leave."""
    is_short, one = (a.high | b.high) == 0, constant(1, U32)
    words = [Variable(word) for word in (*a, constant(0, U32), constant(0, U32))]
    for _ in loop(Index.of(where(is_short, constant(0, I32), 64), 0, 64)):
        bits, rest = Pair(words[0].value, words[1].value), Pair(words[2].value, words[3].value)
        doubled = _shift_left(rest, one)
        doubled = Pair(doubled.low | bits.high >> 31, doubled.high)
        fits, bits = rest.is_negative | ~_less(doubled, b, False), _shift_left(bits, one)
        rest = _choose(fits, _subtract(doubled, b), doubled)
        for variable, word in zip(words, (bits.low | fits.to(U32), bits.high, *rest)):
            variable.value = word
    return _choose(is_short, _widen(a.low / where(b.low == 0, 1, b.low)), Pair(words[0].value, words[1].value))


def _divide_signed(a: Pair, b: Pair) -> Pair:
    quotient = _divide(_negated_if(a.is_negative, a), _negated_if(b.is_negative, b))
    return _negated_if(a.is_negative ^ b.is_negative, quotient)


def _widen(x: Value) -> Pair:
    if not x.type.is_float:
        return Pair(x.to(U32), (x >> 31).to(U32) if x.type is I32 else constant(0, U32))
    high = (abs(x) * (1 / WORD)).to(U32)
    return _negated_if(x < 0, Pair((abs(x) - high.to(x.type) * WORD).to(U32), high))


def _to_float(a: Pair, type: Scalar, is_signed: bool) -> Value:
    """Rounded once, to nearest."""
    if is_signed:
        magnitude = _to_float(_negated_if(a.is_negative, a), type, False)
        return where(a.is_negative, -magnitude, magnitude)
    if type is F64:
        return a.high.to(F64) * WORD + a.low.to(F64)
    # The top word's worth of bits are converted, and the last of them tells whether any others were set.
    length = binary_exponent((a.high | 1).to(F32)) + 1
    dropped = where(length > 32, 32, length).to(U32)
    top = _shift_right(a, dropped, False).low | (a.low << 32 - dropped != 0).to(U32)
    rounded = top.to(F32)
    return where(a.high == 0, a.low.to(F32), rounded * power_of_two(dropped.to(I32), rounded))


WITHOUT_SIGN: dict[Opcode, Callable[..., Pair | Value]] = {
    Opcode.ADD: _add,
    Opcode.SUB: _subtract,
    Opcode.MUL: _multiply,
    Opcode.SHL: lambda a, count: _shift_left(a, count.low),
    Opcode.EQ: lambda a, b: (a.low == b.low) & (a.high == b.high),
    Opcode.NE: lambda a, b: (a.low != b.low) | (a.high != b.high),
    Opcode.SELECT: _choose,
    Opcode.JOIN: Pair,
    Opcode.BITCAST: lambda a: a,
}
