"""Index arithmetic, kept as polynomials.

Operators compute every address one element at a time. Knowing the algebra is what lets the
language cancel a reshape's divisions, drop bounds checks, and see that four addresses are one vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Op, current
from anygpu_shaders.ir.types import BOOL, I32, U32, Scalar

from .values import Value, binary, constant, where

T = TypeVar("T")
LIMIT = 2**31 - 1

Monomial = tuple[int, ...]  # Ids of atoms, newest first, so that sums add loop invariants first.
Terms = tuple[tuple[Monomial, int], ...]


@dataclass
class Atom:
    """An int32 value that the algebra cannot see into, and what is known of it."""

    op: Op
    low: int
    high: int
    division: tuple[Index, Index, Index] | None = None  # For a remainder: dividend, divisor, quotient.


def _atom(id: int) -> Atom:
    return current().lasting[id]


def _once(function: Callable[..., T], *arguments: Hashable) -> T:
    """The lanes of a vector differ only in their offsets, so the work on their terms is done once."""
    known, key = current().known, (function, arguments)
    found = known.get(key)
    if found is None:
        found = known[key] = function(*arguments)
    return found


class Index(Value):
    """An int32 that does not overflow. `//` and `%` round down, and take positive divisors."""

    __slots__ = ("offset", "terms")

    def __init__(self, terms: Terms = (), offset: int = 0) -> None:
        self.terms, self.offset = terms, offset

    @staticmethod
    def of(value: Value, low: int = -LIMIT, high: int = LIMIT) -> Index:
        """Treat a value as an index. The caller vouches that it lies in [low, high]."""
        if isinstance(value, Index):
            return value
        value = value.to(I32)
        if value.number is not None or low == high:
            return Index((), low if value.number is None else value.number)
        atom = current().lasting.setdefault(value.op.id, Atom(value.op, low, high))
        atom.low, atom.high = min(atom.low, low), max(atom.high, high)
        return Index((((value.op.id,), 1),))

    @property
    def type(self) -> Scalar:
        return I32

    @property
    def key(self) -> tuple[Terms, int]:
        return self.terms, self.offset

    @property
    def number(self) -> int | None:
        return None if self.terms else self.offset

    @property
    def op(self) -> Op:
        builder = current()
        if not self.terms:
            return constant(self.offset, I32).op
        base = builder.remember(self.terms, self._sum_terms)
        return builder.pure(Opcode.INDEX_ADD, I32, base, constant(self.offset, I32).op) if self.offset else base

    def _sum_terms(self) -> Op:
        builder, total = current(), None
        for monomial, coefficient in self.terms:
            product = None if coefficient == 1 else constant(coefficient, I32).op
            for id in reversed(monomial):
                factor = _atom(id).op
                product = factor if product is None else builder.pure(Opcode.INDEX_MUL, I32, factor, product)
            assert product is not None
            total = product if total is None else builder.pure(Opcode.INDEX_ADD, I32, total, product)
        assert total is not None
        return total

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value that it can take."""
        low = high = self.offset
        for monomial, coefficient in self.terms:
            least = most = coefficient
            for id in monomial:
                atom = _atom(id)
                corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        return low, high

    @property
    def step(self) -> int:
        """The largest number known to divide the index less its offset; 0 for a constant."""
        return math.gcd(*[coefficient for _, coefficient in self.terms])

    def __add__(self, other: Any) -> Any:
        if type(other) is int:
            return Index(self.terms, self.offset + other)
        index = other if type(other) is Index else _operand(other)
        if index is None:
            return binary(Opcode.ADD, self, other)
        if not self.terms or not index.terms:
            return Index(self.terms or index.terms, self.offset + index.offset)
        total = _once(_sum_rejoined, self.terms, index.terms)
        return Index(total.terms, total.offset + self.offset + index.offset)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            if other == 1:
                return self
            if not other or not self.terms:
                return Index((), self.offset * other)
            return Index(tuple([(monomial, factor * other) for monomial, factor in self.terms]), self.offset * other)
        index = _operand(other)
        if index is None:
            return binary(Opcode.MUL, self, other)
        if not index.terms or not self.terms:
            return self * int(index.offset) if self.terms else index * int(self.offset)
        products: dict[Monomial, int] = {}
        for left, a in (*self.terms, ((), self.offset)):
            for right, b in (*index.terms, ((), index.offset)):
                monomial = tuple(sorted(left + right, reverse=True))
                products[monomial] = products.get(monomial, 0) + a * b
        return _polynomial(products, products.pop(()))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        if type(other) is int:
            return Index(self.terms, self.offset - other)
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __divmod__(self, other: Any) -> tuple[Index, Index]:
        if type(other) is int:
            if other == 1 or not self.terms:
                return Index(self.terms, self.offset // other), Index((), self.offset % other)
            return _once(_divide_keys, self.terms, self.offset, (), other)
        return _once(_divide_keys, self.terms, self.offset, *as_index(other).key)

    def __floordiv__(self, other: Any) -> Index:
        return divmod(self, other)[0]

    def __mod__(self, other: Any) -> Index:
        return divmod(self, other)[1]

    def __lt__(self, other: Any) -> Value:
        if type(other) is int:
            return _once(_test_sign, self.terms, self.offset - other, True)
        return binary(Opcode.LT, self, other) if _operand(other) is None else _is_negative(self - other)

    def __le__(self, other: Any) -> Value:
        return binary(Opcode.LE, self, other) if _operand(other) is None else _is_negative(self - other - 1)

    def __gt__(self, other: Any) -> Value:
        return binary(Opcode.LT, other, self) if _operand(other) is None else _is_negative(other - self)

    def __ge__(self, other: Any) -> Value:
        return binary(Opcode.LE, other, self) if _operand(other) is None else _is_negative(other - self - 1)

    def within(self, size: Any) -> Value:
        return (self >= 0) & (self < size)

    def clamp(self, low: Any, high: Any) -> Index:
        low, high = as_index(low), as_index(high)
        clamped = where(self < low, low, where(self > high, high, self))
        return Index.of(clamped, min(low.bounds[0], high.bounds[0]), min(high.bounds[1], LIMIT))


def _operand(item: Any) -> Index | None:
    """Return the item as an index, or None for a value that holds data."""
    if isinstance(item, Value):
        return item if isinstance(item, Index) else None
    if isinstance(item, (int, np.integer)):
        return Index((), int(item))
    convert = current().convert
    if isinstance(item, float) or convert is None:
        raise TypeError(f"{item!r} is not an index")
    return convert(item)


def as_index(item: Any) -> Index:
    """A number, a size or an int32 value as an index."""
    if type(item) is Index:
        return item
    index = _operand(item)
    return Index.of(item) if index is None else index


def _polynomial(terms: dict[Monomial, int], offset: int) -> Index:
    return Index(tuple(sorted(term for term in terms.items() if term[1])), offset)


def _sum(a: Index, b: Index) -> Index:
    terms = dict(a.terms)
    for monomial, coefficient in b.terms:
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return _polynomial(terms, a.offset + b.offset)


def _sum_rejoined(a: Terms, b: Terms) -> Index:
    return _rejoin(_sum(Index(a), Index(b)))


def _rejoin(index: Index) -> Index:
    """Turn (x // d) * d + x % d back into x."""
    for monomial, coefficient in index.terms:
        for position, id in enumerate(monomial):
            if division := _atom(id).division:
                dividend, divisor, quotient = division
                if not any(quotient.terms[0][0][0] in other for other, _ in index.terms):
                    continue
                rest = monomial[:position] + monomial[position + 1 :]
                factor = Index(((rest, coefficient),)) if rest else Index((), coefficient)
                parts = _sum(factor * divisor * quotient, Index(((monomial, coefficient),)))
                if set(parts.terms) <= set(index.terms):
                    return _rejoin(_sum(_sum(index, -parts), factor * dividend))
    return index


def _split(index: Index, monomial: Monomial, factor: int) -> tuple[Index, Index]:
    """Write the index as multiple * (factor * monomial) + rest."""
    multiple: dict[Monomial, int] = {}
    rest = []
    for term, coefficient in index.terms:
        remaining = list(term)
        for id in monomial:
            if id in remaining:
                remaining.remove(id)
        if coefficient % factor == 0 and len(remaining) == len(term) - len(monomial):
            multiple[tuple(remaining)] = coefficient // factor
        else:
            rest.append((term, coefficient))
    whole, offset = (0, index.offset) if monomial else divmod(index.offset, factor)
    return _polynomial(multiple, whole + multiple.pop((), 0)), Index(tuple(rest), offset)


def _split_terms(terms: Terms, factor: int) -> tuple[Index, Index]:
    return _split(Index(terms), (), factor)


def _divide_keys(terms: Terms, offset: int, divisor_terms: Terms, divisor_offset: int) -> tuple[Index, Index]:
    return _divide(Index(terms, offset), Index(divisor_terms, divisor_offset))


def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """The quotient and the remainder. A division is emitted only for the part that algebra cannot settle."""
    whole, rest = Index(), dividend
    if not divisor.terms:
        size = divisor.offset
        whole, rest = _once(_split_terms, dividend.terms, size)
        whole, rest = whole + dividend.offset // size, rest + dividend.offset % size
        low, high = rest.bounds
        if low // size == high // size:
            return whole + low // size, rest - low // size * size
        # (g * a + b) // (g * c) is a // c when 0 <= b < g.
        for common in sorted({math.gcd(size, coefficient) for _, coefficient in rest.terms} - {1})[::-1]:
            coarse, fine = _split(rest, (), common)
            low, high = fine.bounds
            if low >= 0 and high < common:
                quotient, remainder = divmod(coarse, size // common)
                return whole + quotient, remainder * common + fine
    elif len(divisor.terms) == 1 and not divisor.offset:
        whole, rest = _split(dividend, *divisor.terms[0])
    excess = rest - divisor
    if rest.number == 0 or (_test_sign(excess.terms, excess.offset, False).number and rest.bounds[0] >= 0):
        return whole, rest
    quotient, remainder = _emit_division(rest, divisor)
    return whole + quotient, remainder


def _emit_division(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    low, high = dividend.bounds
    least, most = divisor.bounds
    x, d = Value(dividend.op), Value(divisor.op)
    if low >= 0:
        result = (x.to(U32) / d.to(U32)).to(I32)
    else:
        sign = x >> 31  # For negative x, x // d is ~(~x // d).
        result = ((x ^ sign).to(U32) / d.to(U32)).to(I32) ^ sign
    least = max(least, 1)
    quotient = Index.of(result, min(max(low, -LIMIT) // least, 0), max(min(high, LIMIT) // least, 1))
    remainder = Index.of(x - result * d, 0, min(most, LIMIT) - 1)
    if remainder.terms:
        _atom(remainder.terms[0][0][0]).division = (dividend, divisor, quotient)
    return quotient, remainder


def _is_negative(index: Index) -> Value:
    return _once(_test_sign, index.terms, index.offset, True)


def _test_sign(terms: Terms, offset: int, emit: bool) -> Value:
    """Whether the index is negative. Without `emit`, whether it is known to be."""
    index = Index(terms, offset)
    low, high = index.bounds
    if high < 0 or low >= 0:
        return constant(high < 0, BOOL)
    for monomial, coefficient in index.terms:  # A remainder is less than its divisor.
        division = _atom(monomial[0]).division
        if division and len(monomial) == 1 and coefficient > 0:
            largest = _sum(_sum(index, Index(((monomial, -coefficient),))), (division[1] - 1) * coefficient)
            if largest.bounds[1] < 0:
                return constant(True, BOOL)
    if not emit:
        return constant(False, BOOL)
    # Dividing out the step gives all the lanes of a vector the same test.
    step = index.step
    reduced = Index(tuple((monomial, coefficient // step) for monomial, coefficient in index.terms))
    return binary(Opcode.LT, Value(reduced.op), -(index.offset // step))


def unravel(position: Index, sizes: Sequence[Any]) -> tuple[Index, ...]:
    """Split a row-major position. The outermost index is left to run past its size."""
    indices = [Index()] * len(sizes)
    axes = [axis for axis, size in enumerate(sizes) if type(size) is not int or size != 1]
    for axis in reversed(axes[1:]):
        position, indices[axis] = divmod(position, sizes[axis])
    if axes:
        indices[axes[0]] = position
    return tuple(indices)


def ravel(indices: Sequence[Any], sizes: Sequence[Any]) -> Index:
    """The row-major position of these indices."""
    position = Index()
    for index, size in zip(indices, sizes, strict=True):
        position = position * size + as_index(index)
    return position
