"""Arithmetic on the host that agrees with the kernels' where numpy's does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np


def truncating_divide(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def divide(a: np.ndarray, b: np.ndarray) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def power(base: np.ndarray, exponent: np.ndarray) -> Any:
    """Integers wrap, and a negative power of one is truncated."""
    if base.dtype.kind not in "iu":
        # Given a lone exponent of 0.5, numpy takes a square root, which differs at -0 and at minus infinity.
        wide = (np.array(each, np.float64, ndmin=1) for each in np.broadcast_arrays(base, exponent))
        return np.power(*wide).reshape(np.broadcast_shapes(base.shape, exponent.shape))
    whole = converted(exponent, np.dtype(np.int64))
    exact = np.where((whole < 0) & (np.abs(base) != 1), 0, np.power(base.astype(np.int64), np.abs(whole)))
    rough = converted(np.power(base, exponent, dtype=np.float64), base.dtype)
    return np.where(whole == exponent, exact.astype(base.dtype), rough)


def clip_bounds(dtype: np.dtype[Any], low: float | None, high: float | None) -> list[Any]:
    """Clip's attributes in this type. A missing bound is the type's last finite value, so infinities are clipped."""
    limits: Any = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
    bounds = limits.min if low is None else low, limits.max if high is None else high
    with np.errstate(over="ignore"):
        return [np.array(bound).astype(dtype).item() for bound in bounds]


def converted(x: Any, dtype: np.dtype[Any]) -> Any:
    """As in kernels, floats saturate into integers of 32 or 64 bits, NaN becomes zero, and narrower integers wrap."""
    x = np.asarray(x)
    if x.dtype.kind in "biu" or dtype.kind not in "iu":
        return x.astype(dtype)
    x, wide = x.astype(np.float64), np.iinfo(dtype if dtype.itemsize >= 4 else np.dtype(np.int32))
    inside = np.where((x >= wide.min) & (x < wide.max + 1.0), x, 0).astype(wide.dtype)
    return np.where(x >= wide.max + 1.0, wide.max, np.where(x < wide.min, wide.min, inside)).astype(dtype)


# What size programs can compute of ONNX's elementwise operators, by name.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": divide,
    "Mod": np.mod,
    "FMod": np.fmod,
    "Neg": np.negative,
    "Abs": np.abs,
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Pow": power,
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Reciprocal": np.reciprocal,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
}


def on_arrays(operation: str, dtype: np.dtype[Any], *arrays: np.ndarray) -> np.ndarray:
    """Cast, or one of `ELEMENTWISE`, with a result of this type."""
    result = converted(arrays[0], dtype) if operation == "Cast" else ELEMENTWISE[operation](*arrays)
    return np.asarray(result).astype(dtype, copy=False)


def elementwise(operation: str, dtypes: str, *items: Any) -> Any:
    """`on_arrays` for single numbers. `dtypes` names the result's type and then each item's, with spaces between."""
    result, *given = map(np.dtype, dtypes.split())
    with np.errstate(all="ignore"):
        value = on_arrays(operation, result, *map(np.array, items, given)).item()
    return int(value) if isinstance(value, bool) else value
