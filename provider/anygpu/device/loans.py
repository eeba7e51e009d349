"""Lending things for as long as their borrowers live."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Loans(Generic[T]):
    """A borrower's death runs no Python code, as `__del__` would. So it needs no lock, and cannot swallow Ctrl-C."""

    def __init__(self) -> None:
        self.out: dict[weakref.ref[Any], T] = {}
        self.ended: list[weakref.ref[Any]] = []

    def lend(self, borrower: object, item: T) -> None:
        self.out[weakref.ref(borrower, self.ended.append)] = item

    def take_back(self) -> list[T]:
        """The items whose borrowers have died since the last call."""
        items = []
        while self.ended:
            try:
                items.append(self.out.pop(self.ended.pop()))
            except IndexError:  # Another thread took the last one.
                break
        return items
