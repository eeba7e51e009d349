"""Shape buckets: the ranges of sizes for which one choice of algorithms is made.

What an algorithm's speed follows is the amount of work, so a bucket bounds an input's *volume*, the product of its
dynamic sizes, and not each size. Its guard is recorded only when something asks for a typical value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .scope import ARGUMENT, Bucket, Call, Samples, Scope, atoms_in
from .symbols import Dim, Real, Size, operand_of, value_of

RATIO = 8  # The buckets end at 8, 64, 512, 4,096 and so on.
HEAVY = 1024  # Where each unit of the volume is fewer elements than this, the first two buckets are one.
LARGEST_BATCH = 8  # The most that the first of several dynamic sizes is taken to be.


def bucket_of(volume: int, unit: int = 1) -> tuple[int, int]:
    """The least and the greatest volume of its bucket. `unit` is the product of the input's static sizes."""
    low, high = 2, RATIO if unit >= HEAVY else RATIO * RATIO
    while volume > high:
        low, high = high + 1, high * RATIO
    return low, high


def _middle(high: int) -> int:
    return high * 3 // 8 if high > RATIO else high // 2 + 1  # Near the geometric mean.


def _shares(volume: float, count: int) -> list[int]:
    """Typical sizes with this product. The first of several is usually a batch, which is small."""
    if count == 1:
        return [max(round(volume), 2)]
    batch = min(max(round(volume ** (1 / (count + 1))), 2), LARGEST_BATCH)
    return [batch, *[max(round((volume / batch) ** (1 / (count - 1))), 2)] * (count - 1)]


def _sides(volume: float, count: int) -> list[int]:
    return [max(round(volume ** (1 / count)), 2)] * count


def dimensions(
    scope: Scope,
    sizes: Sequence[tuple[int, int]],
    others: Sequence[Dim] = (),
    *,
    unit: int = 1,
    leads: bool = True,
    growth: Dim = 0,
    limit: int | None = None,
) -> list[Size]:
    """Symbols for the new dynamic sizes of one tensor, given as (argument, value). Each is at least 2.

    `others` are its dynamic sizes that have symbols, and `leads` says whether a new one is its first axis. `growth` is
    added to the last, so that a cache's length changes bucket together with its total. With `limit`, one bucket takes
    every volume up to that.
    """
    values = [value for _, value in sizes]
    now = math.prod([*values[:-1], values[-1] + value_of(growth), *map(value_of, others)])
    low, high = (2, limit) if limit and now <= limit else bucket_of(now, unit)
    rest = _middle(high) / math.prod(_sample(size) for size in others)
    typicals = (_shares if leads else _sides)(rest, len(sizes))
    typicals[-1] = max(typicals[-1] - _sample(growth), 2)
    symbols = []
    for (argument, value), typical_value in zip(sizes, typicals):
        symbols.append(symbol := Size.of_atom(scope, _argument(scope, argument, Samples(value, typical_value), 2)))
        scope.require("at_least", symbol.terms, 2)
    volume: Any = math.prod([*symbols[:-1], symbols[-1] + growth, *others])  # type: ignore[type-var]
    inherited = frozenset().union(*(scope.buckets[atom] for atom in atoms_in([volume.terms])))
    for atom in atoms_in(symbol.terms for symbol in symbols):
        scope.buckets[atom] = inherited | {Bucket(volume.terms, low, high)}
        scope.dimensions.add(atom)
        if high == limit:
            scope.limits[atom] = high
    return symbols


def item(scope: Scope, argument: int, value: int | float) -> Any:
    """A symbol for an element that decides a shape. 0, 1 and -1 stay constants."""
    if isinstance(value, float):
        return Real(scope, _argument(scope, argument, Samples(value, value), -math.inf))
    if abs(value) < 2:
        expect(scope, argument, int(value))
        return int(value)
    sign = 1 if value > 0 else -1
    low, high = bucket_of(abs(value))
    atom = _argument(scope, argument, Samples(value, sign * _middle(high)), 2 if value > 0 else -math.inf)
    magnitude = (((atom,), sign),)
    scope.require("at_least", magnitude, 2)
    scope.buckets[atom] = frozenset([Bucket(magnitude, low, high)])
    return Size.of_atom(scope, atom)


def unbucketed(scope: Scope, argument: int) -> Size:
    """A symbol for a number that no decision follows, such as the run's."""
    return Size.of_atom(scope, _argument(scope, argument, Samples(0, 0), 0))


def expect(scope: Scope, argument: int, expected: Any) -> None:
    """Guard that an argument equals a number, or a symbol."""
    given = (((_argument(scope, argument, Samples(0, 0), -math.inf),), 1),)
    scope.require("identical" if isinstance(expected, (float, Real)) else "equal", given, operand_of(expected))


def _argument(scope: Scope, argument: int, samples: Samples, least: float) -> int:
    return scope.atom(Call(ARGUMENT, (argument,)), samples, least)


def _sample(size: Dim) -> int:
    return size.samples.typical if isinstance(size, Size) else size


def typical(size: Dim) -> int:
    """The value to choose algorithms for. It is the same throughout the inputs' buckets."""
    if not isinstance(size, Size):
        return size
    size.scope.require_buckets(size.terms)
    return size.samples.typical if size.samples.typical > 0 else upper_bound(size) // 2


def upper_bound(size: Dim) -> int:
    """A guarded bound: the least of 16, 64, 256, 512, 1,024, 4,096 and so on that holds. Buckets end at these too."""
    if not isinstance(size, Size):
        return size
    if (limit := _limit_of(size)) and size <= limit:
        return limit
    exponent = max((value_of(size) - 1).bit_length(), 4)
    while not _ends_a_range(exponent):
        exponent += 1
    below = max(each for each in range(exponent) if _ends_a_range(each))
    size.scope.require("at_least", 1 << exponent, size.terms)
    if exponent > 4:
        size.scope.require("at_least", size.terms, (1 << below) + 1)
    return 1 << exponent


def capped_bound(size: Dim, cap: int) -> int:
    """The lesser of `upper_bound` and `cap`. All the sizes that reach the cap share one guard, and so a plan."""
    if not isinstance(size, Size) or _limit_of(size):
        return min(upper_bound(size), cap)
    ends = [1 << each for each in range(4, (cap - 1).bit_length()) if _ends_a_range(each)]
    return cap if size > max(ends, default=0) else min(upper_bound(size), cap)


def _limit_of(size: Size) -> int:
    """The largest limit of its dimensions, or 0 if one has none."""
    limits = [size.scope.limits.get(atom, 0) for atom in atoms_in([size.terms])]
    return max(limits) if all(limits) else 0


def _ends_a_range(exponent: int) -> bool:
    return exponent % 2 == 0 or exponent % 3 == 0
