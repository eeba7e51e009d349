"""Sizes that change from run to run.

A size is an int, or a polynomial in the input dimensions that carries its present value. Code treats
both alike. Comparing a Size, or turning it into an int, records a guard, and a plan serves for as
long as its guards hold. This module is what others import: `symbols.py` has the algebra,
`scope.py` the guards, and `buckets.py` the typical values.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from .buckets import capped_bound, typical, upper_bound
from .scope import Scope
from .symbols import Dim, Size, derive, is_symbolic, same, terms_of, value_of

__all__ = [
    "Dim", "Scope", "Shape", "Size", "capped_bound", "ceil_div", "derive", "divides", "is_symbolic", "key_of",
    "power_of_two_above", "product", "same", "same_shape", "static_factor", "typical", "upper_bound", "value_of",
]  # fmt: skip

Shape: TypeAlias = "tuple[Dim, ...]"


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def key_of(sizes: Iterable[Dim]) -> tuple[Any, ...]:
    """Sizes as a dictionary key whose comparison records no guard."""
    return tuple([size.terms if isinstance(size, Size) else size for size in sizes])


def static_factor(size: Dim) -> int:
    """The largest number that the size is a multiple of on every run. It records no guard."""
    return math.gcd(*(coefficient for _, coefficient in terms_of(size) or ()))


def divides(factor: int, size: Dim) -> bool:
    """Whether the size is a multiple of `factor` on every run. It records no guard."""
    return all(coefficient % factor == 0 for _, coefficient in terms_of(size) or ())


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)  # type: ignore[type-var, return-value]
