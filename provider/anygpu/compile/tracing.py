"""The tracer: it runs a segment's operators on lazy tensors, for inputs like the present ones.

A segment ends before a node that runs on the host, that has no kernel for its inputs, or that needs a value which the
device has yet to compute. The next segment gets that value as an input, and so can look at it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.executable.executable import Deferral
from anygpu.execute.frames import Frame, Label
from anygpu_graph.errors import Error, TooLarge, Unsupported, reported_as
from anygpu_graph.importing.mapped import known_of
from anygpu_graph.nodes import INTERNAL, describe, is_constant, name_of
from anygpu_graph.passes.folding import fold
from anygpu_graph.symbolic import buckets
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.program import RANDOM_SEED, RUN_NUMBER
from anygpu_graph.symbolic.sizes import Scope, Shape, is_symbolic
from anygpu_graph.weights.buffers import Buffers
from anygpu_kernels.context import Context, Origin
from anygpu_kernels.operators import registry
from anygpu_kernels.tensor.constants import from_known, scalar_type
from anygpu_kernels.tensor.growth import as_output, layout_in
from anygpu_kernels.tensor.lazy import KnownValues, LazyTensor, NeedsValues, Width
from anygpu_kernels.tensor.storage import Storage
from anygpu_shaders.language import Capabilities

from .graphs import Ordered
from .interface import dims_of
from .partitioner import Partitioner, fallback_of
from .probing import Prober

MOST_KEPT_ON_HOST = 64  # Known arrays up to this size pass to later segments as they are.


@dataclass(frozen=True)
class Segment:
    """What to trace: a graph's nodes from `start`, and up to `stop` at the most."""

    graph: int
    ordered: Ordered
    start: int
    stop: int
    frame: Frame
    numbers: Mapping[ir.Value, int]
    partitioner: Partitioner
    buffers: Buffers
    limits: Mapping[str, int]


@dataclass
class Trace:
    """The tracer's result: the steps that write `outputs` hang from those storages."""

    end: int
    scope: Scope = field(default_factory=Scope)
    inputs: dict[Storage, ir.Value] = field(default_factory=dict)
    outputs: dict[Storage, tuple[ir.Value, Shape]] = field(default_factory=dict)
    padded: set[Storage] = field(default_factory=set)  # The outputs whose true size is data.
    known: dict[ir.Value, Known] = field(default_factory=dict)
    labels: dict[ir.Value, tuple[str | None, ...]] = field(default_factory=dict)
    choices: dict[str, int] = field(default_factory=dict)  # How many candidates each tunable choice has.
    chosen_for: list[str | None] = field(default_factory=list)  # The choice that each dispatch came from.
    obstacle: Deferral | None = None  # Why the node at `end` has no kernel, if that is what ended the segment.


class _Obstacle(Exception):
    def __init__(self, deferral: Deferral) -> None:
        self.deferral = deferral


