"""Writing out the calls of functions, in time that is linear in the nodes written."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.limits import DEEPEST_NESTING, MOST_NODES
from anygpu_graph.nodes import (
    MERGED,
    ORIGIN,
    all_graphs,
    defined_in,
    describe,
    name_of,
    names_of,
    remove_node,
    subgraphs_of,
)


class Inliner:
    """As in onnxruntime, a function's nodes run in the model's opset, whichever the function imports."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._numbers = itertools.count()
        self._written = 0

    @functools.cached_property
    def _taken(self) -> set[str | None]:
        return {value.name for graph in all_graphs(self._model.graph) for value in defined_in(graph)}

    def inline_calls(self, nodes: Sequence[ir.Node], depth: int = 0) -> None:
        """Write out the calls among these nodes, in their subgraphs, and in what those calls become."""
        if depth > DEEPEST_NESTING:
            raise Error(f"the model nests subgraphs and functions more than {DEEPEST_NESTING} deep")
        for node in nodes:
            if (function := self._model.functions.get(node.op_identifier())) is not None:
                self.inline_calls(self.inline(node, function), depth + 1)
            else:
                for subgraph in subgraphs_of(node):
                    self.inline_calls(list(subgraph), depth + 1)

    def inline(self, call: ir.Node, function: ir.Function) -> list[ir.Node]:
        """Replace a node by a function's body, and return the new nodes."""
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise Error(f"{describe(call)} has more inputs or outputs than its function")
        for domain, version in function.opset_imports.items():
            self._model.opset_imports.setdefault("" if domain == "ai.onnx" else domain, version)
        copier = _Copier(self, call, function)
        nodes = [copier.node(node) for node in function]
        unclaimed = {value for node in nodes for value in node.outputs}
        for output, formal in zip(call.outputs, function.outputs):
            if not (output.uses() or output.is_graph_output()):
                continue
            result = copier.values.get(formal)
            if result not in unclaimed:  # The function returns an input, or one value twice.
                nodes.append(copier.attributed(ir.node("Identity", [result])))
                result = nodes[-1].outputs[0]
            unclaimed.discard(result)
            result.name = output.name
            result.type = output.type or result.type
            result.shape = result.shape if output.shape is None else output.shape
            output.replace_all_uses_with(result, replace_graph_outputs=True)
        assert call.graph is not None
        call.graph.insert_after(call, nodes)
        remove_node(call)
        return nodes

    def fresh_name(self, name: str | None) -> str:
        while (fresh := f"{name}.{next(self._numbers)}") in self._taken:
            pass
        return fresh

    def count_node(self) -> None:
        """A function may use a graph attribute many times, which no count of the file's own nodes shows."""
        self._written += 1
        if self._written > MOST_NODES:
            raise Error(f"the model has over {MOST_NODES:,} nodes with its functions written out, which is the limit")


class _Copier:
    """Copies a function's nodes for one call."""

    def __init__(self, inliner: Inliner, call: ir.Node, function: ir.Function) -> None:
        self._inliner, self._call = inliner, call
        defaults = {name: each for name, each in function.attributes.items() if each.value is not None}
        self._arguments: Mapping[str, ir.Attr] = {**defaults, **call.attributes}
        self.values: dict[ir.Value, ir.Value | None] = dict(itertools.zip_longest(function.inputs, call.inputs))

    def node(self, node: ir.Node) -> ir.Node:
        self._inliner.count_node()
        inputs = [value and self.values.get(value, value) for value in node.inputs]
        attributes = [each for each in map(self._attribute, node.attributes.values()) if each is not None]
        outputs = list(map(self._value, node.outputs))
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, overload=node.overload, outputs=outputs)
        return self.attributed(copy, node.name)

    def attributed(self, node: ir.Node, own_name: str | None = None) -> ir.Node:
        """Errors and profiles give a copied node its call's name. `keep_fp32` takes its own name too."""
        node.name = self._inliner.fresh_name(own_name or node.op_type)
        node.metadata_props[ORIGIN] = name_of(self._call)
        node.meta[MERGED] = names_of(self._call).union(filter(None, [own_name]))
        return node

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        """None for a reference to an attribute that the call leaves out."""
        given = self._arguments.get(str(attribute.ref_attr_name)) if attribute.is_ref() else attribute
        if given is None:
            return None
        if given.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self._graph(given.value))
        if given.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(attribute.name, list(map(self._graph, given.value)))
        return ir.Attr(attribute.name, given.type, given.value)

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = list(map(self._value, graph.inputs))
        initializers = [self._value(value) for value in graph.initializers.values() if not value.is_graph_input()]
        nodes = list(map(self.node, graph))
        own = {*inputs, *initializers, *(value for node in nodes for value in node.outputs)}
        outputs = []
        for value in graph.outputs:
            result = self.values.get(value, value)
            if result not in own:  # A value is an output of its own graph only.
                nodes.append(self.attributed(ir.node("Identity", [result])))
                result = nodes[-1].outputs[0]
                result.name = self._inliner.fresh_name(value.name)
            outputs.append(result)
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)

    def _value(self, value: ir.Value) -> ir.Value:
        name = self._inliner.fresh_name(value.name) if value.name else ""
        copy = ir.Value(name=name, type=value.type, shape=value.shape, const_value=value.const_value)
        self.values[value] = copy
        return copy
