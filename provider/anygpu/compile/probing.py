"""Turning the shapes and the items of a run's values into symbols, and recording the probes that read them again."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anygpu.executable.executable import Guards, Probe
from anygpu.execute.frames import Frame, Label
from anygpu.execute.variants import room_axis_of
from anygpu_graph.symbolic import buckets
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.sizes import Dim, Scope, is_symbolic
from anygpu_kernels.tensor.storage import Room

Named = tuple[Label, int]  # A dynamic size: its label, and its value in this run.


class Growth(NamedTuple):
    """A cache of `past` positions, which `new` positions lengthen to `total`. Each is a size of other inputs."""

    total: Named
    past: Named
    new: Named


class Prober:
    """Sizes with equal labels and equal values share a symbol."""

    def __init__(
        self, scope: Scope, frame: Frame, labels: Mapping[int, Sequence[Label]], limits: Mapping[str, int]
    ) -> None:
        """`labels` has those of each tensor in the frame. `limits` gives some labels one bucket, up to a size."""
        self._scope, self._frame, self._labels, self._limits = scope, frame, labels, limits
        self._probes: list[Probe] = []
        self._shapes: dict[int, tuple[Dim, ...]] = {}
        self.rooms: dict[int, Room] = {}  # Of the values whose shapes have been asked for.
        self._symbols: dict[Named, Any] = {}
        self._holders: dict[Named, list[int]] = defaultdict(list)
        for value, own in labels.items():
            for named in zip(own, frame.values[value].shape):
                if named[0] is not None:
                    self._holders[named].append(value)
        self._growth = self._find_growth()

    def guards(self) -> Guards:
        return Guards(tuple(self._probes), self._scope.guards())

    def _find_growth(self) -> Growth | None:
        holders = {named: set(values) for named, values in self._holders.items()}
        caches = {
            named[1]: named
            for named, values in self._holders.items()
            if named[1] > 1 and len(self._frame.values[values[0]].shape) > 2 and len(values) > 1
        }
        for total in holders if caches else ():
            for new in holders:
                past = caches.get(total[1] - new[1])
                groups = [holders[each] for each in (total, past, new) if each]
                if past and new[1] and len(set().union(*groups)) == sum(map(len, groups)):
                    return Growth(total, past, new)
        return None

    def other(self, value: int) -> None:
        """Note that a value is no tensor."""
        self._probes.append(Probe(value, False, "", 0, False, False))

    def shape(self, value: int) -> tuple[Dim, ...]:
        if value not in self._shapes:
            numbers = self._frame.values[value].shape
            sizes = list(zip(self._labels.get(value, [None] * len(numbers)), numbers, strict=True))
            self._relate(sizes)
            self._shapes[value] = self._dimensions(self._arguments(value, len(sizes), False), sizes)
            if room := getattr(self._frame.values[value], "_room", None):
                self.rooms[value] = Room(room[0], self._item(self._scope.new_argument(), "capacity", room[1]))
        return self._shapes[value]

    def items(self, value: int, labels: Sequence[Label]) -> list[Any]:
        numbers = self._frame.items_of(value)
        arguments = self._arguments(value, len(numbers), True)
        return [self._item(*each) for each in zip(arguments, labels, numbers, strict=True)]

    def _item(self, argument: int, label: Label, number: Any) -> Any:
        if label is None or (label, number) in self._symbols:
            buckets.expect(self._scope, argument, item := self._symbols.get((label, number), number))
        else:
            item = self._symbols[label, number] = buckets.item(self._scope, argument, number)
        return item

    def _arguments(self, value: int, count: int, reads_items: bool) -> list[int]:
        given, is_donated = self._frame.values[value], value in self._frame.donated
        kind = given.dtype.name, len(given.shape), isinstance(given, Known), is_donated
        self._probes.append(Probe(value, reads_items, *kind, -1 if reads_items else room_axis_of(given)))
        return [self._scope.new_argument() for _ in range(count)]

    def _relate(self, sizes: list[Named]) -> None:
        """Before a cache's length is met, probe the new positions; and before its total, the cache."""
        growth = self._growth
        if growth and growth.past in sizes:
            self.shape(self._holders[growth.new][0])
        elif growth and growth.total in sizes:
            self.shape(self._holders[growth.past][0])
            self._symbols[growth.total] = self._known(growth.past) + self._known(growth.new)

    def _known(self, named: Named) -> Dim:
        return self._symbols.get(named, named[1])

    def _dimensions(self, arguments: list[int], sizes: list[Named]) -> tuple[Dim, ...]:
        fresh: dict[Named, int] = {}
        for argument, named in zip(arguments, sizes):
            if named[0] is not None and named[1] > 1 and named not in self._symbols:
                fresh.setdefault(named, argument)
        if fresh:
            self._symbols |= zip(fresh, self._new_symbols(fresh, sizes))
        shape = tuple(map(self._known, sizes))
        for argument, size in zip(arguments, shape):
            if argument not in fresh.values():
                buckets.expect(self._scope, argument, size)
        return shape

    def _new_symbols(self, fresh: dict[Named, int], sizes: list[Named]) -> Sequence[Dim]:
        last, growth = list(fresh)[-1], self._growth
        grows = growth is not None and last == growth.past
        bounded = growth.total if growth and grows else last
        return buckets.dimensions(
            self._scope,
            [(argument, number) for (_, number), argument in fresh.items()],
            [size for size in map(self._known, sizes) if is_symbolic(size)],
            unit=math.prod(number for label, number in sizes if label is None),
            leads=sizes[0] in fresh,
            growth=self._known(growth.new) if growth and grows else 0,
            limit=self._limits.get(str(bounded[0])),
        )
