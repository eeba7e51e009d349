"""Timing the candidates for each kernel on the user's device, and remembering the winners."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from anygpu.device.transfers import Batch
from anygpu.executable import cache, keys
from anygpu.executable.executable import Executable
from anygpu.execute.engine import Engine
from anygpu.execute.loader import new_plan
from anygpu.execute.variants import arguments_of
from anygpu.progress import track
from anygpu_graph.errors import Error

from .segments import Compiled
from .tracing import Segment

Choose = Callable[[str], int]  # Gives the number of the candidate to take, for a choice's key.
Attempt = Callable[[Choose], Compiled]

REPEATS = 5
MARGIN = 0.97  # A candidate must beat the default by more than the noise.
TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2}  # Beside the largest value of each output.


class Tuner:
    def __init__(self, engine: Engine, precision: str, segment: Segment) -> None:
        self._engine, self._tolerance, self._segment = engine, TOLERANCE[precision], segment
        self._winner = functools.cache(self._stored)

    def compile(self, attempt: Attempt) -> Compiled:
        first = attempt(self._settled)
        choices = {key: count for key, count in first.trace.choices.items() if count > 1 and self._winner(key) is None}
        if not (choices and isinstance(first.target, Executable)):
            return first
        times = self._time_candidates(first, attempt, choices)
        best = {key: min(each, key=lambda n: each[n] / (MARGIN if n else 1)) for key, each in times.items()}
        for key in choices:
            cache.write(self._cache_key(key), str(best.get(key, 0)).encode())
        return attempt(lambda key: best.get(key, self._settled(key)))

    def _time_candidates(
        self, first: Compiled, attempt: Attempt, choices: dict[str, int]
    ) -> dict[str, dict[int, float]]:
        """Round n runs the whole segment, on the real inputs, with candidate n of every open choice.

        A round whose outputs stray from the first round's, or that fails to compile, counts for nothing.
        """
        times: dict[str, dict[int, float]] = defaultdict(dict)
        expected, _ = self._try(first)
        for number in track(range(max(choices.values())), "Tuning"):
            live = {key for key, count in choices.items() if number < count}
            with contextlib.suppress(Error):
                tried = attempt(lambda key: number if key in live else self._settled(key)) if number else first  # noqa: B023
                outputs, seconds = self._try(tried)
                if all(map(self._agree, outputs, expected)):
                    for choice, each in seconds:
                        if choice in live:
                            times[choice][number] = times[choice].get(number, 0) + each
        return times

    def _try(self, compiled: Compiled) -> tuple[list[np.ndarray], list[tuple[str | None, float]]]:
        """The outputs, and each dispatch's choice and seconds. Donated inputs are copied, to keep them whole."""
        engine, frame, executable = self._engine, self._segment.frame, compiled.target
        if not isinstance(executable, Executable):
            raise Error("the candidate has no kernel")
        plan = new_plan(engine, executable, self._segment.buffers)
        plan.load()
        sizes = plan.sizes(arguments_of(compiled.guards, frame, 0, 0) or ())
        assert sizes
        copies = {
            value: engine.memory.upload(frame.values[value].numpy()) for value in frame.donated if value in frame.values
        }
        trial = frame.nested(frame.values | copies)
        trial.deferred_errors = []
        with engine.lock:
            plan.run(trial, sizes)
            assert plan.last_run
            # Spoil what it wrote, or a kernel that writes nothing would pass on the last round's work.
            for buffer, offset, size in plan.ranges(plan.last_run[0])[len(executable.inputs) : len(executable.slots)]:
                batch = Batch(engine.memory)
                batch.upload(np.full(size, 0xFF, np.uint8), buffer, offset)
                batch.submit()
            seconds = np.min([plan.time_kernels() for _ in range(REPEATS)], axis=0)
        outputs = [trial.on_host(output.value) for output in executable.outputs]
        return outputs, list(zip(compiled.trace.chosen_for, seconds))

    def _agree(self, found: np.ndarray, expected: np.ndarray) -> bool:
        if expected.dtype.kind in "biu":
            return np.array_equal(found, expected)
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        return np.allclose(found, expected, rtol=0, atol=self._tolerance * scale, equal_nan=True)

    def _settled(self, key: str) -> int:
        return self._winner(key) or 0

    def _stored(self, key: str) -> int | None:
        entry = cache.read(self._cache_key(key))
        return int(entry) if entry and entry.isdigit() else None

    def _cache_key(self, key: str) -> str:
        info = self._engine.device.info
        return cache.key_of("tuned", keys.code_digest(), info.api, info.name, info.driver, key)
