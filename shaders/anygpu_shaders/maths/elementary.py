"""Functions that are right on every driver, for float32 and float64, special values included."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.precision import precise, stated_precision
from anygpu_shaders.ir.tree import current
from anygpu_shaders.ir.types import BOOL, F32, F64, I32, U32
from anygpu_shaders.language.control import Variable, break_if, loop
from anygpu_shaders.language.index import LIMIT
from anygpu_shaders.language.values import Value, alike, call, constant, fma, where

INF, NAN, LN2 = math.inf, math.nan, math.log(2)
TOO_SMALL_TO_SPLIT = 2.0**-90  # Below it, a GPU would flush the low half of a number or a product to zero.


def is_nan(x: Value) -> Value:
    return x != x


def is_finite(x: Value) -> Value:
    return abs(x) < INF


def floor(x: Value) -> Value:
    return call(Opcode.FLOOR, x)


def ceil(x: Value) -> Value:
    return call(Opcode.CEIL, x)


def truncate(x: Value) -> Value:
    return call(Opcode.TRUNC, x)


def round_even(x: Value) -> Value:
    if x.type is F32:
        return call(Opcode.ROUND, x)
    with stated_precision(True):  # lavapipe leaves a float64 above 2**24 as it is, so an addition does the rounding.
        return where(abs(x) < 2.0**52, copy_sign(abs(x) + 2.0**52 - 2.0**52, x), x)


def maximum(a: Any, b: Any) -> Value:
    """The larger operand, or NaN if either is NaN."""
    a, b = alike(a, b)
    if a.type is BOOL:
        return a | b
    return where((a < b) | is_nan(b) if a.type.is_float else a < b, b, a)


def minimum(a: Any, b: Any) -> Value:
    a, b = alike(a, b)
    if a.type is BOOL:
        return a & b
    return where((a > b) | is_nan(b) if a.type.is_float else a > b, b, a)


def clamp(x: Value, low: Any, high: Any) -> Value:
    return minimum(maximum(x, low), high)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate c0 + c1 x + c2 x**2 + ..."""
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _top_word(x: Value) -> Value:
    return x.bitcast(U32) if x.type is F32 else Value(current().pure(Opcode.WORD, U32, x.op, attr=1))


def sign_bit(x: Value) -> Value:
    return _top_word(x).to(I32) < 0


def copy_sign(magnitude: Value, sign: Value) -> Value:
    return where(sign_bit(sign), -abs(magnitude), abs(magnitude))


def binary_exponent(x: Value) -> Value:
    """floor(log2(x)) as an int32, for a normal x."""
    fraction_bits, bias = (23, 127) if x.type is F32 else (20, 1023)
    return (_top_word(abs(x)) >> fraction_bits).to(I32) - bias


def power_of_two(exponent: Value, like: Value) -> Value:
    """2 ** exponent in the type of `like`, for an int32 exponent in the normal range."""
    if like.type is F32:
        return ((exponent + 127) << 23).bitcast(F32)
    return Value(current().pure(Opcode.JOIN, F64, constant(0, U32).op, ((exponent + 1023) << 20).to(U32).op))


def divide(a: Any, b: Any) -> Value:
    """Floats: rounded as IEEE 754 does, bar rare last bits. Integers: truncated, and 0 for a zero divisor."""
    a, b = alike(a, b)
    if a.type.is_integer:
        special = (b == 0) | (b == -1) if a.type.kind == "int" else b == 0
        return where(special, a * b, a / where(special, 1, b))
    if a.type is F64 or not current().capabilities.is_gpu:
        return a / b
    if b.number is not None and abs(math.frexp(b.number)[0]) == 0.5 and 1e-37 < abs(b.number) < 1e37:
        return a * (1 / b.number)
    # GPUs multiply by a rough reciprocal, so that 21 / 7 may fall short of 3, and 1 / 3e38 is zero.
    scale = where(abs(b) > 2.0**126, constant(0.25, F32), 1)
    if not _has_fused_fma():
        scale = where((abs(a) < TOO_SMALL_TO_SPLIT) | (abs(b) < TOO_SMALL_TO_SPLIT), 2.0**32, scale)
    with stated_precision(True):
        a, b = a * scale, b * scale
        reciprocal = 1 / b
        rough = a * reciprocal
    refined = fma(_residual(a, rough, b), reciprocal, rough)
    return where(is_finite(refined) & _has_residual(rough), refined, rough)


