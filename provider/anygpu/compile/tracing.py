"""Turning a stretch of a graph's nodes into kernels, for inputs like the present ones.

The stretch ends before a node that runs on the host, or that needs a value which the device has yet
to compute. The next stretch gets that value as an input, and so can look at it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from anygpu.execute.frames import Frame, Label
from anygpu_graph.errors import Error, Unsupported
from anygpu_graph.nodes import constant_of, describe, name_of
from anygpu_graph.passes.folding import fold
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.sizes import Scope, Shape, is_symbolic
from anygpu_kernels import operators  # noqa: F401  (importing the operators registers them)
from anygpu_kernels.codegen.generate import generate
from anygpu_kernels.codegen.writer import Dispatch
from anygpu_kernels.context import Context, Origin, planning
from anygpu_kernels.operators import registry
from anygpu_kernels.tensor.constants import from_known, scalar_type
from anygpu_kernels.tensor.layout import Layout
from anygpu_kernels.tensor.lazy import LazyTensor, NeedsValues, Width
from anygpu_kernels.tensor.storage import Storage

from .limits import refuse_if_too_large

if TYPE_CHECKING:
    from anygpu.execute.program import Program

MOST_KEPT_ON_HOST = 64  # Known arrays up to this size pass to later stretches as they are.


@dataclass
class Trace:
    """The result of tracing. `probes` say what the plan's symbols stand for: a value's shape, or its items."""

    end: int = 0
    scope: Scope = field(default_factory=Scope)
    probes: list[tuple[ir.Value, bool]] = field(default_factory=list)
    inputs: dict[Storage, ir.Value] = field(default_factory=dict)
    outputs: dict[Storage, tuple[ir.Value, Shape]] = field(default_factory=dict)
    known: dict[ir.Value, Known] = field(default_factory=dict)
    labels: dict[ir.Value, tuple[Label, ...]] = field(default_factory=dict)
    dispatches: list[Dispatch] = field(default_factory=list)
    choices: dict[str, int] = field(default_factory=dict)  # How many candidates each tunable choice has.
    counts_runs: bool = False  # Its sizes differ on every run, even for the same inputs.


class Tracer:
    def __init__(self, program: Program, frame: Frame, choose: Callable[[str], int]) -> None:
        self.program, self.frame, self.trace = program, frame, Trace()
        self.values: dict[ir.Value, LazyTensor | Known] = {}
        self.tensors: dict[Known, LazyTensor] = {}
        self.symbols: dict[Hashable, Any] = {}
        self.position = 0

        def choose_among(key: str, count: int) -> int:
            self.trace.choices[key] = count
            return min(choose(key), count - 1)

        def run_number() -> Any:
            self.trace.counts_runs = True
            return self.trace.scope.call(lambda: program.launches, [], 0)

        self.context = Context(program.engine.device.capabilities, choose_among, run_number, program.engine.buffers)

    def run(self, start: int) -> Iterator[Dispatch]:
        """Trace from node `start`, and yield each kernel as it is written."""
        program, trace = self.program, self.trace
        with planning(self.context):
            trace.end = start
            for node in program.nodes[start:]:
                try:
                    self._node(node)
                except NeedsValues:
                    break
                trace.end += 1
            for node in program.nodes[start : trace.end]:
                for value in node.outputs:
                    if program.last_use.get(value, -1) >= trace.end:
                        self._export(node, value, start)
            for dispatch in generate(list(trace.outputs)):
                trace.dispatches.append(dispatch)
                yield dispatch

    def _enter(self, node: ir.Node) -> None:
        self.context.origin = Origin(name_of(node), node.op_type)
        self.context.halves = self.program.partitioner.may_halve(node)

    def _node(self, node: ir.Node) -> None:
        if node.op_type == "If" and not self.program.partitioner.falls_back(node):
            return self._branch(node)
        if self.program.partitioner.runs_on_host(node):
            raise NeedsValues
        self._enter(node)
        try:
            inputs = [value and self._read(value) for value in node.inputs]
            foldable = not any(isinstance(each, LazyTensor) for each in inputs)
            results: Any = fold(node, inputs) if inputs and foldable else None  # type: ignore[arg-type]
            if results is None:
                results = registry.apply(node, [self._tensor(value) if value else None for value in node.inputs])
                for result in results:
                    refuse_if_too_large(result)
        except Unsupported as reason:
            self.program.partitioner.fall_back(node, str(reason))
            raise NeedsValues from None
        except Error as error:
            if any(deferred.has_failed for deferred in self.frame.deferred_errors):  # It names its own node.
                raise
            raise Error(f"{describe(node)}: {error}") from None
        for value, result in zip(node.outputs, results):
            if isinstance(result, LazyTensor) and result.known and result.is_constant and not result.leaves:
                result = result.known()
            elif isinstance(result, LazyTensor) and len(value.consumers()) > 1:
                result = result.shared()
            self.values[value] = result

    def _branch(self, node: ir.Node) -> None:
        assert node.inputs[0]
        condition = self._tensor(node.inputs[0]).values()
        if len(condition) != 1:
            raise Error(f"{describe(node)}: its condition has {len(condition)} elements, not one")
        branch = node.attributes["then_branch" if condition[0] else "else_branch"].as_graph()
        for inner in branch:
            self._node(inner)
        try:
            self.values.update(zip(node.outputs, map(self._read, branch.outputs)))
        except Unsupported:
            raise NeedsValues from None

    # Inputs

    def _read(self, value: ir.Value) -> LazyTensor | Known:
        if value not in self.values:
            array = None if value in self.frame.values else constant_of(value)
            self.values[value] = self._input(value) if array is None else Known(array, array.dtype)
        return self.values[value]

    def _tensor(self, value: ir.Value) -> LazyTensor:
        found = self._read(value)
        if isinstance(found, LazyTensor):
            return found
        if found not in self.tensors:
            self.tensors[found] = from_known(found)
        return self.tensors[found]

    def _input(self, value: ir.Value) -> LazyTensor | Known:
        given = self.frame.values[value]
        if not hasattr(given, "dtype"):
            raise Unsupported("sequences, maps and optionals have no kernels")
        dtype, labels = scalar_type(given.dtype), self.frame.labels_of(value)
        if dtype.name == "float64" and not self.context.capabilities.float64:
            raise Unsupported("the device has no float64")
        if isinstance(given, Known):
            self._probe(value, [None] * len(given.shape), items=False)
            return self._items(value, labels)
        layout = Layout.dense(tuple(self._probe(value, labels, items=False)))
        tensor = LazyTensor(dtype, layout, Storage(dtype, 0), width=Width.WHOLE)
        assert tensor.storage
        tensor.storage.count = tensor.count
        tensor.known = functools.cache(lambda: self._items(value, None))
        self.trace.inputs[tensor.storage] = value
        return tensor

    def _items(self, value: ir.Value, labels: tuple[Label, ...] | None) -> Known:
        array = self.frame.on_host(value)
        if isinstance(tensor := self.values.get(value), LazyTensor):
            list(map(int, tensor.shape))  # The number of symbols is fixed.
        own: list[Label] = [(value, n) for n in range(array.size)]
        items = np.empty(array.size, object)
        items[:] = self._probe(value, own if labels is None else list(labels), items=True)
        return Known.of(items.reshape(array.shape), array.dtype)

    def _probe(self, value: ir.Value, labels: Any, items: bool) -> list[Any]:
        """Make a symbol for each labelled number, and guard the others. Equal labels share a symbol."""
        self.trace.probes.append((value, items))
        scope, results = self.trace.scope, []
        for number, label in zip(self.frame.probe(value, items), labels, strict=True):
            if (label, number) in self.symbols:
                result = self.symbols[label, number]
                scope.expect(self.position, result)
            elif label is None:
                scope.expect(self.position, result := number)
            else:
                result = self.symbols[label, number] = scope.symbol(self.position, number)
            results.append(result)
            self.position += 1
        return results

    # Outputs

    def _export(self, node: ir.Node, value: ir.Value, start: int) -> None:
        result = self.values[value]
        self._enter(node)
        if isinstance(result, Known) and result.array.size <= MOST_KEPT_ON_HOST:
            self.trace.known[value], numbers = result, result.items
        else:
            tensor = self._tensor(value)
            self.trace.outputs[tensor.as_output()], numbers = (value, tensor.shape), list(tensor.shape)
        self.trace.labels[value] = tuple(
            (self.program.number, start, str(n)) if is_symbolic(n) else None for n in numbers
        )
