"""Circular and hyperbolic functions and their inverses, for float32 and float64 of any size.

Drivers promise sin and cos only within [-pi, pi], and to eleven bits, so none of theirs is used.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from anygpu_shaders.ir.precision import precise
from anygpu_shaders.ir.types import F32, I32
from anygpu_shaders.language.control import Array, Variable, loop, when
from anygpu_shaders.language.index import Index
from anygpu_shaders.language.values import Value, constant, fma, where

from .elementary import (
    LN2,
    NAN,
    binary_exponent,
    copy_sign,
    divide,
    exp,
    floor,
    is_finite,
    log1p,
    polynomial,
    power_of_two,
    round_even,
    sqrt,
)

DIGIT = 12  # Long multiplication uses digits of this many bits, so that a column's sum fits an int32.
HUGE = 1e17  # Adding 1 to this changes nothing, and its square is still a float32.


@functools.cache
def _half_pi() -> Fraction:
    """To more bits than the largest float64 needs, by Machin's formula."""
    unit = 1 << 1300

    def arctangent_of_inverse(n: int) -> int:
        return sum((-1) ** k * (unit // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(300))

    return Fraction(8 * arctangent_of_inverse(5) - 2 * arctangent_of_inverse(239), unit)


@precise
def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """Return an int32 k, right modulo 4, and r within about pi/4 of 0, with x = k pi/2 + r."""
    bits = 12 if x.type is F32 else 26
    is_small = abs(x) < 2.0**bits
    whole, rest, unused = round_even(where(is_small, x, 0) * (2 / math.pi)), x, _half_pi()
    for place in (bits - 1, 2 * bits - 1, 3 * bits - 1):  # Pieces so short that their products are exact.
        piece = Fraction(round(unused * 2**place), 2**place)
        rest, unused = fma(whole, -float(piece), rest), unused - piece
    turns, remainder = Variable(whole.to(I32)), Variable(where(is_small, fma(whole, -float(unused), rest), NAN))
    with when(~is_small & is_finite(x)):
        turns.value, remainder.value = _quarter_turns_of_large(x)
    return turns.value, remainder.value


def _quarter_turns_of_large(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: multiply by 2/pi digit by digit, forming only the columns near the point."""
    count, columns, highest = (3, 8, 127 // DIGIT) if x.type is F32 else (6, 13, 1023 // DIGIT)
    base = 1 << DIGIT
    table = Array(I32, count + highest + columns)  # Entry count + n is the nth digit after the point.
    for entry in range(count + highest + columns):
        table[entry] = math.floor(Fraction(base) ** (entry - count) / _half_pi()) % base
    place = Index.of(binary_exponent(x), 0, highest * DIGIT + DIGIT - 1) // DIGIT
    digits, rest = [], abs(x) * power_of_two(Value((place * -DIGIT).op), x)
    for _ in range(count):
        digits.append(floor(rest).to(I32))
        rest = (rest - floor(rest)) * base
    carry, last, fraction = Variable(constant(0, I32)), Variable(constant(0, I32)), Variable(constant(0, x.type))
    for step in loop(columns):
        entry = count + place + (columns - 1 - step)
        column = sum((digit * table[entry - n] for n, digit in enumerate(digits)), carry.value)
        fraction.value = (fraction.value + last.value.to(x.type)) * (1 / base)
        carry.value = (column + base // 2) >> DIGIT  # Signed digits: a fraction near 1 comes out near 0 instead.
        last.value = column - (carry.value << DIGIT)
    return where(x < 0, -last.value, last.value), where(x < 0, -fraction.value, fraction.value) * (math.pi / 2)


def _sine_and_cosine(r: Value) -> tuple[Value, Value]:
    terms = range(1, 5 if r.type is F32 else 9)
    sine = fma(r * r * r, polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in terms]), r)
    return sine, fma(r * r, polynomial(r * r, [(-1) ** n / math.factorial(2 * n) for n in terms]), 1)


def _sine_after(turns: Value, r: Value) -> Value:
    sine, cosine = _sine_and_cosine(r)
    result = where((turns & 1) == 0, sine, cosine)
    return where((turns & 2) == 0, result, -result)


def sin(x: Value) -> Value:
    return where(x == 0, x, _sine_after(*_quarter_turns(x)))


def cos(x: Value) -> Value:
    turns, r = _quarter_turns(x)
    return _sine_after(turns + 1, r)


def cos_of_turns(turns: Value) -> Value:
    """cos(2 pi turns), for a modest number of turns."""
    quarters = round_even(turns * 4)
    return _sine_after(quarters.to(I32) + 1, (turns * 4 - quarters) * (math.pi / 2))


def tan(x: Value) -> Value:
    turns, r = _quarter_turns(x)
    return where(x == 0, x, _sine_after(turns, r) / _sine_after(turns + 1, r))


def atan(x: Value) -> Value:
    size = abs(x)
    steep, flat = size > math.sqrt(2) + 1, size < math.sqrt(2) - 1
    t = divide(where(flat, size, where(steep, -1, size - 1)), where(flat, 1, where(steep, size, size + 1)))
    series = polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(1, 9 if x.type is F32 else 20)])
    start = where(flat, 0, where(steep, constant(math.pi / 2, x.type), math.pi / 4))
    return copy_sign(start + fma(t * t * t, series, t), x)


def asin(x: Value) -> Value:
    return atan(x / sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return 2 * atan(sqrt(divide(1 - x, 1 + x)))


@precise
def _half_exponentials(x: Value) -> tuple[Value, Value]:
    """exp(|x|) / 2, which is finite for a little longer than exp(|x|) is, and exp(-|x|) / 2."""
    root = exp(0.5 * abs(x))
    return 0.5 * root * root, 0.5 / (root * root)


def sinh(x: Value) -> Value:
    large, small = _half_exponentials(x)
    series = polynomial(x * x, [1 / math.factorial(n) for n in range(1, 12 if x.type is F32 else 20, 2)])
    return where(abs(x) < 1, x * series, copy_sign(large - small, x))


def cosh(x: Value) -> Value:
    large, small = _half_exponentials(x)
    return large + small


def _log_of_sum(size: Value, excess: Value) -> Value:
    """log(1 + excess), where excess is about twice `size` and may have overflowed."""
    return log1p(where(size > HUGE, size, excess)) + where(size > HUGE, constant(LN2, size.type), 0)


def asinh(x: Value) -> Value:
    return copy_sign(_log_of_sum(abs(x), abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))), x)


def acosh(x: Value) -> Value:
    return where(x < 1, NAN, _log_of_sum(x, x - 1 + sqrt((x - 1) * (x + 1))))


def atanh(x: Value) -> Value:
    return where(abs(x) > 1, NAN, copy_sign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x))
