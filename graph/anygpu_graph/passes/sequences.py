"""Removing sequences whose structure the graph shows, so that their tensors stay inside one segment and fuse.

Each reader of such a sequence becomes a node on tensors. The sequence's own nodes are then unused. What is left, such
as a sequence that a Loop builds, is a list that the host keeps.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from anygpu_graph.nodes import attributes_of, number_in, subgraphs_of

from .rewrites import make_internal

MOST_ITEMS = 256  # Longer lists are left to the host, since every insertion copies the list.

Items = list[ir.Value]


def remove_sequences(graph: ir.Graph, falls_back: Callable[[ir.Node], bool]) -> None:
    """Nodes that fall back are left alone, with their subgraphs: onnxruntime knows no internal operators."""
    _Remover(falls_back).visit(graph)


class _Remover:
    def __init__(self, falls_back: Callable[[ir.Node], bool]) -> None:
        self._falls_back = falls_back
        self._items: dict[ir.Value | None, Items] = {}  # The sequences whose every tensor is a value of the graph.
        self._splits: dict[ir.Value | None, ir.Node] = {}  # Those that SplitToSequence makes.

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            subgraphs = list(subgraphs_of(node))
            if node.domain or not (subgraphs or "Sequence" in node.op_type) or self._falls_back(node):
                continue
            for subgraph in subgraphs:
                self.visit(subgraph)
            source = node.inputs[0] if node.inputs else None
            if node.op_type == "SplitToSequence":
                self._splits[node.outputs[0]] = node
            elif (items := self._items_after(node)) is not None:
                self._items[node.outputs[0]] = items
            elif source in self._items:
                _read_items(node, self._items[source])
            elif source in self._splits:
                _read_split(node, self._splits[source])

    def _items_after(self, node: ir.Node) -> Items | None:
        """The sequence that a node makes, if it makes one that is known."""
        if node.op_type in ("SequenceEmpty", "SequenceConstruct"):
            return [value for value in node.inputs if value]
        before = self._items.get(node.inputs[0]) if node.inputs else None
        if before is None or len(before) >= MOST_ITEMS:
            return None
        if node.op_type == "SequenceInsert" and (added := _input(node, 1)):
            place = _place(_input(node, 2), len(before), len(before))
            return None if place is None else [*before[:place], added, *before[place:]]
        if node.op_type == "SequenceErase":
            place = _place(_input(node, 1), len(before), len(before) - 1)
            return None if place is None else before[:place] + before[place + 1 :]
        return None


def _input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _place(position: ir.Value | None, length: int, last: int) -> int | None:
    """A constant position that is in range, counted from the start. Without one, it is the last."""
    number = last if position is None else number_in(position)
    if not isinstance(number, int) or not -length <= number <= last or last < 0:
        return None
    return number + length if number < 0 else number


def _read_items(node: ir.Node, items: Items) -> None:
    if node.op_type == "SequenceLength":
        make_internal(node, "ItemCount", [], count=len(items))
    elif node.op_type == "ConcatFromSequence" and items:
        make_internal(node, "JoinItems", items, **attributes_of(node))
    elif node.op_type == "SequenceAt" and (place := _place(_input(node, 1), len(items), len(items) - 1)) is not None:
        make_internal(node, "Item", [items[place]])


def _read_split(node: ir.Node, split: ir.Node) -> None:
    x, lengths, position = split.inputs[0], _input(split, 1), _input(node, 1)
    if node.op_type == "SequenceLength":
        make_internal(node, "PieceCount", [x, lengths], **attributes_of(split))
    # With a list of lengths, each position would need a kernel of its own.
    elif node.op_type == "SequenceAt" and (lengths is None or number_in(position) is not None):
        make_internal(node, "Piece", [x, position, lengths], **attributes_of(split))
