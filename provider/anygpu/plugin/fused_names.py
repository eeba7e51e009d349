"""Following `keep_fp32`'s names through onnxruntime's optimiser, which fuses and renames nodes before we see them.

It keeps the names of the values between its fused nodes. So the user's model tells which values a named node leads to,
and whatever makes those now does its work.
"""

from __future__ import annotations

import traceback
from collections.abc import Collection, Iterator

import onnx_ir as ir
import onnxruntime

from anygpu_graph.errors import Error
from anygpu_graph.importing.loading import load
from anygpu_graph.nodes import all_nodes, name_of

from .graphs import Graph, Node


def model_being_opened() -> ir.Model | None:
    """The user's model. No interface gives it to a provider, but the session that is calling us holds it."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(session := frame.f_locals.get("self"), onnxruntime.InferenceSession):
            try:
                return load(session._model_path or session._model_bytes)
            except Error:  # Such as a .ort file.
                return None
    return None


def successors(names: Collection[str], model: ir.Model, optimised: Graph) -> dict[str, set[str]]:
    """For each name that the model has, those of the optimised nodes that do its work. A folded one has none."""
    nodes = all_nodes(model.graph)
    old_values = {value.name for node in nodes for value in node.outputs}
    producers = {
        output: node for graph in optimised.walk() for node in graph.nodes for output in node.outputs if output
    }
    constants = {name for graph in optimised.walk() for name, value in graph.values.items() if value.data is not None}
    remaining = producers.keys() | constants

    def with_sources(node: Node, op_type: str, is_reader: bool) -> Iterator[str]:
        """A fusion may make several nodes. Of two equal nodes one is dropped, and its readers read the other."""
        yield node.name
        for value in filter(producers.__contains__, node.inputs):
            if value not in old_values:
                yield from with_sources(producers[value], op_type, False)
            elif is_reader and producers[value].op_type == op_type:
                yield producers[value].name

    found: dict[str, set[str]] = {}
    for node in nodes:
        for name in _names_within(node, model).intersection(names):
            heirs = found.setdefault(name, set())
            for value in _first_remaining(node, remaining) - constants:
                heirs.update(with_sources(producers[value], node.op_type, True))
    return found


def _names_within(node: ir.Node, model: ir.Model) -> set[str]:
    """Its own name, and those in the function that it calls."""
    inner = all_nodes(model.functions.get(node.op_identifier(), ()))
    return {name_of(node)}.union(*(_names_within(each, model) for each in inner))


def _first_remaining(node: ir.Node, remaining: Collection[str]) -> set[str]:
    """The first value that is still there, on each path from the node."""
    found, pending, seen = set(), list(node.outputs), set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value.name in remaining:
            found.add(str(value.name))
        else:
            pending += [each for reader in value.consumers() if reader.graph is node.graph for each in reader.outputs]
    return found
