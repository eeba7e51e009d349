"""onnxruntime's graphs as plain data: all that a cache key needs, and all that the compiler is later given.

A graph's `repr` is its key, so nothing in it may differ between processes. A large constant is only the name of a
buffer, whose contents are hashed if the compiler looks at them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.executable.cache import key_of
from anygpu.executable.module import Dims
from anygpu_graph.weights.buffers import Buffers


class Value(NamedTuple):
    kind: int = 0  # abi.TENSOR, abi.SEQUENCE of tensors, 0 if it is unknown, or another of ONNX's kinds of type.
    element: int = 0
    dims: Dims = None
    data: bytes | str | None = None  # A constant's bytes, or the name of its buffer.


class Attribute(NamedTuple):
    name: str
    kind: int
    content: bytes | Value | Graph | None


class Node(NamedTuple):
    domain: str
    op_type: str
    name: str
    inputs: tuple[str, ...]  # "" for one that is left out.
    outputs: tuple[str, ...]
    captured: tuple[str, ...]  # What its subgraphs read from around it.
    attributes: tuple[Attribute, ...]
    is_taken: bool  # It is already assigned to a provider.


class Graph(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]  # In an order in which they can run.
    values: dict[str, Value]  # Its own. The outermost graph also has those that it reads from around it.

    def walk(self) -> Iterator[Graph]:
        """This graph, and all those inside it."""
        yield self
        for node in self.nodes:
            for attribute in node.attributes:
                if isinstance(attribute.content, Graph):
                    yield from attribute.content.walk()

    def node_names(self) -> set[str]:
        return {node.name for graph in self.walk() for node in graph.nodes}

    def part(self, nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
        """Some of its nodes, with only the values that they use. An input is no constant, whatever it was here."""
        names = [*inputs, *(name for node in nodes for name in (*node.inputs, *node.captured, *node.outputs) if name)]
        values = {name: self.values[name] for name in names}
        values |= {name: values[name]._replace(data=None) for name in inputs}
        return Graph(tuple(inputs), tuple(outputs), tuple(nodes), values)


class Model(NamedTuple):
    graph: Graph
    opsets: tuple[tuple[str, int], ...]
    arrays: Mapping[str, np.ndarray]  # The buffers' bytes by name. It may hold more than the graph uses.

    def digest(self) -> str:
        return key_of(repr((self.graph, self.opsets)))

    def buffers(self) -> Buffers:
        buffers = Buffers()
        contents = (value.data for graph in self.graph.walk() for value in graph.values.values())
        for name in sorted({data for data in contents if isinstance(data, str)}):
            buffers.add(name, self.arrays[name])
        return buffers
