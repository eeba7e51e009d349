"""A program runs one graph: its segments on the device, and between them whatever needs the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from anygpu.executable.executable import Deferral, Guards
from anygpu.executable.module import CpuRun, If
from anygpu_graph.errors import Error

from .control_flow import steering_step
from .fallbacks import forbid
from .frames import Frame
from .loader import HostRunner, Loader
from .plan import Plan
from .sizes import Sizes
from .variants import Variant

MOST_VARIANTS = 64  # For each segment.


class Program:
    def __init__(self, number: int, loader: Loader, earlier: Sequence[Program]) -> None:
        """`earlier` holds the programs of its subgraphs."""
        self.number, self.loader, self.engine = number, loader, loader.engine
        self.graph = graph = loader.module.graphs[number]
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.launches = 0
        self.variants: dict[int, list[Variant]] = defaultdict(list)  # By first node, the latest used first.
        self._always_on_host = {at for at, step in graph.host_steps.items() if not isinstance(step, If)}
        self._steps: dict[int, HostRunner] = {
            at: steering_step(step, earlier, self.engine.memory)
            for at, step in graph.host_steps.items()
            if not isinstance(step, CpuRun)
        }

    def run(self, frame: Frame, downloads: Container[int] = ()) -> None:
        """Leave the graph's outputs in the frame. Those in `downloads` may already be on their way to the host."""
        position, length, last_use = 0, self.graph.length, self.graph.last_use
        if self.engine.device.problem:  # Before the lock, which may stay held in a forked child.
            self.engine.device.check()
        while position < length:
            if position in self._always_on_host:
                position = self._on_host(position, frame)
            else:
                position = self.engine.within_budget(self._segment, position, frame, downloads)
            if position < length:
                for value in [value for value in frame.values if last_use.get(value, -1) < position]:
                    frame.drop(value)

    def prepare(self, frame: Frame) -> bool:
        """Load the first segment for this frame, and run nothing. Return whether that is the whole graph."""
        return not self.graph.length or self.plan_for(frame) is not None

    def plan_for(self, frame: Frame) -> tuple[Guards, Plan, Sizes] | None:
        """The same, but return what would run the whole graph, if one segment does."""
        if not self.graph.length or 0 in self._always_on_host:
            return None
        with self.engine.lock:
            variant, found = self._match(0, frame, None)
        if variant is None:
            variant = self.loader.variant(self.number, 0, frame)
            with self.engine.lock:
                _, found = self._match(0, frame, variant)
        plan = variant.target
        if isinstance(plan, Plan) and isinstance(found, Sizes) and plan.executable.end == self.graph.length:
            return variant.guards, plan, found
        return None

    def _segment(self, position: int, frame: Frame, downloads: Container[int]) -> int:
        """Run from this position, and return the next."""
        engine, fresh = self.engine, None
        while True:
            with engine.lock:
                variant, found = self._match(position, frame, fresh)
                if type(found) is Sizes:
                    plan: Plan = variant.target  # type: ignore[union-attr, assignment]
                    plan.run(frame, found, downloads)
                    self.launches += 1
                    break
            if variant and isinstance(found, Deferral):
                return self._defer(position, variant, found, frame)
            assert not fresh, "a variant's guards must hold for the sizes that it was loaded for"
            fresh = self.loader.variant(self.number, position, frame)
        if engine.observe:
            engine.observe(plan, frame)
        return plan.executable.end

    def _match(
        self, position: int, frame: Frame, fresh: Variant | None
    ) -> tuple[Variant | None, Sizes | Deferral | None]:
        variants = self.variants[position]
        if fresh:
            variants[:] = [fresh, *variants[: MOST_VARIANTS - 1]]
        for variant in variants:
            if found := variant.match(frame, self.launches, self.engine.random_seed):
                if variant is not variants[0]:
                    variants[:] = [variant, *(each for each in variants if each is not variant)]
                return variant, found
        return None, None

    def _defer(self, position: int, variant: Variant, deferral: Deferral, frame: Frame) -> int:
        """If onnxruntime runs a node that has no kernel for these inputs, so do we. If not, the error is ours."""
        fallbacks, node = self.loader.fallbacks, deferral.fallback
        if node is None:
            return self._on_host(position, frame)
        if not fallbacks.are_allowed:
            forbid([node])
        frame.check()
        try:
            end = self._on_host(position, frame)
        except Error:
            with self.engine.lock:
                self.variants[position] = [each for each in self.variants[position] if each is not variant]
            if deferral.error:
                raise Error(deferral.error) from None
            raise
        fallbacks.add(node)
        return end

    def _on_host(self, position: int, frame: Frame) -> int:
        described = self.graph.host_steps.get(position)
        count = described.length if isinstance(described, CpuRun) else 1
        if position not in self._steps:
            self._steps[position] = self.loader.cpu_step(self.number, position, count)
        if not isinstance(described, CpuRun):
            frame.donated = ()  # The step may give an input a second name, which overwriting it would spoil.
        self._steps[position].run(frame)
        if self.engine.observe:
            self.engine.observe(self._steps[position], frame)
        return position + count
