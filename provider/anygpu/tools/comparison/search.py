"""Finding the node where a wrong answer starts.

The model runs again on both sides with every node's result as an output. A node's own error is then the
distance between what it gave on the device and what the reference makes of the very same inputs. If that
run comes out right, or the node is right when it runs alone, the fault needs nodes to be fused, and is
found by running ever smaller subgraphs.
"""

from __future__ import annotations

import bisect
import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.execute.fallbacks import FallbackWarning
from anygpu.progress import track
from anygpu_graph.errors import Error
from anygpu_graph.naming import node_text, operator_name
from anygpu_graph.nodes import values_read

from .references import ReferenceFailed, Values, run_by_name
from .report import Difference, NodeError
from .subgraphs import Extractor, Subgraph, outputs_of
from .tolerances import TOLERANCES, Distance, Tolerance, distance, is_float

LARGEST_HALF = 65504
RANDOM = ("Random", "Bernoulli", "Multinomial")

Finding = tuple[Difference, Subgraph]


class Search:
    def __init__(
        self,
        model: ir.Model,
        feeds: Values,
        wrong: Sequence[str],
        tolerances: Mapping[str, Tolerance],
        reference: Callable[..., Values],
        options: Mapping[str, Any],
        session_type: type,
    ) -> None:
        self._session_type = session_type
        self.feeds, self.tolerances, self.reference, self.options = feeds, tolerances, reference, options
        self.extractor = Extractor(model, feeds)
        self.last = [value.producer() for value in model.graph.outputs if value.name in wrong]
        self.nodes = self.extractor.ancestors(self.last)
        self.wrong = [name for name in outputs_of(self.nodes) if name in wrong]
        exposed = self.extractor.extract(self.nodes, outputs_of(self.nodes), feeds)
        self.expected = feeds | reference(exposed.model, exposed.feeds)
        self.found = feeds | self._on_device(exposed)
        self.own = {node: self._own_distance(node, self.found) for node in track(self.nodes, "Checking nodes")}
        self.total = {node: self._worst(outputs_of([node]), self.found, self.expected) for node in self.nodes}
        self.errors = {
            node: NodeError(
                str(node.name), node.op_type, self.total[node].error, own.error if own else None, node.domain
            )
            for node, own in self.own.items()
        }

    def explain(self) -> Finding:
        found, own, total = self.found, self.own, self.total
        if not self.nodes:
            raise Error("no node computes the outputs that differ")
        if self.options["precision"] == "fp16" and (overflow := self._overflow()):
            return overflow
        if not self._worst(self.wrong, found, self.expected).problem:
            return self._fused(self._last_wrong())
        for node, each in own.items():
            if each and each.problem:
                if not self._is_wrong_alone(node):  # Making a result an output does not keep it from fusing.
                    return self._fused(node if self._fails(self.extractor.ancestors([node])) else self._last_wrong())
                text = f"The error is made here: given the same inputs as the reference, {each.problem}."
                return self._finding([node], "made here", text, found)
        return self._inherited(next(node for node in self.nodes if total[node].problem), found)

    def _on_device(self, subgraph: Subgraph, keep_fp32: Iterable[str] = ()) -> Values:
        kept = {*self.options["keep_fp32"], *keep_fp32} & subgraph.names
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            session = self._session_type(subgraph.model, **{**self.options, "keep_fp32": kept, "fallback": True})
            return run_by_name(session, subgraph.feeds)

    def _worst(self, names: Iterable[str], found: Values, expected: Values) -> Distance:
        each = [distance(found[name], expected[name], self.tolerances[name]) for name in names]
        return max(each, key=lambda one: (bool(one.problem), one.error), default=Distance(0))

    def _own_distance(self, node: ir.Node, found: Values) -> Distance | None:
        """None if the reference cannot tell."""
        if not node.op_type.startswith(RANDOM):
            subgraph = self.extractor.extract([node], outputs_of([node]), found)
            with contextlib.suppress(ReferenceFailed):
                each = [
                    self._own(found[name], right, name)
                    for name, right in self.reference(subgraph.model, subgraph.feeds).items()
                ]
                return max(each, key=lambda one: (bool(one.problem), one.error), default=None)
        return None

    def _is_wrong_alone(self, node: ir.Node) -> bool:
        alone = self._on_device(self.extractor.extract([node], outputs_of([node]), self.found))
        apart = self._own_distance(node, self.found | alone)
        return bool(apart and apart.problem)

    def _own(self, found: Any, expected: Any, name: str) -> Distance:
        """With equal inputs, quantising explains one step of an 8-bit result, and nothing in any other."""
        tolerance = self.tolerances[name]
        if tolerance.basis == "quantised":
            if isinstance(found, np.ndarray) and found.dtype in (np.int8, np.uint8) and found.shape == expected.shape:
                found = np.where(np.abs(found.astype(np.int16) - expected) <= 1, expected, found)
            is_half = self.options["precision"] == "fp16" or getattr(found, "dtype", None) == np.float16
            tolerance = replace(tolerance, bound=TOLERANCES["float16" if is_half else "float32"])
        return distance(found, expected, tolerance)

    def _finding(self, nodes: Sequence[ir.Node], cause: Any, text: str, values: Values) -> Finding:
        last, names = nodes[-1], [str(node.name) for node in nodes]
        return Difference(names[-1], last.op_type, cause, text, names, domain=last.domain), self.extractor.extract(
            nodes, outputs_of([last]), values
        )

    def _inherited(self, node: ir.Node, found: Values) -> Finding:
        if node.op_type.startswith(RANDOM):
            return self._finding([node], "random", "It draws random numbers, so no two runtimes agree.", found)
        if self.errors[node].own_error is None:
            text = "It is the first beyond the tolerance, and the reference refuses the inputs that the device gave it."
            return self._finding([node], "inherited", text, self.expected)
        nodes = self.extractor.ancestors([node])
        source = max((self.errors[each] for each in nodes[:-1] or nodes), key=lambda each: each.own_error or 0)
        text = (
            f"The error is inherited: this node is right for the inputs that it gets, but their small errors grow to "
            f"{self.errors[node].error:.1e} here. The largest error made before it is {source.own_error or 0:.1e}, "
            f"by {node_text(source.domain, source.op_type, str(source.name))}."
        )
        return self._finding(self._shortest(node) or nodes, "inherited", text, self.expected)

    # Faults that show only in a subgraph of several nodes

    def _fails(self, nodes: Sequence[ir.Node]) -> bool:
        """Whether the last node's result is wrong when these run together, from right inputs."""
        names = outputs_of(nodes[-1:])
        found = self._on_device(self.extractor.extract(nodes, names, self.expected))
        return bool(self._worst(names, found, self.expected).problem)

    def _shortest(self, last: ir.Node) -> list[ir.Node] | None:
        """The fewest nodes just before `last` with which it fails, or None if it does not fail."""
        nodes, count = self.extractor.ancestors([last]), 1
        while not self._fails(nodes[-count:]):
            if count >= len(nodes):
                return None
            count *= 2
        fewest = bisect.bisect_left(range(count), True, count // 2 + 1, key=lambda n: self._fails(nodes[-n:]))
        return nodes[-fewest:]

    def _last_wrong(self) -> ir.Node:
        return next(node for node in self.nodes if node in self.last)

    def _fused(self, last: ir.Node) -> Finding:
        """Bisect for the earliest node whose result is wrong when it is the only output."""
        suspects = self.extractor.ancestors([last])[:-1]
        for _ in track(iter(lambda: bool(suspects), False), "Narrowing down"):
            before = self.extractor.ancestors([suspects[len(suspects) // 2]])
            failed, members = self._fails(before), set(before)
            last = before[-1] if failed else last
            suspects[:] = [node for node in suspects if (node in members) == failed and node is not last]
        if nodes := self._shortest(last):
            names = ", ".join(f"{operator_name(node.domain, node.op_type)} {node.name!r}" for node in nodes[-8:])
            text = f"Each node is right on its own. The error appears when these {len(nodes)} are fused: "
            return self._finding(nodes, "fused", f"{text}{'..., ' * (len(nodes) > 8)}{names}.", self.expected)
        text = "Each node is right on its own, and so is each subgraph. Only the whole model shows the error."
        graph = self.extractor.model.graph
        whole = self.extractor.extract(list(graph), [str(v.name) for v in graph.outputs if v.producer()], self.feeds)
        fused = [str(node.name) for node in graph]
        return Difference(str(last.name), last.op_type, "fused", text, fused, domain=last.domain), whole

    # float16's range

    def _peak(self, value: ir.Value) -> float:
        array = self.expected.get(str(value.name), value.const_value and value.const_value.numpy())
        if not isinstance(array, np.ndarray) or not is_float(array):
            return 0
        return float(np.abs(array[np.isfinite(array)]).max(initial=0))

    def _overflow(self) -> Finding | None:
        """Keep the nodes that touch large values in float32, and see whether that mends the outputs."""
        peaks = {node: max(map(self._peak, [*node.outputs, *values_read(node)])) for node in self.nodes}
        large = [n for n in self.nodes if peaks[n] > LARGEST_HALF and n.name not in self.options["keep_fp32"]]
        whole = self.extractor.extract(self.nodes, self.wrong, self.feeds)

        def mends(nodes: Sequence[ir.Node]) -> bool:
            found = self._on_device(whole, (str(node.name) for node in nodes))
            return not self._worst(self.wrong, found, self.expected).problem

        if not large or not mends(large):
            return None
        # Large values are often harmless, as in masks, so drop those from both ends that need no keeping.
        large = large[bisect.bisect_left(range(len(large)), True, 1, key=lambda n: not mends(large[n:])) - 1 :]
        large = large[: bisect.bisect_left(range(len(large)), True, 1, key=lambda n: mends(large[:n]))]
        # The node that needs keeping may only read the large values. The one that makes them is to be named.
        while sources := [n for v in values_read(large[0]) if self._peak(v) > LARGEST_HALF and (n := v.producer())]:
            large.insert(0, sources[0])
        first, names = large[0], [str(node.name) for node in large]
        text = (
            f"It overflows: values here reach {peaks[first]:.3g}, and float16 ends at {LARGEST_HALF}. "
            f"With keep_fp32={names} (--keep-fp32 for each) the outputs match."
        )
        every = [str(node.name) for node in self.nodes]
        return Difference(names[0], first.op_type, "overflow", text, every, names, first.domain), whole
