"""Output sizes that depend on data, such as NonZero's, and how the host learns them in few waits.

Such a node gives outputs of the largest possible size, and then the true size. A Trim node cuts each output, and for
that the host must wait for the device. Sizes that do not depend on each other are joined, so one wait serves them all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import onnx_ir as ir

from anygpu_graph.nodes import INTERNAL, remove_node, values_read

# For a node whose output size is data: that axis of each output, or None for one that has none. Otherwise nothing.
TrimmedAxes = Callable[[ir.Node], Sequence[int | None]]
TRIMMED = "anygpu.trimmed"
KEEP_SHAPE = ("Cast", "Identity", "Scatter", "ScatterElements", "ScatterND")  # That of their first input.


def trim_outputs(graph: ir.Graph, axes_of: TrimmedAxes) -> None:
    """Insert the Trim nodes of one graph, and order its nodes so that those which can share a wait do."""
    nodes = [node for node in graph if TRIMMED not in node.meta and axes_of(node)]
    if len(nodes) > 1:
        _measure_early(graph)
        nodes = _without_repeats(nodes)
    trims = {node: _insert_trims(graph, node, axes_of(node)) for node in nodes}
    waves = [wave for wave in _waves(graph, trims) if len(wave) > 1] if len(nodes) > 1 else []
    for wave in waves:
        _join_sizes(graph, wave, trims)
    if waves:
        graph.sort()


def _measure_early(graph: ir.Graph) -> None:
    """Take each Shape from the first tensor that has it. Exporters size one mask by the result of the mask before."""
    for node in graph:
        if node.op_type == "Shape" and not node.domain:
            while (made := node.inputs[0] and node.inputs[0].producer()) and _keeps_shape(made):
                node.replace_input_with(0, made.inputs[0])


def _keeps_shape(node: ir.Node) -> bool:
    return node.op_type in KEEP_SHAPE and not node.domain


def _without_repeats(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Remove each NonZero that repeats an earlier one. Exporters write one for every tensor that a mask indexes."""
    kept = []
    by_mask: dict[ir.Value | None, ir.Node] = {}
    for node in nodes:
        first = by_mask.setdefault(node.inputs[0], node) if node.op_type == "NonZero" else node
        if first is node or node.outputs[0].is_graph_output():
            kept.append(node)
        else:
            node.outputs[0].replace_all_uses_with(first.outputs[0])
            remove_node(node)
    return kept


def _insert_trims(graph: ir.Graph, node: ir.Node, axes: Sequence[int | None]) -> list[ir.Node]:
    node.meta[TRIMMED] = True
    node.resize_outputs(len(node.outputs) + 1)
    *results, size = node.outputs
    size.name = f"{results[0].name}.size"
    trims = [_trim(padded, size, axis) for padded, axis in zip(results, axes) if padded.name and axis is not None]
    for trim in trims:
        trim.metadata_props.update(node.metadata_props)
        graph.insert_after(node, trim)
    return trims


def _trim(padded: ir.Value, size: ir.Value, axis: int) -> ir.Node:
    trim = ir.node("Trim", [], {"axis": axis}, domain=INTERNAL)
    name, trimmed = padded.name, trim.outputs[0]
    padded.replace_all_uses_with(trimmed, replace_graph_outputs=True)
    padded.name, trimmed.name, trimmed.type = f"{name}.padded", name, padded.type
    padded.shape, trimmed.shape = None, padded.shape
    trim.resize_inputs(2)
    trim.replace_input_with(0, padded)
    trim.replace_input_with(1, size)
    return trim


def _waves(graph: ir.Graph, trims: dict[ir.Node, list[ir.Node]]) -> list[list[ir.Node]]:
    """Group the trimmed nodes by how many waits, one after another, their inputs need."""
    waits: dict[ir.Value, int] = {}
    waves = defaultdict(list)
    for node in graph:
        count = max((waits.get(value, 0) for value in values_read(node)), default=0)
        if node in trims:
            waves[count].append(node)
            count += 1
        waits.update(dict.fromkeys(node.outputs, count))
    return list(waves.values())


def _join_sizes(graph: ir.Graph, wave: Sequence[ir.Node], trims: dict[ir.Node, list[ir.Node]]) -> None:
    """Make each Trim read its own item of one tensor of sizes."""
    sizes = [node.outputs[-1] for node in wave]
    join = ir.node("JoinSizes", sizes, domain=INTERNAL, metadata_props=dict(wave[0].metadata_props))
    join.outputs[0].name = f"{sizes[0].name}s"
    graph.insert_after(wave[0], join)
    for item, node in enumerate(wave):
        for trim in trims[node]:
            trim.replace_input_with(1, join.outputs[0])
            trim.attributes["item"] = ir.AttrInt64("item", item)
