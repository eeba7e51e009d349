"""From float32 to codes of 8 or 16 bits and back, in few instructions.

An integer GEMM is so quick that its epilogue counts. GPUs add floats twice as fast as they work on integers, and
eight times as fast as they round, so these stay with floats until a code is packed.
"""

from __future__ import annotations

from anygpu_shaders import maths
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.precision import stated_precision
from anygpu_shaders.ir.tree import current
from anygpu_shaders.language import F32, I32, Scalar, Value, fma, where
from anygpu_shaders.language.conversions import wrap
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
    """A code less its zero point, as float32. One that this kernel has rounded is never an integer on the way."""
    biased = current().known.get((_rounded, code.op))
    return code.to(F32) - zero.to(F32) if biased is None else biased - (zero.to(F32) + ROUNDER)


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
        biased = real + (ROUNDER + zero.number)
    else:
        biased = real + ROUNDER + zero.to(F32)
    code = wrap(biased.bitcast(dtype.register), dtype)
    current().known[_rounded, code.op] = biased
    return code
