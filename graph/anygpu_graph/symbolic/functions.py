"""The closed set of operations that a size program may use. Each is pure, and takes numbers and short strings."""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from anygpu_graph.errors import Error

from . import arithmetic, resize

LONGEST_PRODUCT = 512  # Bits. It bounds the time that any program can take.


class GuardFailed(Exception):
    """The sizes are not those that an executable was compiled for."""


def multiply(a: int, b: int) -> int:
    if (product := operator.index(a) * operator.index(b)).bit_length() > LONGEST_PRODUCT:
        raise OverflowError
    return product


def _requiring(holds: Callable[[Any, Any], bool]) -> Callable[[Any, Any], int]:
    def guard(a: Any, b: Any) -> int:
        if not holds(a, b):
            raise GuardFailed
        return 0

    return guard


def range_length(start: Any, limit: Any, delta: Any, dtype: str) -> int:
    """The length of a float Range."""
    with np.errstate(all="ignore"):
        steps = float(np.array(limit, dtype) - np.array(start, dtype)) / delta if delta else math.nan
    if math.isnan(steps) or steps == math.inf:
        raise Error(f"a range from {start} to {limit} in steps of {delta} has no length")
    return math.ceil(max(steps, 0))


def inverse_root(width: int) -> float:
    """Attention's default scale."""
    return max(width, 1) ** -0.5


def word_of(item: Any, dtype: str, position: int) -> int:
    """32 bits of a number, as the parameter buffer holds them."""
    return int(np.array([item], dtype).view(np.int32)[position])


def hash_word(*items: Any) -> int:
    """32 bits that depend on all the items, for a random generator's key."""
    return int.from_bytes(hashlib.blake2s(repr(items).encode(), digest_size=4).digest(), signed=True)


_NAMED: list[Callable[..., Any]] = [
    *(operator.add, multiply, operator.floordiv, min, max, int, math.trunc, arithmetic.elementwise),
    *(range_length, inverse_root, word_of, hash_word),
    *(resize.line_word, resize.line_real, resize.ratio_part, resize.ruling_part, resize.shrink, resize.is_whole_roi),
]
FUNCTIONS: dict[str, Callable[..., Any]] = {function.__name__: function for function in _NAMED} | {
    "require_at_least": _requiring(operator.ge),
    "require_equal": _requiring(operator.eq),
    "require_unequal": _requiring(operator.ne),
    "require_identical": _requiring(lambda a, b: repr(a) == repr(b)),  # It tells -0.0 from 0.0, and NaN equals itself.
}