def _has_fused_fma() -> bool:
    return current().capabilities.architecture.fused_fma


@precise
def _residual(target: Value, x: Value, y: Value) -> Value:
    """target - x y, where the two nearly cancel, so that the product must not be rounded.

    Without a fused fma, x and y are split into halves of 12 bits, whose products are exact (Dekker's method).
    """
    if _has_fused_fma():
        return fma(-x, y, target)
    for x_part in _split(x):
        for y_part in _split(y):
            target = fma(-x_part, y_part, target)
    return target


def _split(x: Value) -> tuple[Value, Value]:
    high = (x.bitcast(U32) & 0xFFFFF000).bitcast(F32)
    return high, x - high


def _has_residual(quotient: Value) -> Value:
    return quotient != 0 if _has_fused_fma() else abs(quotient) > TOO_SMALL_TO_SPLIT


@precise
def remainder(a: Value, b: Value) -> Value:
    """C's fmod and %: exact, with the dividend's sign. An integer divided by zero leaves 0."""
    if a.type.is_integer:
        return where(b == 0, 0, a - divide(a, b) * b)
    defined = is_finite(a) & (abs(b) > 0)
    rest, step = Variable(where(defined, abs(a), 0)), Variable(where(defined, abs(b), 1))
    # Long division in binary, where every subtraction is exact.
    for _ in loop(LIMIT):
        break_if(step.value * 2 > rest.value)
        step.value *= 2
    for _ in loop(LIMIT):
        break_if(~defined | (rest.value < abs(b)))
        rest.value = where(rest.value < step.value, rest.value, rest.value - step.value)
        step.value *= 0.5
    return where(defined, copy_sign(rest.value, a), NAN)


def modulo(a: Value, b: Value) -> Value:
    """Python's %: the result has the divisor's sign."""
    rest = remainder(a, b)
    if a.type.kind == "uint":
        return rest
    result = where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    return copy_sign(result, b) if a.type.is_float else result


def sqrt(x: Value) -> Value:
    root = call(Opcode.SQRT, x)
    if x.type is F32 and current().capabilities.is_gpu:
        refined = fma(_residual(x, root, root), 0.5 / root, root)  # Makes the roots of squares exact.
        is_better = is_finite(refined) if _has_fused_fma() else is_finite(refined) & (x > TOO_SMALL_TO_SPLIT)
        root = where(is_better, refined, root)
    return where(x < 0, NAN, where((x == 0) | (x == INF), x, root))


def rsqrt(x: Value) -> Value:
    """1 / sqrt(x), which is minus infinity at -0."""
    inverse = call(Opcode.RSQRT, x) if x.type is F32 else 1 / call(Opcode.SQRT, x)
    return where(x < 0, NAN, where(x == 0, copy_sign(constant(INF, x.type), x), where(x == INF, 0, inverse)))


def exp_nonpositive(x: Value) -> Value:
    """exp(x) for x <= 0 or NaN, accurate beside 1 rather than to its own last bits. For softmax."""
    if x.type is F32 and current().capabilities.is_gpu:
        return call(Opcode.EXP2, x * (1 / LN2))
    return exp(x)


def _reduce_by_ln2(x: Value) -> tuple[Value, Value]:
    """Return whole k and small r with x = k ln 2 + r."""
    k = round_even(x * (1 / LN2))
    head = math.floor(LN2 * 2**12) / 2**12 if x.type is F32 else math.floor(LN2 * 2**32) / 2**32
    tail = LN2 - head + 2.3190468138462996e-17  # The last term is what float64 drops from ln 2.
    return k, fma(k, -tail, fma(k, -head, x))


def _expm1_near_zero(r: Value) -> Value:
    terms = 7 if r.type is F32 else 13
    return fma(r * r, polynomial(r, [1 / math.factorial(n) for n in range(2, terms + 1)]), r)


