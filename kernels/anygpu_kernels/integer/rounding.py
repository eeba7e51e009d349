"""From float32 to codes of 8 or 16 bits and back, in few instructions.

An integer GEMM is so quick that its epilogue counts. GPUs add floats twice as fast as they work on integers, and
eight times as fast as they round, so these stay with floats until a code is packed.
"""

from __future__ import annotations

from anygpu_shaders import maths
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.precision import stated_precision
from anygpu_shaders.ir.tree import current
from anygpu_shaders.language import F32, I32, Scalar, Value, constant, fma, where
from anygpu_shaders.language.conversions import Field, field_of, wrap
from anygpu_shaders.language.values import call

ROUNDER = 1.5 * 2**23  # A float32 this large has no fraction, so adding it rounds. The low bits then hold the integer.


def saturated(real: Value, zero: Value, dtype: Scalar) -> Value:
    """Round half to even, then shift. NaN gives the lowest code."""
    if real.type is F32 and dtype.bits <= 16:
        return _rounded(_clamped(real, *_reach(zero, dtype)), zero, dtype)
    shifted = maths.round_even(real) + zero.to(real.type)
    return where(shifted > dtype.lowest, maths.minimum(shifted, dtype.highest), dtype.lowest).to(dtype)


def quantized(value: Value, step: Value, zero: Value, reciprocal: Value, dtype: Scalar) -> Value:
    """`saturated` of value / step, given the nearest float32 to 1 / step. fma must be fused, and the step moderate.

    Clamping first leaves the division no special case, so it is a product and one correction.
    """
    low, high = _reach(zero, dtype)
    with stated_precision(True):
        value = _clamped(value, low * step, high * step)
        rough = value * reciprocal
        return _rounded(fma(fma(rough, -step, value), reciprocal, rough), zero, dtype)


def less_zero(code: Value, zero: Value) -> Value:
    """A code less its zero point, as float32. Where it can, it skips the integer on the way."""
    field, rounding = field_of(code), current().known.get((_rounded, code.op))
    if rounding:
        biased, bias = rounding
    elif field and field.bits == 8:
        biased, bias = _byte_in_float(field, is_signed=code.type is I32)
    else:
        return code.to(F32) - zero.to(F32)
    with stated_precision(True):
        return biased - (zero.to(F32) + bias)


def _byte_in_float(field: Field, is_signed: bool) -> tuple[Value, float]:
    """A byte plus a bias, and that bias. The byte stays where it is, under an exponent that makes it count in ones."""
    half, shift = divmod(8 * field.position, 16)
    exponent, sign = 23 - shift, 0x80 if is_signed else 0
    bits = (Value(field.word) >> 16 * half & 0xFF << shift) ^ (127 + exponent << 23 | sign << shift)
    return bits.bitcast(F32), 2.0**exponent + sign


def _reach(zero: Value, dtype: Scalar) -> tuple[Value, Value]:
    """How far the type reaches on each side of the zero point."""
    return dtype.lowest - zero.to(F32), dtype.highest - zero.to(F32)


def _clamped(real: Value, low: Value, high: Value) -> Value:
    return call(Opcode.MIN, call(Opcode.MAX, real, low), high)


def _rounded(real: Value, zero: Value, dtype: Scalar) -> Value:
    """For a value within reach."""
    if current().capabilities.slow_precise_maths:  # There, only a rounding keeps the work before it precise.
        return (maths.round_even(real).to(I32) + zero.to(I32)).to(dtype)
    if zero.number is not None and zero.number % 2 == 0:  # An odd one would turn ties the other way.
        rounded = shifted = real + (ROUNDER + zero.number)
        bias = constant(ROUNDER, F32)
    else:
        rounded, bias = real + ROUNDER, ROUNDER - zero.to(F32)
        shifted = rounded + zero.to(F32)
    code = wrap(shifted.bitcast(dtype.register), dtype)
    current().known[_rounded, code.op] = rounded, bias  # The code is their difference.
    return code
