"""The compiler of one model: it makes the module at once, and executables as the runtime asks for them."""

from __future__ import annotations

import copy
import dataclasses
import functools

import onnx_ir as ir

from anygpu.executable.executable import Deferral, Executable, Guards
from anygpu.executable.module import CpuRun, Module
from anygpu.executable.options import Options
from anygpu.execute.engine import Engine
from anygpu.execute.fallbacks import forbid
from anygpu.execute.frames import Frame
from anygpu.execute.source import Source
from anygpu_graph.errors import Error, reported_as
from anygpu_graph.importing.validation import check_node
from anygpu_graph.nodes import opset_of
from anygpu_graph.passes.simplify import simplify
from anygpu_graph.weights.skeleton import EMBEDDED
from anygpu_kernels.integer.matmul import multiplies_bytes

from . import tuning
from .fallback import CpuNodes
from .graph_text import graphs_text
from .graphs import GraphLowering
from .interface import interface_of
from .partitioner import Partitioner, should_expand, unsupported_reason
from .segments import Compiled, compile_segment
from .spills import compile_without_spills
from .tracing import Segment


class ModelCompiler:
    def __init__(self, source: Source, engine: Engine, options: Options) -> None:
        self._source, self._engine, self._options = source, engine, options
        model = source.load()
        _override_defaults(model.graph, source.overridden)
        interface = interface_of(model)
        with reported_as(lambda: "the model is malformed"):
            self._prepare(model)
            self._partitioner = Partitioner(model.graph, engine.device.capabilities, options)
            if not options.fallback:
                forbid(self._partitioner.fallbacks)
            self._lowering = lowering = GraphLowering(self._partitioner, source.buffers)
            lowering.add(model.graph)
        if source.dump:
            source.dump("graph", graphs_text(lowering))
        self._opsets = dict(model.opset_imports)
        self._cpu_steps: dict[tuple[int, int], CpuNodes] = {}
        for number, graph in enumerate(lowering.graphs):
            for position, step in graph.host_steps.items():
                if isinstance(step, CpuRun):
                    self.cpu_step(number, position, step.length).check()
        files = tuple(sorted(extent for extent in source.buffers.extents if extent.buffer != EMBEDDED))
        self.module = Module(interface, tuple(lowering.graphs), lowering.constants, self._partitioner.fallbacks, files)

    def _prepare(self, model: ir.Model) -> None:
        for value in list(model.graph.inputs):
            if value.const_value is not None:  # An input with a default is a constant, until a run feeds it.
                model.graph.inputs.remove(value)
        capabilities = self._engine.device.capabilities
        simplify(
            model,
            lambda node: should_expand(node, capabilities),
            lambda node: bool(unsupported_reason(node, capabilities)),
            multiplies_bytes(capabilities),
        )
        for node in model.graph.all_nodes():  # Again, now that functions are written out and types are known.
            check_node(node, opset_of(node))

    def cpu_step(self, graph: int, position: int, count: int) -> CpuNodes:
        if (graph, position) not in self._cpu_steps:
            ordered, end = self._lowering.ordered[graph], position + count
            nodes = ordered.nodes[position:end]
            outputs = [value for node in nodes for value in node.outputs if ordered.last_use.get(value, -1) >= end]
            self._cpu_steps[graph, position] = CpuNodes(nodes, outputs, self._opsets, self._lowering.numbers)
        return self._cpu_steps[graph, position]

    def compile(self, graph: int, position: int, frame: Frame) -> tuple[Guards, Executable | Deferral]:
        """The compiler's objects are in cycles, so they get a frame that is emptied before the collector comes."""
        lent = copy.copy(frame)
        try:
            return self._compile_from(graph, position, lent)
        finally:
            lent.values, lent.copies, lent.deferred_errors = {}, {}, []

    def _compile_from(self, graph: int, position: int, frame: Frame) -> tuple[Guards, Executable | Deferral]:
        source, lowering, ordered = self._source, self._lowering, self._lowering.ordered[graph]
        whole = ordered, position, len(ordered.nodes), frame
        segment = Segment(graph, *whole, lowering.numbers, self._partitioner, source.buffers, source.limits)
        compiled = self._compile(segment)
        if not self._options.fallback:
            _forbid_obstacle(compiled)
        while compiled.failure and compiled.trace.end > position + 1:  # Halve it, down to the node at fault.
            compiled = self._compile(dataclasses.replace(segment, stop=(position + compiled.trace.end) // 2))
        return compiled.guards, compiled.target

    def _compile(self, segment: Segment) -> Compiled:
        attempt = functools.partial(compile_segment, segment, self._engine, dump=self._source.dump)
        if not self._options.tune:  # Results then never depend on timings.
            return compile_without_spills(attempt, self._engine)
        return tuning.Tuner(self._engine, self._options.precision, segment).compile(attempt)


def _override_defaults(graph: ir.Graph, names: frozenset[str]) -> None:
    for value in graph.inputs:
        if value.name in names:
            del graph.initializers[value.name]
            value.const_value = None


def _forbid_obstacle(compiled: Compiled) -> None:
    """With fallback off, fail before anything runs."""
    obstacle = compiled.trace.obstacle
    if message := compiled.failure or (obstacle and obstacle.error):
        raise Error(message)
    if obstacle and obstacle.fallback:
        forbid([obstacle.fallback])
