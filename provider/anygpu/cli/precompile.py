"""`anygpu compile`: filling the cache for ranges of sizes, ahead of time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.device.discovery import find_device
from anygpu.executable import cache
from anygpu.plugin.session import PluginSession
from anygpu.progress import track
from anygpu.session import InferenceSession
from anygpu.tools.text import device_data, device_text, duration, line
from anygpu_graph.errors import Error

from . import generating
from .app import command
from .job import Job, Plugin

MOST_COMBINATIONS = 20_000  # With more, only the sizes around the buckets' edges are tried.


@command
def compile(job: Job, plugin: Plugin = False) -> None:
    """Fill the cache for ranges of sizes, such as --dim batch=1..32 --dim length=1..512."""
    start, device = time.perf_counter(), find_device(job.device)
    ranges = {name: _range(name, text) for name, text in job.dimensions.items()}
    session = job.plugin_session() if plugin else job.session()
    filler = _Filler(job, session, ranges)
    is_small = math.prod(map(len, ranges.values())) <= MOST_COMBINATIONS
    combinations = list(itertools.product(*(each if is_small else _edges(each) for each in ranges.values())))
    for sizes in track(combinations, "Sizes"):
        filler.add(dict(zip(ranges, sizes)))
    if len(filler.refused) == filler.tried:
        raise filler.refused[0][1]
    plans = session.plans_loaded if isinstance(session, PluginSession) else session._model.loader.plans_loaded
    seconds = time.perf_counter() - start
    notes = [device_text(device, job.precision), f"Plans: {plans}, ready in {duration(seconds)}, in {cache.folder()}."]
    if filler.refused:
        refused, error = filler.refused[0]
        first = ", ".join(f"{name}={size}" for name, size in refused.items())
        notes.append(f"The model refuses {len(filler.refused)} of the sizes tried, such as {first}: {error}")
    data = {"device": device_data(device), "plans": plans, "seconds": seconds, "cache": str(cache.folder())}
    job.show(data | {"refused": [sizes for sizes, _ in filler.refused]}, *map(line, notes))


def _range(name: str, text: str) -> range:
    first, dots, last = text.partition("..")
    last = last if dots else first
    if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < 2**31):
        raise Error(f"--dim {name} must be a whole number or a range such as 1..512, not {text!r}")
    return range(int(first), int(last) + 1)


def _edges(sizes: range) -> list[int]:
    """Buckets end at powers of two, so these sizes lie on both sides of every edge."""
    near = {(1 << power) + step for power in range(31) for step in (0, 1)}
    return sorted({sizes[0], sizes[-1]} | {size for size in near if size in sizes})


class _Filler:
    """Loads the plans for sizes. It runs the model only where later segments depend on what earlier ones give."""

    def __init__(self, job: Job, session: InferenceSession | PluginSession, ranges: Mapping[str, range]) -> None:
        self.session, self._job = session, job
        self._edges = {name: set(_edges(sizes)) for name, sizes in ranges.items()}
        self._static = job.feeds_for({name: sizes[0] for name, sizes in ranges.items()})
        made = {str(value.name): generating.dimensions_of(value) for value in job.needed if value.name not in job.given}
        self._dynamic = {
            name: sizes for name, sizes in made.items() if name in self._static and str in map(type, sizes)
        }
        self.tried = 0
        self.refused: list[tuple[dict[str, int], Error]] = []

    def add(self, sizes: dict[str, int]) -> None:
        try:
            if not self.session._prepare(self._placeholders(sizes)):
                if any(size not in self._edges[name] for name, size in sizes.items()):
                    return
                self.session.run(None, self._job.feeds_for(sizes))
        except Error as error:
            self.refused.append((sizes, error))
        self.tried += 1

    def _placeholders(self, wanted: dict[str, int]) -> dict[str, Any]:
        """Inputs of the right shapes, which take no memory."""
        sizes = self._job.sizes_for(wanted)

        def zeros(name: str, dimensions: Sequence[int | str]) -> np.ndarray:
            shape = [sizes[size] if isinstance(size, str) else size for size in dimensions]
            return np.broadcast_to(np.zeros((), self._static[name].dtype), shape)

        return self._static | {name: zeros(name, dimensions) for name, dimensions in self._dynamic.items()}
