"""The error function, and the smooth steps that activations are made of."""

from __future__ import annotations

import functools
import math

import numpy as np

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import current
from anygpu_shaders.ir.types import F64
from anygpu_shaders.language.control import Variable, loop
from anygpu_shaders.language.values import Value, call, constant, fma, where

from .elementary import copy_sign, exp, exp_nonpositive, log1p, maximum, minimum, polynomial

LAST_TAIL = 4.0  # Beyond this, float32 cannot tell erf from 1.
# Degrees whose errors are 8e-8 and 3e-6. Both polynomials go on falling past LAST_TAIL, which those between do not.
FINE, COARSE = 8, 5
SERIES_TERMS = 120  # Enough for float64 up to 6, where erf becomes 1.


@functools.cache
def _tail_coefficients(degree: int) -> list[float]:
    """A polynomial for log2(erfc(x)), fitted so that its error counts most where erfc is large."""
    points = (1 - np.cos(np.linspace(0, math.pi, 200))) * (LAST_TAIL / 2)
    tails = np.array([math.erfc(point) for point in points])
    return np.polynomial.polynomial.polyfit(points, np.log2(tails), range(1, degree + 1), w=tails + 1e-4).tolist()


def _tail(x: Value, scale: float = 1, degree: int = FINE) -> Value:
    """erfc(scale x) for float32 x >= 0, accurate beside 1: a polynomial and one exp2."""
    exponent = polynomial(x, [each * scale**power for power, each in enumerate(_tail_coefficients(degree))])
    return call(Opcode.EXP2, exponent) if current().capabilities.is_gpu else exp(exponent * math.log(2))


def _erf_of_double(x: Value) -> Value:
    """exp(-x**2) times a series whose terms are all positive, so that nothing cancels."""
    size = minimum(abs(x), 6.0)
    total = Variable(constant(1, F64))
    for term in loop(SERIES_TERMS):
        total.value = fma(total.value, size * size / ((SERIES_TERMS - term).to(F64) + 0.5), 1)
    result = 2 / math.sqrt(math.pi) * size * total.value * exp(-size * size)
    return copy_sign(where(size == 6, 1, minimum(result, 1)), x)


def erf(x: Value) -> Value:
    if x.type is F64:
        return _erf_of_double(x)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    return where(abs(x) < 0.5, x * polynomial(x * x, series), copy_sign(1 - _tail(abs(x)), x))


def twice_normal_cdf(x: Value, for_float16: bool = False) -> Value:
    """1 + erf(x / sqrt 2), accurate beside 1."""
    if x.type is F64:
        return erf(x * math.sqrt(0.5)) + 1
    tail = _tail(abs(x), math.sqrt(0.5), COARSE if for_float16 else FINE)
    return where(x < 0, tail, 2 - tail)


def sigmoid(x: Value) -> Value:
    decayed = exp_nonpositive(-abs(x))
    return where(x < 0, decayed, 1) / (1 + decayed)


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), which does not overflow."""
    return maximum(x, 0) + log1p(exp(-abs(x)))
