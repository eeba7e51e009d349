"""Timing the candidates for each kernel on the user's device, and remembering the winners."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version

import numpy as np

from anygpu.device.transfers import Batch
from anygpu.executable import cache
from anygpu.execute.engine import Engine
from anygpu.execute.frames import Frame
from anygpu.execute.plan import Plan
from anygpu_graph.errors import Error

from .progress import track

Trace = Callable[[Callable[[str], int]], "Plan | None"]

REPEATS = 5
MARGIN = 0.97  # A candidate must beat the default by more than the noise.
TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2}  # Beside the largest value of each output.


def make_plan(engine: Engine, trace: Trace, frame: Frame) -> Plan | None:
    """Without `tune`, every choice takes its first candidate, so results never depend on the cache."""
    if not engine.options.tune:
        return trace(lambda key: 0)
    winner = functools.cache(lambda key: _stored(engine, key))
    plan = trace(lambda key: winner(key) or 0)
    open_choices = {key: n for key, n in plan.trace.choices.items() if n > 1 and winner(key) is None} if plan else {}
    if not plan or not open_choices:
        return plan
    times = time_candidates(engine, plan, trace, frame, open_choices, lambda key: winner(key) or 0)
    best = {key: min(each, key=lambda n: each[n] / (MARGIN if n else 1)) for key, each in times.items()}
    for key in open_choices:
        cache.write(_cache_key(engine, key), str(best.get(key, 0)).encode())
    return trace(lambda key: best.get(key, winner(key) or 0))


def time_candidates(
    engine: Engine, plan: Plan, trace: Trace, frame: Frame, choices: dict[str, int], settled: Callable[[str], int]
) -> dict[str, dict[int, float]]:
    """Round n runs the whole plan, on the real inputs, with candidate n of every open choice.

    A round whose outputs stray from the first round's, or that fails to compile, counts for nothing.
    """
    times: dict[str, dict[int, float]] = defaultdict(dict)
    expected = _outputs(plan, frame)
    for number in track(range(max(choices.values())), "Tuning"):
        live = {key for key, count in choices.items() if number < count}
        with contextlib.suppress(Error):
            tried = trace(lambda key: number if key in live else settled(key)) if number else plan  # noqa: B023
            if tried and all(map(functools.partial(_agree, engine), _outputs(tried, frame), expected)):
                seconds = np.min([tried.time_kernels() for _ in range(REPEATS)], axis=0)
                for dispatch, each in zip(tried.trace.dispatches, seconds):
                    if dispatch.choice in live:
                        times[dispatch.choice][number] = times[dispatch.choice].get(number, 0) + each
    return times


def _outputs(plan: Plan, frame: Frame) -> list[np.ndarray]:
    """Run twice, spoiling memory in between, or a kernel that writes nothing would pass on the last one's work."""
    trial, sizes = Frame(dict(frame.values)), plan.match(frame)
    assert sizes
    plan.run(trial, sizes)
    for storage, (buffer, offset, size) in plan.ranges(plan.last_buffers).items():
        if not storage.weight and storage not in plan.inputs:
            batch = Batch(plan.engine.memory)
            batch.upload(np.full(size, 0xFF, np.uint8), buffer, offset)
            batch.submit()
    plan.time_kernels()
    return [trial.on_host(value) for value, _ in plan.trace.outputs.values()]


def _agree(engine: Engine, found: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind in "biu":
        return np.array_equal(found, expected)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, rtol=0, atol=TOLERANCE[engine.options.precision] * scale, equal_nan=True)


def _cache_key(engine: Engine, key: str) -> str:
    info = engine.device.info
    return cache.key_of("tuned", version("anygpu"), info.id.partition(":")[0], info.name, info.driver, key)


def _stored(engine: Engine, key: str) -> int | None:
    entry = cache.read(_cache_key(engine, key))
    return int(entry) if entry else None
