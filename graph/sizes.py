"""Sizes that change from run to run.

A size is an int, or a polynomial in the input dimensions that carries its present value. Code treats
both alike. Comparing a Size, or turning it into an int, records a guard, and a plan serves for as
long as its guards hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Monomial = tuple[int, ...]
Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"

SMALLEST_CLASS, CLASS_RATIO = 16, 4  # The size classes are 2-16, 17-64, 65-256 and so on.
MOST_TERMS = 32  # A longer polynomial becomes an atom, so that arithmetic on sizes takes bounded time.


class Samples(NamedTuple):
    """A number's value now, in the middle of the inputs' size classes, and at their top."""

    now: Any
    middle: Any
    top: Any


class Scope:
    """One plan's symbols and guards, kept as the lines of the function that evaluates them."""

    def __init__(self) -> None:
        self.samples: list[Samples] = []
        self.least: list[float] = []
        self._lines: dict[str, int | None] = {}  # An atom's expression and number, or a guard.
        self._objects: dict[Any, tuple[str, Any]] = {}

    def symbol(self, position: int, value: Any) -> Any:
        """Stand for entry `position` of the evaluator's argument. Zero and one stay constants."""
        source = f"given[{position}]"
        if isinstance(value, float):
            return Real(self, self._atom(source, Samples(value, value, value), -math.inf))
        if abs(value) < 2:
            self.expect(position, int(value))
            return int(value)
        top, sign = _class_top(abs(value)), 1 if value > 0 else -1
        bottom = 2 if top == SMALLEST_CLASS else top // CLASS_RATIO + 1
        self.guard(f"{bottom} <= {sign} * {source} <= {top}")
        samples = Samples(int(value), sign * top // 2, sign * top)
        return self._size(source, samples, bottom if value > 0 else -top)

    def expect(self, position: int, item: Any) -> None:
        """Guard that entry `position` of the evaluator's argument is this number."""
        if isinstance(item, (float, Real)):  # repr tells -0.0 from 0.0, and makes NaN equal itself.
            self.guard(f"repr(given[{position}]) == repr({self._source(item)})")
        else:
            self.guard(f"given[{position}] == {self._source(item)}")

    def guard(self, condition: str) -> None:
        self._lines.setdefault(condition)

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], least: float) -> Any:
        def sample(index: int) -> Any:
            return function(*(each.samples[index] if is_symbolic(each) else each for each in arguments))

        now = sample(0)
        try:
            samples = Samples(now, sample(1), sample(2))
        except Exception:  # The other samples are invented, and need not be valid arguments.
            samples = Samples(now, now, now)
        source = f"{self._name(function)}({', '.join(map(self._source, arguments))})"
        if isinstance(now, float):
            return Real(self, self._atom(source, samples, least))
        return self._size(source, samples, least)

    def evaluator(self, numbers: Iterable[Any]) -> Callable[[Sequence[Any]], list[Any] | None]:
        """Compile a function from the symbols' values to `numbers`, or to None if a guard fails."""
        lines = [
            f"if not ({source}): return None" if atom is None else f"a{atom} = {source}"
            for source, atom in self._lines.items()
        ]
        lines.append(f"return [{', '.join(map(self._source, numbers))}]")
        namespace = dict(self._objects.values())
        exec("\n    ".join(["def evaluate(given):", *lines]), namespace)  # Only numbers are pasted in.
        return namespace["evaluate"]

    def _source(self, item: Any) -> str:
        return str(item) if is_symbolic(item) or type(item) is int else self._name(item)

    def _name(self, item: Any) -> str:
        key = id(item) if isinstance(item, np.ndarray) else (type(item), repr(item))  # An array's repr omits digits.
        return self._objects.setdefault(key, (f"o{len(self._objects)}", item))[0]

    def _atom(self, source: str, samples: Samples, least: float) -> int:
        atom = self._lines.get(source)
        if atom is None:
            atom = self._lines[source] = len(self.samples)
            self.samples.append(samples)
            self.least.append(least)
        return atom

    def _size(self, source: str, samples: Samples, least: float) -> Size:
        return Size(self, (((self._atom(source, samples, least),), 1),))


