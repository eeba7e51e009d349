"""Arithmetic, powers and casts."""

from __future__ import annotations

import functools
import operator as python
from collections.abc import Callable, Iterable

from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_graph.symbolic.arithmetic import clip_bounds
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise, widened
from anygpu_shaders import maths
from anygpu_shaders.language import F32, Value, cast, where
from anygpu_shaders.maths import special, trigonometry

from .arguments import of_one_type, type_of
from .reducing import widest_float
from .registry import operator


def unary(op_type: str, function: Callable[[Value], Value], cost: int = 1, domain: str = "") -> None:
    operator(op_type, domain=domain)(lambda x: pointwise(function, x, cost=cost))


def binary(op_type: str, function: Callable[[Value, Value], Value], cost: int = 1) -> None:
    operator(op_type)(lambda a, b: pointwise(function, *of_one_type(a, b), cost=cost))


def variadic(op_type: str, function: Callable[[Value, Value], Value]) -> None:
    operator(op_type)(lambda first, *others: _folded(function, of_one_type(first, *others)))


def _folded(function: Callable[[Value, Value], Value], tensors: Iterable[LazyTensor]) -> LazyTensor:
    """Several tensors, combined by a binary function.

    Two at a time, so that fusion can cut the chain where a kernel runs out of bindings.
    """
    return functools.reduce(functools.partial(pointwise, function), tensors)


unary("Abs", abs)
unary("Neg", python.neg)
unary("Exp", maths.exp, COSTLY)
unary("Sqrt", maths.sqrt, 2)
unary("Rsqrt", maths.rsqrt, 2, INTERNAL)
unary("Reciprocal", lambda x: maths.divide(1, x), 2)
unary("Tanh", maths.tanh, COSTLY)
unary("Expm1", maths.expm1, COSTLY)
unary("Log", maths.log, COSTLY)
unary("Log1p", maths.log1p, COSTLY)
unary("Erf", lambda x: cast(special.erf(x.to(F32)), x.type) if x.type.is_integer else special.erf(x), COSTLY)
unary("Floor", maths.floor)
unary("Ceil", maths.ceil)
unary("Round", maths.round_even)
unary("Sign", lambda x: where(x > 0, 1, where(x < 0, -1, x)))
for _name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
    unary(_name, getattr(trigonometry, _name.lower()), 2 * COSTLY)
binary("Add", python.add)
binary("Sub", python.sub)
binary("Mul", python.mul)
binary("Div", maths.divide, 2)
variadic("Sum", python.add)
variadic("Max", maths.maximum)
variadic("Min", maths.minimum)


@operator("Mean")
def mean_of(first: LazyTensor, *others: LazyTensor) -> LazyTensor:
    summed = _folded(python.add, map(widened, of_one_type(first, *others)))
    return pointwise(lambda value: maths.divide(value, 1 + len(others)), summed, dtype=first.dtype)


@operator("Mod")
def mod(a: LazyTensor, b: LazyTensor, *, fmod: int = 0) -> LazyTensor:
    if fmod not in (0, 1):
        raise Error(f"fmod must be 0 or 1, not {fmod}")
    return pointwise(maths.remainder if fmod else maths.modulo, *of_one_type(a, b), cost=2 * COSTLY)


# Pow differs from Sqrt and Rsqrt at -0 and at minus infinity.
SIMPLE_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: where(x == -maths.INF, maths.INF, abs(maths.sqrt(x))),
    -0.5: lambda x: where(x == -maths.INF, 0, abs(maths.rsqrt(x))),
    -1: lambda x: maths.divide(1, x),
}


@operator("Pow")
def power(base: LazyTensor, exponent: LazyTensor) -> LazyTensor:
    def element(x: Value, y: Value) -> Value:
        if y.number in SIMPLE_POWERS and (x.type.is_float or y.number >= 1):
            return SIMPLE_POWERS[y.number](x)
        if x.type.is_float and y.type.is_integer:  # A large exponent loses its last bit when it becomes a float.
            size = maths.power(abs(x), y.to(x.type))
            return where(maths.sign_bit(x) & ((y & 1) != 0), -size, size)
        if x.type.is_float or y.type.is_integer:
            return maths.power(x, y.to(x.type) if x.type.is_float else y)
        real = widest_float()
        whole = (maths.floor(y) == y) & (abs(y) < 2.0**31)
        return where(whole, maths.power(x, cast(y, x.type)), cast(maths.power(x.to(real), y.to(real)), x.type))

    return pointwise(element, base, exponent, cost=2 if exponent.count == 1 and not exponent.leaves else 2 * COSTLY)


@operator("Clip")
def clip(
    x: LazyTensor,
    low: LazyTensor | None = None,
    high: LazyTensor | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> LazyTensor:
    for bound, number, limit in zip((low, high), clip_bounds(x.dtype.numpy, min, max), (maths.maximum, maths.minimum)):
        if bound:
            x = pointwise(limit, *of_one_type(x, bound))
        elif x.dtype.is_float:
            x = pointwise(functools.partial(limit, b=number), x)
    return x


@operator("Cast")
def cast_to(x: LazyTensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> LazyTensor:
    return convert(x, type_of(to))


@operator("CastLike")
def cast_like(x: LazyTensor, like: LazyTensor, *, saturate: int = 1, round_mode: str = "up") -> LazyTensor:
    return convert(x, like.dtype)
