"""Passing over kernels that spill registers, where the driver says which do.

Estimates cannot foresee every epilogue and every compiler, and a main loop that spills runs several times slower.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from anygpu.executable.executable import Executable
from anygpu.execute.engine import Engine
from anygpu_graph.errors import Error

from .segments import Compiled

MOST_SPILLS = 16


def compile_without_spills(attempt: Callable[[Callable[[str], int]], Compiled], engine: Engine) -> Compiled:
    """Each choice takes its first candidate that does not spill badly, or else the one that spills least."""
    picks: dict[str, int] = {}
    tried: dict[str, dict[int, int]] = defaultdict(dict)

    def choose(key: str) -> int:
        return picks.get(key, 0)

    compiled = attempt(choose)
    while engine.device.reports_spills and (spills := _spills(compiled, engine)):
        changes = {}
        for key, count in spills.items():
            seen = tried[key]
            seen[choose(key)] = count
            has_more = len(seen) < compiled.trace.choices.get(key, 1)
            better = len(seen) if has_more else min(seen, key=seen.__getitem__)
            if count > MOST_SPILLS and seen.get(better, 0) < count:
                changes[key] = better
        if not changes:
            break
        picks.update(changes)
        following = attempt(choose)
        if not _spills(following, engine):  # A kernel that spills is better than none.
            break
        compiled = following
    return compiled


def _spills(compiled: Compiled, engine: Engine) -> dict[str, int]:
    """The most that a kernel of each choice spills. Empty if there is no executable, or the driver refuses one."""
    executable, most = compiled.target, defaultdict[str, int](int)
    if not isinstance(executable, Executable):
        return {}
    try:
        counts = [engine.device.spills(engine.pipelines.start(kernel).result()) for kernel in executable.kernels]
    except Error:  # Loading the executable reports it.
        return {}
    for dispatch, choice in zip(executable.dispatches, compiled.trace.chosen_for):
        if choice:
            most[choice] = max(most[choice], counts[dispatch.kernel])
    return most
