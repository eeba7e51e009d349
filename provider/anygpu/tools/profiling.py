"""Watching a session run: which kernels it launches, what they hold, and how long each takes on the device."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anygpu.compile.fallback import CpuNodes
from anygpu.execute.frames import Frame
from anygpu.execute.plan import Plan
from anygpu.session import InferenceSession
from anygpu_graph.nodes import name_of
from anygpu_graph.symbolic.sizes import Dim, Size
from anygpu_kernels.codegen.writer import Dispatch
from anygpu_kernels.context import Origin
from anygpu_shaders.ir.tree import Kernel


@dataclass(eq=False)
class ProfileRow:
    """A kernel, or neighbouring nodes on the CPU. Bytes and operations are those of one call."""

    number: int
    nodes: list[Origin]
    kernel: Kernel | None = None
    bytes: int = 0
    flops: int = 0
    calls: int = 0  # More than one in a loop.
    seconds: float = 0  # For all its calls in a run.

    @property
    def name(self) -> str:
        return self.kernel.name if self.kernel else "CPU"

    def rate(self, amount: int) -> float | None:
        """In billions a second."""
        return amount * self.calls / self.seconds / 1e9 if amount and self.seconds else None


@dataclass
class Profile:
    steps: list[ProfileRow] = field(default_factory=list)
    timeline: list[tuple[ProfileRow, float]] = field(
        default_factory=list
    )  # Each call of the last run, and its seconds.
    memory: dict[str, int] = field(default_factory=dict)  # Bytes on the device.
    outputs: list[Any] = field(default_factory=list)


def observe(session: InferenceSession, feeds: Mapping[str, Any], timed_runs: int = 0) -> Profile:
    """Run once, and then `timed_runs` more times with each kernel timed alone. A step's time is its median."""
    watcher = _Watcher(session)
    samples: dict[ProfileRow, list[float]] = defaultdict(list)
    for number in range(1 + timed_runs):
        profile = watcher.run(feeds, timed=number > 0)
        totals = dict.fromkeys(watcher.steps.values(), 0.0)
        for step in totals:
            step.calls = 0
        for step, seconds in profile.timeline:
            step.calls += 1
            totals[step] += seconds
        for step in totals if number else ():
            samples[step].append(totals[step])
    for step, each in samples.items():
        step.seconds = statistics.median(each)
    return profile


class _Watcher:
    def __init__(self, session: InferenceSession) -> None:
        self.session, self.engine = session, session._on_device()
        self.steps: dict[Hashable, ProfileRow] = {}
        self.plans: set[Plan] = set()

    def run(self, feeds: Mapping[str, Any], timed: bool) -> Profile:
        self.timeline: list[tuple[ProfileRow, float]] = []
        self.timed, self.mark = timed, time.perf_counter()
        self.engine.observe = self._saw
        try:
            outputs = self.session.run(None, feeds)
        finally:
            self.engine.observe = None
        return Profile(list(dict.fromkeys(step for step, _ in self.timeline)), self.timeline, self._memory(), outputs)

    def _saw(self, part: Any, frame: Frame) -> None:
        if isinstance(part, CpuNodes):
            nodes = [Origin(name_of(node), node.op_type) for node in part.nodes]
            step = self.steps.setdefault(part, ProfileRow(len(self.steps), nodes))
            self.timeline.append((step, time.perf_counter() - self.mark))
        elif isinstance(part, Plan):
            self.plans.add(part)
            dispatches = part.trace.dispatches
            for dispatch, seconds in zip(dispatches, part.time_kernels() if self.timed else [0.0] * len(dispatches)):
                if (key := (part, id(dispatch))) not in self.steps:
                    work = _traffic(dispatch), _now(dispatch.flops)
                    self.steps[key] = ProfileRow(len(self.steps), dispatch.origins, dispatch.kernel, *work)
                self.timeline.append((self.steps[key], seconds))
        self.mark = time.perf_counter()

    def _memory(self) -> dict[str, int]:
        weights = {storage.weight: _now(storage.bytes) for plan in self.plans for storage in plan.weights}
        edges = [sum(_now(storage.bytes) for storage in (*plan.inputs, *plan.trace.outputs)) for plan in self.plans]
        scratch = sum(buffer.size for buffer in self.engine.scratch)
        return {"weights": sum(weights.values()), "scratch": scratch, "inputs_and_outputs": max(edges, default=0)}


def _now(size: Dim) -> int:
    return size.samples.now if isinstance(size, Size) else size


def _traffic(dispatch: Dispatch) -> int:
    """The bytes of the tensors that a kernel binds. A gather reads no more of its table than it writes."""
    written = sum(_now(storage.bytes) for storage in dispatch.storages(written=True))
    read = sorted(_now(storage.bytes) for storage in dispatch.storages(written=False))
    if any(origin.op_type.startswith(("Gather", "EmbedLayerNorm")) for origin in dispatch.origins):
        read = [min(size, written) for size in read]
    return written + sum(read)