class Real:
    """A float that is computed from sizes, or given as an input. `derive` does arithmetic on it."""

    def __init__(self, scope: Scope, atom: int) -> None:
        self.scope, self.atom, self.samples = scope, atom, scope.samples[atom]

    def __str__(self) -> str:
        return f"a{self.atom}"

    def __float__(self) -> float:
        self.scope.guard(f"repr({self}) == {repr(self.samples.now)!r}")
        return self.samples.now


class Size:
    """An integer polynomial in a scope's atoms. It is never a constant: those are plain ints."""

    __slots__ = ("samples", "scope", "terms")
    __array_ufunc__ = None

    def __init__(self, scope: Scope, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.scope, self.terms = scope, terms
        self.samples = Samples(
            *(sum(c * math.prod(scope.samples[a][i] for a in atoms) for atoms, c in terms) for i in range(3))
        )

    def __str__(self) -> str:
        return f"({' + '.join('*'.join([str(c), *(f'a{a}' for a in atoms)]) for atoms, c in self.terms)})"

    def __repr__(self) -> str:
        return str(self.samples.now)  # Error messages show shapes as the user gave them.

    def __hash__(self) -> int:
        return hash(self.terms)

    @property
    def least(self) -> float:
        lows = self.scope.least
        if any(atoms and (c < 0 or min(lows[a] for a in atoms) < 0) for atoms, c in self.terms):
            return -math.inf
        return sum(c * math.prod(lows[a] for a in atoms) for atoms, c in self.terms)

    @property
    def has_large_parts(self) -> bool:
        """Whether it is a sum with a part beyond int32, as the length of a range far from zero is."""
        samples = self.scope.samples
        parts = [n for atoms, c in self.terms for n in (c, *(sample for atom in atoms for sample in samples[atom]))]
        return len(self.terms) > 1 and max(map(abs, parts)) >= 2**31

    def _make(self, terms: Iterable[tuple[Monomial, int]]) -> Dim:
        summed: dict[Monomial, int] = {}
        for atoms, coefficient in terms:
            summed[atoms] = summed.get(atoms, 0) + coefficient
        kept = tuple(sorted(term for term in summed.items() if term[1]))
        if not any(atoms for atoms, _ in kept):
            return summed.get((), 0)
        size = Size(self.scope, kept)
        return size if len(kept) <= MOST_TERMS else self.scope._size(str(size), size.samples, size.least)

    def __add__(self, other: Any) -> Dim:
        terms = _terms(other)
        return NotImplemented if terms is None else self._make(self.terms + terms)

    def __mul__(self, other: Any) -> Dim:
        terms = _terms(other)
        if terms is None:
            return NotImplemented
        return self._make((tuple(sorted(x + y)), a * b) for x, a in self.terms for y, b in terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Any) -> Dim:
        return self + -other

    def __rsub__(self, other: Any) -> Dim:
        return -self + other

    def __floordiv__(self, other: Any) -> Dim:
        if _terms(other) is None:
            return NotImplemented
        if not isinstance(other, Size) and all(c % other == 0 for atoms, c in self.terms if atoms):
            return self._make((atoms, c // int(other)) for atoms, c in self.terms)
        quotient = _exact_quotient(self, other)
        return _floor_divide(self, other) if quotient is None else quotient

    def __rfloordiv__(self, other: Any) -> Dim:
        return _floor_divide(other, self) if other else 0

    def __mod__(self, other: Any) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Dim:
        return other - other // self * self

    def _holds(self, relation: str, difference: Dim) -> bool:
        """Decide `difference >= 0` or `difference == 0`, with a guard unless the bounds prove it."""
        now = value_of(difference)
        result = now >= 0 if relation == ">=" else now == 0
        if isinstance(difference, Size) and not (difference.least > 0 or least(-difference) > 0):
            self.scope.guard(f"({difference} {relation} 0) is {result}")
        return result

    def __eq__(self, other: Any) -> bool:
        return _terms(other) is not None and self._holds("==", self - other)

    def __ge__(self, other: Any) -> bool:
        return NotImplemented if _terms(other) is None else self._holds(">=", self - other)

    def __le__(self, other: Any) -> bool:
        return NotImplemented if _terms(other) is None else self._holds(">=", other - self)

    def __gt__(self, other: Any) -> bool:
        return NotImplemented if _terms(other) is None else self >= other + 1

    def __lt__(self, other: Any) -> bool:
        return NotImplemented if _terms(other) is None else self <= other - 1

    def __bool__(self) -> bool:
        return self != 0

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __index__(self) -> int:
        """Fix the size at its present value: another value will need another plan."""
        self._holds("==", self - self.samples.now)
        return self.samples.now


def _terms(item: Any) -> tuple[tuple[Monomial, int], ...] | None:
    if isinstance(item, Size):
        return item.terms
    return (((), int(item)),) if isinstance(item, (int, np.integer)) else None


def _exact_quotient(dividend: Size, divisor: Dim) -> Dim | None:
    """Long division of polynomials; None if it leaves a remainder."""

    def leading(item: Dim) -> tuple[Monomial, int]:
        return max(_terms(item) or (), key=lambda term: (len(term[0]), term[0]))

    (factors, scale), rest = leading(divisor), dividend + 0
    quotient: Dim = 0
    while not same(rest, 0):
        atoms, coefficient = leading(rest)
        remaining = list(atoms)
        for atom in factors:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if coefficient % scale:
            return None
        term = dividend._make([(tuple(remaining), coefficient // scale)])
        quotient, rest = quotient + term, rest - term * divisor
    return quotient


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    lower = -math.inf
    if least(dividend) >= 0 and least(divisor) > 0:
        lower = 0 if isinstance(divisor, Size) else least(dividend) // divisor
    return derive(
        int.__floordiv__, *(each + 0 if is_symbolic(each) else int(each) for each in (dividend, divisor)), least=lower
    )


def _class_top(value: int) -> int:
    top = SMALLEST_CLASS
    while top < value:
        top *= CLASS_RATIO
    return top


def is_symbolic(item: Any) -> bool:
    return isinstance(item, (Size, Real))


def derive(function: Callable[..., Any], *arguments: Any, least: float = -math.inf) -> Any:
    """Apply a pure function that returns an int or a float, now and again on every run."""
    scope = next((each.scope for each in arguments if is_symbolic(each)), None)
    return function(*arguments) if scope is None else scope.call(function, arguments, least)


def value_of(item: Any) -> Any:
    """The present value, with no guard: only for choices that are right whatever it is."""
    return item.samples.now if is_symbolic(item) else item


def least(size: Dim) -> float:
    return size.least if isinstance(size, Size) else size


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal on every run. It records no guard."""
    if isinstance(a, Size) or isinstance(b, Size):
        return _terms(a) == _terms(b)
    return a == b


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def key_of(sizes: Iterable[Dim]) -> tuple[Any, ...]:
    """Sizes as a dictionary key whose comparison records no guard."""
    return tuple(size.terms if isinstance(size, Size) else size for size in sizes)


def divides(factor: int, size: Dim) -> bool:
    """Whether the size is a multiple of `factor` on every run. It records no guard."""
    return all(coefficient % factor == 0 for _, coefficient in _terms(size) or ())


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)  # type: ignore[type-var, return-value]


def upper_bound(size: Dim) -> int:
    """A bound that holds throughout the inputs' size classes."""
    if not isinstance(size, Size):
        return size
    if size.samples.top > 0 and size <= size.samples.top:
        return size.samples.top
    top = SMALLEST_CLASS
    while size > top:
        top *= CLASS_RATIO
    return top


def typical(size: Dim) -> int:
    """The value to choose algorithms for. It is the same throughout the inputs' size classes."""
    if not isinstance(size, Size):
        return size
    bound = upper_bound(size)
    return size.samples.middle if bound == size.samples.top and size.samples.middle > 0 else bound // 2