@precise
def exp(x: Value) -> Value:
    limit = 110.0 if x.type is F32 else 750.0
    k, r = _reduce_by_ln2(call(Opcode.MIN, call(Opcode.MAX, x, -limit), limit))
    whole = k.to(I32)
    half = whole >> 1  # Scaling in two steps overflows and underflows where it should.
    result = (_expm1_near_zero(r) + 1) * power_of_two(half, x) * power_of_two(whole - half, x)
    return where(is_nan(x), x, result)


def expm1(x: Value) -> Value:
    return where(x == 0, x, where(abs(x) < LN2 / 2, _expm1_near_zero(x), exp(x) - 1))


@precise
def _log_parts(x: Value) -> tuple[Value, Value]:
    """Return whole k and small m with log x = k ln 2 + m, for finite x > 0."""
    subnormal = x < (2.0**-125 if x.type is F32 else 2.0**-1021)  # Or will be, once divided by sqrt 2.
    x = where(subnormal, x * 2.0**60, x)
    exponent = binary_exponent(x * math.sqrt(0.5)) + 1
    half = exponent >> 1
    mantissa = x * power_of_two(-half, x) * power_of_two(half - exponent, x)
    s = (mantissa - 1) / (mantissa + 1)
    series = polynomial(s * s, [2 / n for n in range(3, 13 if x.type is F32 else 25, 2)])
    # log m = 2 s + s**3 series, and 2 s = f - s f, which keeps the division's error out of the lead term.
    f = mantissa - 1
    return where(subnormal, exponent - 60, exponent).to(x.type), fma(-s, fma(-s * s, series, f), f)


def log(x: Value) -> Value:
    k, m = _log_parts(x)
    return where(x > 0, where(x == INF, x, fma(k, LN2, m)), where(x == 0, constant(-INF, x.type), NAN))


@precise
def log1p(x: Value) -> Value:
    sum = x + 1
    return where(sum == 1, x, where(x < 1e7, log(sum) * (x / (sum - 1)), log(sum)))


def tanh(x: Value) -> Value:
    if x.type is F64:
        grown = expm1(2 * minimum(abs(x), 30.0))
        return copy_sign(grown / (grown + 2), x)
    decayed = exp_nonpositive(-2 * abs(x))
    series = polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return where(abs(x) < 0.35, x * series, copy_sign((1 - decayed) / (1 + decayed), x))


@precise
def power(base: Value, exponent: Value) -> Value:
    """C's pow for floats. For integers it wraps, and a negative exponent truncates towards zero."""
    if base.type.is_integer:
        return _integer_power(base, exponent)
    size = abs(base)
    k, m = _log_parts(size)
    # The product exponent * k can be large: split off its whole part exactly before it meets exp.
    product = exponent * k
    whole = where(abs(product) < (250 if base.type is F32 else 2040), round_even(product), 0)
    coarse = round_even(clamp(exponent, -4096, 4096) * 256) * (1 / 256)  # Its product is exact even with no true fma.
    rest = exp(fma(fma(exponent - coarse, k, coarse * k - whole), LN2, exponent * m))
    half = whole.to(I32) >> 1
    result = rest * power_of_two(half, base) * power_of_two(whole.to(I32) - half, base)
    extreme = (size == 0) | (size == INF) | ~is_finite(product)
    result = where(extreme, where((size > 1) == (exponent > 0), constant(INF, base.type), 0), result)
    is_whole = floor(exponent) == exponent
    is_odd = is_whole & (floor(exponent * 0.5) * 2 != exponent)
    result = where(size == 1, 1, result)
    result = where(is_odd & sign_bit(base), -result, result)
    undefined = is_nan(base) | is_nan(exponent) | ((base < 0) & (base > -INF) & ~is_whole)
    return where((exponent == 0) | (base == 1), 1, where(undefined, NAN, result))


def _integer_power(base: Value, exponent: Value) -> Value:
    result, square, remaining = Variable(constant(1, base.type)), Variable(base), Variable(abs(exponent))
    for _ in loop(exponent.type.bits):
        result.value = where((remaining.value & 1) != 0, result.value * square.value, result.value)
        square.value *= square.value
        remaining.value >>= 1
    return where((exponent < 0) & (abs(base) != 1), 0, result.value)
