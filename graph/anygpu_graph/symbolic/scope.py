"""The symbols and guards of one plan, and the function that evaluates them on each run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .symbols import Dim, Real, Samples, Size, is_symbolic

SMALLEST_CLASS, CLASS_RATIO = 16, 4  # The size classes are 2-16, 17-64, 65-256 and so on.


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
        top, sign = class_top(abs(value)), 1 if value > 0 else -1
        bottom = 2 if top == SMALLEST_CLASS else top // CLASS_RATIO + 1
        self.guard(f"{bottom} <= {sign} * {source} <= {top}")
        samples = Samples(int(value), sign * top // 2, sign * top)
        return self.size(source, samples, bottom if value > 0 else -top)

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
        return self.size(source, samples, least)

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

    def size(self, source: str, samples: Samples, least: float) -> Size:
        """The integer that the expression `source` computes, as one atom."""
        return Size(self, (((self._atom(source, samples, least),), 1),))


def class_top(value: Dim) -> int:
    top = SMALLEST_CLASS
    while value > top:
        top *= CLASS_RATIO
    return top
