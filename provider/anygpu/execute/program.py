"""Running a graph: stretches of nodes on the device, and between them whatever needs the host."""

from __future__ import annotations

import contextlib
import gc
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any

import onnx_ir as ir

from anygpu.compile import tuning
from anygpu.compile.fallback import CpuNodes
from anygpu.compile.partitioner import Partitioner
from anygpu.compile.progress import track
from anygpu.compile.tracing import Tracer
from anygpu_graph.errors import reported_as
from anygpu_graph.nodes import describe, values_read
from anygpu_kernels.operators.registry import insert_trims

from .control_flow import CONTROL_FLOW
from .engine import Engine
from .frames import Frame
from .plan import Plan, Sizes
from .sanitizer import CheckedPlan

MOST_PLANS = 64  # For each stretch.


class Program:
    _numbers = itertools.count()

    def __init__(self, graph: ir.Graph, opsets: dict[str, int], engine: Engine, partitioner: Partitioner) -> None:
        self.graph, self.opsets, self.engine, self.partitioner = graph, opsets, engine, partitioner
        self.number, self.launches = next(self._numbers), 0
        insert_trims(graph, partitioner.falls_back)
        reads = {node: values_read(node) for node in graph}
        self.nodes = _grouped(reads, partitioner.falls_back) if partitioner.reasons else list(reads)
        self.last_use = {value: position for position, node in enumerate(self.nodes) for value in reads[node]}
        self.last_use |= dict.fromkeys(graph.outputs, len(self.nodes))
        self.plans: dict[int, list[Plan]] = defaultdict(list)  # By first node, the latest used first.
        self._host_steps: dict[int, tuple[Any, int]] = {}
        # These may change their subgraphs, which must not be left half done by an interrupted run.
        steering = [node for node in self.nodes if partitioner.runs_on_host(node) and not partitioner.falls_back(node)]
        self._steering = {node: CONTROL_FLOW[node.op_type](node, self) for node in steering}

    def nested(self, graph: ir.Graph) -> Program:
        return Program(graph, self.opsets, self.engine, self.partitioner)

    def run(self, frame: Frame, downloads: Container[ir.Value] = ()) -> None:
        """Leave the graph's outputs in the frame. Those in `downloads` may already be on their way to the host."""
        position, count = 0, len(self.nodes)
        if self.engine.device.problem:  # Before the lock, which may stay held in a forked child.
            self.engine.device.check()
        while position < count:
            with self.engine.lock:
                found = None if position in self._host_steps else self._plan(position, frame)
                if found:
                    found[0].run(frame, found[1], downloads)
                    position = found[0].trace.end
                    self.launches += 1
                else:
                    step, position = self._host_step(position)
            if not found:
                step.run(frame)
            if self.engine.observe:
                self.engine.observe(found[0] if found else step, frame)
            if position < count:
                for value in [value for value in frame.values if self.last_use.get(value, -1) < position]:
                    frame.drop(value)

    def _plan(self, position: int, frame: Frame) -> tuple[Plan, Sizes] | None:
        plans = self.plans[position]
        for plan in plans:
            if sizes := plan.match(frame):
                if plan is not plans[0]:
                    plans.remove(plan)
                    plans.insert(0, plan)
                return plan, sizes
        made = tuning.make_plan(self.engine, lambda choose: self.trace(position, frame, choose), frame)
        if made is None:
            return None
        plans[:] = [made, *plans[: MOST_PLANS - 1]]
        sizes = made.match(frame)
        assert sizes, "a plan's guards must hold for the sizes that it was traced with"
        return made, sizes

    def trace(self, position: int, frame: Frame, choose: Callable[[str], int]) -> Plan | None:
        """Make a plan from this node on, or None if the node needs the host."""
        tracer = Tracer(self, frame, choose)

        def failure() -> str:
            if tracer.trace.outputs or tracer.trace.end == len(self.nodes):
                return f"the kernels from {describe(self.nodes[position])} on cannot be made"
            return f"{describe(self.nodes[tracer.trace.end])} cannot take its inputs or attributes"

        with reported_as(failure):
            with _no_cycle_collection(), contextlib.closing(tracer.run(position)) as dispatches:  # type: ignore[type-var]
                compiling = [self.engine.compiler.start(each.kernel) for each in track(dispatches, "Writing kernels")]
            del tracer.frame  # The tracer is in cycles, and would keep this run's tensors until they are collected.
            if tracer.trace.end == position:
                return None
            programs = [job.result() for job in track(compiling, "Compiling kernels")]
            kind = Plan if self.engine.memory_check in ("", "0") else CheckedPlan
            return kind(self.engine, tracer.trace, programs, frame)

    def _host_step(self, position: int) -> tuple[Any, int]:
        if position not in self._host_steps:
            nodes = list(itertools.takewhile(self.partitioner.falls_back, self.nodes[position:]))
            end = position + max(len(nodes), 1)
            outputs = [value for node in nodes for value in node.outputs if self.last_use.get(value, -1) >= end]
            first = self.nodes[position]
            step = CpuNodes(nodes, outputs, self.opsets) if nodes else self._steering[first]
            self._host_steps[position] = step, end
        return self._host_steps[position]


@contextlib.contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Writing kernels makes a great many small objects, and collecting as it goes would double its time."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Otherwise another thread has disabled it, and may enable it at any moment.
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _grouped(reads: dict[ir.Node, list[ir.Value]], on_cpu: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Order the nodes so that the run crosses between the device and the CPU seldom."""
    nodes = list(reads)
    waiting = {node: {value.producer() for value in reads[node]} & reads.keys() for node in nodes}
    readers: dict[Any, list[int]] = defaultdict(list)
    ready: dict[bool, list[int]] = {False: [], True: []}
    for number, node in enumerate(nodes):
        for producer in waiting[node]:
            readers[producer].append(number)
        if not waiting[node]:
            ready[on_cpu(node)].append(number)
    ordered, side = [], False
    while ready[side] or ready[side := not side]:
        ordered.append(node := nodes[heapq.heappop(ready[side])])
        for number in readers[node]:
            waiting[nodes[number]].remove(node)
            if not waiting[nodes[number]]:
                heapq.heappush(ready[on_cpu(nodes[number])], number)
    return ordered
