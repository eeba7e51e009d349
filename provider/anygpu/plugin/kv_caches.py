"""Finding a group's KV caches, and telling from its inputs alone which of their rows a run reads and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .contents import NUMPY_TYPES
from .graphs import Graph, Node

PAST_KEY, SEQLENS_K, QUERY_SEQLENS = 3, 5, 16  # Positions among GroupQueryAttention's inputs.
RESHAPING = frozenset({"Identity", "Reshape", "Squeeze", "Unsqueeze"})
INDEX_TYPES = (6, 7)  # ONNX's numbers for int32 and int64.


class Lengths(NamedTuple):
    """How a GroupQueryAttention node's lengths follow from the group's inputs."""

    source: str  # seqlens_k, or a mask whose rows are summed.
    sums_rows: bool
    offset: int  # What is added to that, to give each sequence's length with its new tokens.
    tokens: str  # Its second axis counts the new tokens.

    def new_rows(self, read: Callable[[str], Any]) -> list[tuple[int, int]] | None:
        """Where each sequence's new rows start and end, if the host can see that. The rows before them are live."""
        source, tokens = read(self.source), read(self.tokens).shape[1]
        if not isinstance(source, np.ndarray) or (self.sums_rows and source.ndim != 2):
            return None
        lengths = (source.sum(1) if self.sums_rows else source.ravel()) + self.offset
        return [(max(length - tokens, 0), max(length, tokens)) for length in lengths.tolist()]  # Prompts are padded.


class KvCache(NamedTuple):
    past: str
    present: str
    lengths: Lengths


def kv_caches_of(graph: Graph) -> Iterator[KvCache]:
    """The caches that come straight from an input, go straight to an output, and only ever gain rows."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    readers = Counter(name for node in graph.nodes for name in (*node.inputs, *node.captured))
    for node in graph.nodes:
        if (node.domain, node.op_type) != ("com.microsoft", "GroupQueryAttention") or len(node.outputs) < 3:
            continue
        if any(_integers(node, "sliding_window_cache")) or any(node.inputs[QUERY_SEQLENS:]):
            continue
        lengths = _lengths_of(graph, node, producers)
        for past, present in zip(node.inputs[PAST_KEY:], node.outputs[1:3]):
            is_private = readers[past] == 1 and not readers[present]
            if lengths and is_private and past in graph.inputs and present in graph.outputs:
                yield KvCache(past, present, lengths)


def _lengths_of(graph: Graph, attention: Node, producers: dict[str, Node]) -> Lengths | None:
    def second_size(name: str) -> Any:
        dims = graph.values[name].dims
        return dims[1] if dims and len(dims) > 1 else None

    query, key, *_ = attention.inputs
    count = second_size(query)
    tokens = next((name for name in graph.inputs if isinstance(count, str) and second_size(name) == count), query)
    if tokens not in graph.inputs or count is None or second_size(key or query) != count:
        return None
    name, sums_rows, offset = attention.inputs[SEQLENS_K], False, 1
    while node := producers.get(name):
        operand = _constant(graph, node.inputs[1]) if len(node.inputs) > 1 else []
        if node.op_type == "Sub" and len(operand) == 1 and not sums_rows:
            offset -= operand[0]
        elif node.op_type == "ReduceSum" and (operand or _integers(node, "axes")) == [1] and not sums_rows:
            sums_rows = True
        elif node.op_type != "Cast" and (sums_rows or node.op_type not in RESHAPING):
            return None
        name = node.inputs[0]
        if graph.values[name].element not in INDEX_TYPES:
            return None
    return Lengths(name, sums_rows, offset, tokens) if name in graph.inputs else None


def _constant(graph: Graph, name: str) -> list[int]:
    value = graph.values.get(name)
    if value is None or not isinstance(value.data, bytes) or value.element not in INDEX_TYPES:
        return []
    return np.frombuffer(value.data, NUMPY_TYPES[value.element]).tolist()


def _integers(node: Node, name: str) -> list[int]:
    content = next((each.content for each in node.attributes if each.name == name), None)
    return np.frombuffer(content, np.int64).tolist() if isinstance(content, bytes) else []
