"""Symbolic numbers: integer polynomials in a scope's atoms, and floats that are single atoms."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .functions import FUNCTIONS
from .scope import Call, Monomial, Operand, Samples, Scope, Terms, atoms_in

Dim: TypeAlias = "int | Size"
T = TypeVar("T")

# A polynomial beyond either of these becomes an atom, so that arithmetic on sizes takes bounded time.
MOST_TERMS, HIGHEST_DEGREE = 32, 8
LARGEST_SAMPLE = 2**64


class Real:
    """A float that is computed from sizes, or given as an input. `derive` does arithmetic on it."""

    def __init__(self, scope: Scope, atom: int) -> None:
        self.scope, self.atom, self.samples = scope, atom, scope.samples[atom]

    def __str__(self) -> str:
        return f"a{self.atom}"

    def __float__(self) -> float:
        self.scope.require("identical", operand_of(self), self.samples.now)
        return self.samples.now


def _remembered(method: Callable[[Size, Any], T]) -> Callable[[Size, Any], T]:
    """Every layer of a model repeats the same arithmetic. Any guard is recorded the first time, and stays."""

    @functools.wraps(method)
    def recall(size: Size, other: Any) -> T:
        if type(other) is int:
            key: tuple[Any, Any] = method, other
        elif type(other) is Size:
            key = method, other.terms
        else:
            return method(size, other)
        result = size.results.get(key)
        if result is None:
            result = size.results[key] = method(size, other)
        return result

    return recall


class Size:
    """An integer polynomial in a scope's atoms. It is never a constant: those are plain ints."""

    __slots__ = ("results", "samples", "scope", "terms")
    __array_ufunc__ = None

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope, self.terms = scope, terms
        self.results: dict[Any, Any] = scope.results.setdefault(terms, {})
        now = typical = 0
        for atoms, coefficient in terms:
            now_term = typical_term = coefficient
            for atom in atoms:
                now_term *= scope.samples[atom].now
                typical_term *= scope.samples[atom].typical
            now += now_term
            typical += typical_term
        self.samples = Samples(now, typical)

    @staticmethod
    def of_atom(scope: Scope, atom: int) -> Size:
        return Size(scope, (((atom,), 1),))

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
        if len(self.terms) == 1:
            return False
        atoms = [Size.of_atom(self.scope, atom) for atom in sorted(atoms_in([self.terms]) - self.scope.dimensions)]
        parts: list[Dim] = [*(coefficient for _, coefficient in self.terms), *atoms]
        return not all(-(2**31) < part < 2**31 for part in parts)

    def _make(self, terms: Iterable[tuple[Monomial, int]]) -> Dim:
        summed: dict[Monomial, int] = {}
        for atoms, coefficient in terms:
            summed[atoms] = summed.get(atoms, 0) + coefficient
        kept = tuple(sorted(term for term in summed.items() if term[1]))
        if not any(atoms for atoms, _ in kept):
            return summed.get((), 0)
        size = Size(self.scope, kept)
        if len(kept) <= MOST_TERMS and all(len(atoms) <= HIGHEST_DEGREE for atoms, _ in kept):
            return size
        return derive(int, size, least=min(size.least, LARGEST_SAMPLE))

    @_remembered
    def __add__(self, other: Any) -> Dim:
        terms = terms_of(other)
        return NotImplemented if terms is None else self._make(self.terms + terms)

    @_remembered
    def __mul__(self, other: Any) -> Dim:
        terms = terms_of(other)
        if terms is None:
            return NotImplemented
        return self._make((tuple(sorted(x + y)), a * b) for x, a in self.terms for y, b in terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    @_remembered
    def __sub__(self, other: Any) -> Dim:
        return self + -other

    def __rsub__(self, other: Any) -> Dim:
        return -self + other

    @_remembered
    def __floordiv__(self, other: Any) -> Dim:
        if terms_of(other) is None:
            return NotImplemented
        if not isinstance(other, Size) and all(c % other == 0 for atoms, c in self.terms if atoms):
            return self._make((atoms, c // int(other)) for atoms, c in self.terms)
        quotient = _exact_quotient(self, other)
        return _floor_divide(self, other) if quotient is None else quotient

    def __rfloordiv__(self, other: Any) -> Dim:
        return _floor_divide(other, self) if other else 0

    @_remembered
    def __mod__(self, other: Any) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Dim:
        return other - other // self * self

    def _holds(self, relation: str, difference: Dim) -> bool:
        """Decide `difference >= 0` or `difference == 0`, with a guard unless the bounds prove it."""
        now = value_of(difference)
        result = now >= 0 if relation == ">=" else now == 0
        if isinstance(difference, Size) and not (difference.least > 0 or least(-difference) > 0):
            if relation == "==":
                self.scope.require("equal" if result else "unequal", difference.terms, 0)
            elif not result:
                self.scope.require("at_least", -1, difference.terms)
            elif difference.least < 0:
                self.scope.require("at_least", difference.terms, 0)
        return result

    @_remembered
    def __eq__(self, other: Any) -> bool:
        return terms_of(other) is not None and self._holds("==", self - other)

    @_remembered
    def __ge__(self, other: Any) -> bool:
        return NotImplemented if terms_of(other) is None else self._holds(">=", self - other)

    @_remembered
    def __le__(self, other: Any) -> bool:
        return NotImplemented if terms_of(other) is None else self._holds(">=", other - self)

    @_remembered
    def __gt__(self, other: Any) -> bool:
        return NotImplemented if terms_of(other) is None else self >= other + 1

    @_remembered
    def __lt__(self, other: Any) -> bool:
        return NotImplemented if terms_of(other) is None else self <= other - 1

    def __bool__(self) -> bool:
        return self != 0

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __index__(self) -> int:
        """Fix the size at its present value: another value will need another plan."""
        self._holds("==", self - self.samples.now)
        return self.samples.now


def terms_of(item: Any) -> Terms | None:
    if isinstance(item, Size):
        return item.terms
    return (((), int(item)),) if isinstance(item, (int, np.integer)) else None


def _exact_quotient(dividend: Size, divisor: Dim) -> Dim | None:
    """Long division of polynomials; None if it leaves a remainder."""

    def leading(item: Dim) -> tuple[Monomial, int]:
        return max(terms_of(item) or (), key=lambda term: (len(term[0]), term[0]))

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
    if value_of(dividend) >= 0 and dividend >= 0 and divisor > 0:  # Kernels divide faster where they know the sign.
        lower = 0 if isinstance(divisor, Size) else max(least(dividend), 0) // divisor
    return derive(operator.floordiv, dividend, divisor, least=lower)


def is_symbolic(item: Any) -> bool:
    return isinstance(item, (Size, Real))


def operand_of(item: Any) -> Operand:
    """A number, a symbol or a short string, as a scope keeps it."""
    if isinstance(item, Size):
        return item.terms
    if isinstance(item, Real):
        return (((item.atom,), 1),)
    plain = item.item() if isinstance(item, np.generic) else item
    return int(plain) if isinstance(plain, bool) else plain


def derive(function: Callable[..., Any], *arguments: Any, least: float = -math.inf) -> Any:
    """Apply one of `FUNCTIONS`, which returns an int or a float, now and again on every run."""
    assert FUNCTIONS.get(function.__name__) is function, "a stored executable could not call it"
    scope = next((each.scope for each in arguments if is_symbolic(each)), None)
    if scope is None:
        return function(*arguments)
    try:
        now = function(*map(value_of, arguments))
    except Exception:  # What the caller does about it is right for these arguments alone.
        for each in filter(is_symbolic, arguments):
            scope.require("identical", operand_of(each), value_of(each))
        raise
    try:
        typical = function(*(each.samples.typical if is_symbolic(each) else each for each in arguments))
    except Exception:  # Typical values are invented, and need not be valid arguments.
        typical = now
    samples = Samples(now, typical if abs(typical) <= LARGEST_SAMPLE else now)
    atom = scope.atom(Call(function.__name__, tuple(map(operand_of, arguments))), samples, least)
    return Real(scope, atom) if isinstance(now, float) else Size.of_atom(scope, atom)


def value_of(item: Any) -> Any:
    """The present value, with no guard: only for choices that are right whatever it is."""
    return item.samples.now if is_symbolic(item) else item


def least(size: Dim) -> float:
    return size.least if isinstance(size, Size) else size


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal on every run. It records no guard."""
    if isinstance(a, Size):
        return isinstance(b, Size) and a.terms == b.terms
    return not isinstance(b, Size) and a == b
