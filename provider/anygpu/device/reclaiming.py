"""Taking a resource back once the object that owns it has died."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Reclaimer(Generic[T]):
    """An owner's death runs no Python code, as `__del__` would. So it needs no lock, and cannot swallow Ctrl-C."""

    def __init__(self) -> None:
        self.in_use: dict[weakref.ref[Any], T] = {}
        self.dead: list[weakref.ref[Any]] = []

    def track(self, owner: object, item: T) -> None:
        self.in_use[weakref.ref(owner, self.dead.append)] = item

    def reclaim(self) -> list[T]:
        """The items whose owners have died since the last call."""
        items = []
        while self.dead:
            try:
                items.append(self.in_use.pop(self.dead.pop()))
            except IndexError:  # Another thread took the last one.
                break
        return items