class Tracer:
    def __init__(self, segment: Segment, capabilities: Capabilities, choose: Callable[[str], int]) -> None:
        self._segment, self._frame, self._partitioner = segment, segment.frame, segment.partitioner
        self.trace = trace = Trace(segment.start)
        self.prober = Prober(trace.scope, segment.frame, self._shape_labels(), segment.limits)
        self._values: dict[ir.Value, LazyTensor | Known] = {}
        self._tensors: dict[Known, LazyTensor] = {}
        draws = itertools.count()

        def choose_among(key: str, count: int) -> int:
            trace.choices[key] = count
            return min(choose(key), count - 1)

        def run_number() -> Any:
            return buckets.unbucketed(trace.scope, RUN_NUMBER)

        def fresh_seed() -> list[Any]:
            return [buckets.unbucketed(trace.scope, RANDOM_SEED), self._label(self.context.origin.name), next(draws)]

        self.context = Context(capabilities, choose_among, run_number, segment.buffers, fresh_seed)

    def _shape_labels(self) -> dict[int, tuple[Label, ...]]:
        frame, labels = self._frame, {}
        for value in self._segment.ordered.last_use:
            given = frame.values.get(number := self._segment.numbers.get(value, -1))
            if hasattr(given, "dtype") and not isinstance(given, Known):
                labels[number] = frame.labels_of(number, dims_of(value))
        return labels

    def _label(self, name: object) -> str:
        return f"{self._segment.graph}.{self._segment.start} {name}"

    def run(self) -> Trace:
        """The planning context must be this tracer's."""
        segment, trace = self._segment, self.trace
        nodes, last_use = segment.ordered.nodes, segment.ordered.last_use
        try:
            for node in nodes[segment.start : segment.stop]:
                self._node(node)
                trace.end += 1
        except NeedsValues:
            pass
        except _Obstacle as obstacle:
            trace.obstacle = obstacle.deferral
        for node in nodes[segment.start : trace.end]:
            for value in node.outputs:
                if last_use.get(value, -1) >= trace.end:
                    self._export(node, value)
        for storage, value in trace.inputs.items():
            storage.is_donated &= last_use.get(value, -1) < trace.end
        return trace

    def _enter(self, node: ir.Node) -> None:
        self.context.origin = Origin(name_of(node), node.op_type, node.domain)
        self.context.halves = self._partitioner.may_halve(node)

    def _node(self, node: ir.Node) -> None:
        if node.op_type == "If" and not self._partitioner.falls_back(node):
            return self._branch(node)
        if self._partitioner.runs_on_host(node):
            raise NeedsValues
        self._enter(node)
        try:
            results = self._apply(node)
        except Unsupported as reason:
            raise _Obstacle(Deferral(fallback_of(node, str(reason)), None)) from None
        except TooLarge as error:
            raise TooLarge(f"{describe(node)}: {error}") from None
        except Error as error:
            if any(deferred.has_failed for deferred in self._frame.deferred_errors):  # It names its own node.
                raise
            raise _Obstacle(Deferral(fallback_of(node, str(error)), f"{describe(node)}: {error}")) from error.__cause__
        for value, result in zip(node.outputs, results):
            if isinstance(result, LazyTensor) and (known := _on_host(result)):
                result = known
            elif isinstance(result, LazyTensor) and len(value.consumers()) > 1:
                result = result.shared()
            self._values[value] = result

    def _apply(self, node: ir.Node) -> Any:
        try:
            inputs = [value and self._read(value) for value in node.inputs]
            foldable = inputs and not any(isinstance(each, LazyTensor) for each in inputs)
            results: Any = fold(node, inputs) if foldable else None  # type: ignore[arg-type]
            if results is None:
                results = registry.apply(node, [self._tensor(value) if value else None for value in node.inputs])
            return results
        except NeedsValues:
            raise
        except Exception:
            with reported_as(lambda: "it cannot take its inputs or attributes"):
                raise

    def _branch(self, node: ir.Node) -> None:
        assert node.inputs[0]
        condition = self._tensor(node.inputs[0]).values()
        if len(condition) != 1:
            raise Error(f"{describe(node)}: its condition has {len(condition)} elements, not one")
        branch = node.attributes["then_branch" if condition[0] else "else_branch"].as_graph()
        try:
            for inner in branch:
                self._node(inner)
            self._values.update(zip(node.outputs, map(self._read, branch.outputs)))
        except (Unsupported, _Obstacle):  # The branch then runs as a program of its own, which meets the cause again.
            raise NeedsValues from None

    # Inputs

    def _read(self, value: ir.Value) -> LazyTensor | Known:
        if value not in self._values:
            self._values[value] = known_of(value) if is_constant(value) else self._input(value)
        return self._values[value]

    def _tensor(self, value: ir.Value) -> LazyTensor:
        found = self._read(value)
        if isinstance(found, LazyTensor):
            return found
        if found not in self._tensors:
            self._tensors[found] = from_known(found)
        return self._tensors[found]

    def _input(self, value: ir.Value) -> LazyTensor | Known:
        number = self._segment.numbers[value]
        given = self._frame.values[number]
        if not hasattr(given, "dtype"):
            self.prober.other(number)
            raise Unsupported("sequences, maps and optionals have no kernels")
        shape, dtype = self.prober.shape(number), scalar_type(given.dtype)
        if dtype.name == "float64" and not self.context.capabilities.float64:
            raise Unsupported("the device has no float64")
        if isinstance(given, Known):
            return self._items(number, self._frame.labels_of(number, None))
        room = self.prober.rooms.get(number)
        layout, count = layout_in(room, shape)
        storage = Storage(dtype, count, is_donated=number in self._frame.donated, room=room)
        tensor = LazyTensor(dtype, layout, storage, width=Width.WHOLE)
        tensor.known = KnownValues(functools.cache(lambda: self._items(number, None)), is_constant=False)
        self.trace.inputs[storage] = value
        return tensor

    def _items(self, number: int, labels: tuple[Label, ...] | None) -> Known:
        array = self._frame.on_host(number)
        list(map(int, self.prober.shape(number)))  # The count of symbols is fixed.
        items = np.empty(array.size, object)
        items[:] = self.prober.items(number, labels or [(number, "item", n) for n in range(array.size)])
        return Known.of(items.reshape(array.shape), array.dtype)

    # Outputs

    def _export(self, node: ir.Node, value: ir.Value) -> None:
        result, trace = self._values[value], self.trace
        self._enter(node)
        if isinstance(result, Known) and result.size <= MOST_KEPT_ON_HOST:
            trace.known[value], numbers = result, result.items
        else:
            tensor = self._tensor(value)
            trace.outputs[storage := as_output(tensor)], numbers = (value, tensor.shape), list(tensor.shape)
            if any((reader.domain, reader.op_type) == (INTERNAL, "Trim") for reader in value.consumers()):
                trace.padded.add(storage)
        trace.labels[value] = tuple(self._label(number) if is_symbolic(number) else None for number in numbers)


def _on_host(result: LazyTensor) -> Known | None:
    """A small result that follows from constants and sizes, as Shape's does. Arithmetic on it then needs no device."""
    if not (result.known and result.is_constant):
        return None
    known = result.known()
    is_same = known.dtype == result.dtype.numpy and (not result.leaves or known.size <= MOST_KEPT_ON_HOST)
    return known if is_same else None
