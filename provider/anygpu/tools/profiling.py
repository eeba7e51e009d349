"""Watching a session run: which kernels it launches, what they hold, and how long each takes on the device."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anygpu.compile.fallback import CpuNodes
from anygpu.device.interface import KernelCode
from anygpu.executable.executable import Dispatch
from anygpu.execute.frames import Frame
from anygpu.execute.plan import Plan
from anygpu.session import InferenceSession
from anygpu_graph.nodes import name_of
from anygpu_kernels.context import Origin


@dataclass(eq=False)
class ProfileRow:
    """A kernel, or neighbouring nodes on the CPU. Bytes and operations are those of one call."""

    number: int
    nodes: list[Origin]
    kernel: KernelCode | None = None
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
        self.tensor_bytes: dict[Plan, list[int]] = {}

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
            nodes = [Origin(name_of(node), node.op_type, node.domain) for node in part.nodes]
            step = self.steps.setdefault(part, ProfileRow(len(self.steps), nodes))
            self.timeline.append((step, time.perf_counter() - self.mark))
        elif isinstance(part, Plan):
            self._saw_plan(part)
        self.mark = time.perf_counter()

    def _saw_plan(self, plan: Plan) -> None:
        assert plan.last_run
        executable, sizes = plan.executable, plan.last_run[1]
        self.tensor_bytes[plan] = tensors = [sizes.numbers[slot.bytes] for slot in executable.slots]
        tensors += [weight.nbytes for weight in executable.weights]
        flops = (executable.work.run(sizes.arguments) or [])[2::3]
        times = plan.time_kernels() if self.timed else [0.0] * len(flops)
        for number, (dispatch, seconds) in enumerate(zip(executable.dispatches, times)):
            if (key := (plan, number)) not in self.steps:
                kernel, traffic = executable.kernels[dispatch.kernel], _traffic(dispatch, tensors)
                nodes = [Origin(*origin) for origin in dispatch.origins]
                self.steps[key] = ProfileRow(len(self.steps), nodes, kernel, traffic, flops[number])
            self.timeline.append((self.steps[key], seconds))

    def _memory(self) -> dict[str, int]:
        weights = {weight for plan in self.tensor_bytes for weight in plan.executable.weights}
        edges = [sum(sizes[: plan.executable.first_scratch]) for plan, sizes in self.tensor_bytes.items()]
        return {
            "weights": sum(weight.nbytes for weight in weights),
            "scratch": sum(buffer.size for buffer in self.engine.scratch),
            "inputs_and_outputs": max(edges, default=0),
        }


def _traffic(dispatch: Dispatch, tensor_bytes: Sequence[int]) -> int:
    """The bytes of the tensors that a kernel binds. A gather reads no more of its table than it writes."""
    bound = {(each.tensor, each.is_written) for each in dispatch.bindings if each.tensor >= 0}
    written = sum(tensor_bytes[tensor] for tensor, is_written in bound if is_written)
    read = [tensor_bytes[tensor] for tensor, is_written in bound if not is_written]
    if any(origin.op_type.startswith(("Gather", "EmbedLayerNorm")) for origin in dispatch.origins):
        read = [min(size, written) for size in read]
    return written + sum(read)
