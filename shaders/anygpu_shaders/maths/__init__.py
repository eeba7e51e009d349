"""Maths functions that give the same, right answers on every driver."""

from .elementary import (
    INF,
    ceil,
    clamp,
    copy_sign,
    divide,
    exp,
    exp_nonpositive,
    expm1,
    floor,
    is_finite,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    modulo,
    polynomial,
    power,
    remainder,
    round_even,
    rsqrt,
    sign_bit,
    sqrt,
    tanh,
    truncate,
)  # fmt: skip

__all__ = [
    "INF", "ceil", "clamp", "copy_sign", "divide", "exp", "exp_nonpositive", "expm1", "floor", "is_finite", "is_nan",
    "log", "log1p", "maximum", "minimum", "modulo", "polynomial", "power", "remainder", "round_even", "rsqrt",
    "sign_bit", "sqrt", "tanh", "truncate",
]  # fmt: skip
