"""Matching a run to one of a segment's plans, by the guards that each was compiled under."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from anygpu.executable.executable import Deferral, Guards, Probe
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.program import RUN_NUMBER

from .frames import Frame
from .plan import Plan
from .sizes import Sizes

MOST_SHAPES = 64  # For which a variant remembers its sizes.


def arguments_of(guards: Guards, frame: Frame, run_number: int, random_seed: int) -> list[Any] | None:
    """The arguments of the size programs, or None if a guard fails."""
    arguments = [run_number, random_seed]
    for probe in guards.probes:
        if not _is_of_its_kind(probe, frame):
            return None
        if probe.dtype:
            arguments += frame.items_of(probe.value) if probe.reads_items else frame.values[probe.value].shape
        if probe.room_axis >= 0:
            arguments.append(frame.values[probe.value]._room[1])
    return None if guards.program.run(arguments) is None else arguments


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # numpy takes microseconds over it.


def room_axis_of(given: Any) -> int:
    room = getattr(given, "_room", None)
    return room[0] if room else -1


def _is_of_its_kind(probe: Probe, frame: Frame) -> bool:
    """A value that was a tensor may be something else on another path."""
    given: Any = frame.values.get(probe.value)
    if not (probe.dtype and hasattr(given, "dtype")):
        return not (probe.dtype or hasattr(given, "dtype"))
    return (
        _name_of(given.dtype) == probe.dtype
        and len(given.shape) == probe.rank
        and isinstance(given, Known) == probe.is_known
        and (probe.value in frame.donated) == probe.is_donated
        and (probe.reads_items or room_axis_of(given) == probe.room_axis)
    )


class Variant:
    """Guards, and what runs when they hold. Buckets with the same kernels are variants with the same plan."""

    def __init__(self, guards: Guards, target: Plan | Deferral) -> None:
        self.guards, self.target = guards, target
        self._probes = [(probe.value, probe.reads_items) for probe in guards.probes]
        self._shapes: dict[Any, Sizes] = {}
        self._most_shapes = MOST_SHAPES
        has_floats = any(probe.reads_items and "float" in probe.dtype for probe in guards.probes)
        if has_floats or (isinstance(target, Plan) and target.executable.sizes.reads(RUN_NUMBER)):
            self._most_shapes = 0  # 0.0 equals -0.0, so floats make no keys; and random numbers differ on every run.

    def match(self, frame: Frame, run_number: int, random_seed: int) -> Sizes | Deferral | None:
        """What to run for this frame's values, or None if a guard fails."""
        values, parts = frame.values, [frame.donated]
        try:
            for value, reads_items in self._probes:
                given = values[value]
                parts += frame.items_of(value) if reads_items else given.shape, getattr(given, "_room", ())
            key = tuple(parts)
        except (KeyError, AttributeError):
            key = None
        if sizes := self._shapes.get(key):
            return sizes
        arguments = arguments_of(self.guards, frame, run_number, random_seed)
        if arguments is None:
            return None
        if isinstance(self.target, Deferral):
            return self.target
        sizes = self.target.sizes(arguments)
        if sizes and key and self._most_shapes:
            if len(self._shapes) >= self._most_shapes:
                del self._shapes[next(iter(self._shapes))]
            self._shapes[key] = sizes
        return sizes
