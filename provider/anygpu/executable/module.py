"""A module: all that the runtime knows of a model before it has seen any sizes.

Values and graphs are numbered. A position counts a graph's nodes in the order in which they run. Whatever lies between
two host steps is a segment, which is compiled into executables as sizes arrive.

The records are named tuples with real annotations, which take a sixth of a dataclass's time to define and to decode.
"""

import sys
from typing import Literal, NamedTuple, TypeAlias

from anygpu_graph.weights.recipe import Extent, Weight

Dims: TypeAlias = tuple[int | str | None, ...] | None  # A declared shape: sizes, names, or None where it is silent.


class Port(NamedTuple):
    """An input or an output of the model."""

    name: str
    type: str  # As onnxruntime spells it.
    dims: Dims
    dtype: str | None  # None unless it is a tensor of numbers.
    item_dtype: str | None = None  # None unless it is a sequence of those.


class Metadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    properties: tuple[tuple[str, str], ...]


class Interface(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    defaults: tuple[str, ...]  # Inputs that are constants until a run feeds them.
    metadata: Metadata


class Fallback(NamedTuple):
    """A node that cannot run on the device."""

    name: str
    op_type: str
    description: str  # How messages name it.
    reason: str
    domain: str


class Declared(NamedTuple):
    value: int
    dims: Dims


class Subgraph(NamedTuple):
    graph: int
    captured: tuple[int, ...]  # The values that it reads from around it.


class ScanOutput(NamedTuple):
    """Rows that a loop's body gives, to be stacked along `axis`."""

    row: Declared
    name: str
    dtype: str | None
    axis: int
    backwards: bool
    join: int  # A graph that concatenates two blocks of shape (before, rows, after).


class Body(NamedTuple):
    """What Loop and Scan share. Its graph's last inputs are the state, which `next_state` hands on."""

    subgraph: Subgraph
    initial: tuple[Declared, ...]
    next_state: tuple[int, ...]
    scan_outputs: tuple[ScanOutput, ...]
    results: tuple[int, ...]  # The node's outputs: the final state, then the stacks.


class If(NamedTuple):
    """It runs only where its branch needs the host. Otherwise the branch is traced into the segment around it."""

    description: str
    condition: int
    branches: tuple[Subgraph, Subgraph]  # Else, then.
    results: tuple[int, ...]
    kind: Literal["If"] = "If"


class Loop(NamedTuple):
    description: str
    trip_count: int | None
    condition: int | None
    ranks: tuple[int, int]  # Of the body's first two inputs: the iteration's number and the condition.
    body: Body
    kind: Literal["Loop"] = "Loop"


class ScanInput(NamedTuple):
    value: int
    axis: int
    backwards: bool


class Scan(NamedTuple):
    """Its body's first inputs are positions, with which the body gathers its rows in place."""

    description: str
    scanned: tuple[ScanInput, ...]
    body: Body
    kind: Literal["Scan"] = "Scan"


# Each operator on sequences, with the fewest and the most inputs that it takes.
SEQUENCE_OPERATIONS = {
    "ConcatFromSequence": (1, 1),
    "Identity": (1, 1),
    "OptionalGetElement": (1, 1),
    "SequenceAt": (2, 2),
    "SequenceConstruct": (1, sys.maxsize),
    "SequenceEmpty": (0, 0),
    "SequenceErase": (1, 2),
    "SequenceInsert": (2, 3),
    "SequenceLength": (1, 1),
    "SplitToSequence": (1, 2),
}


class SequenceStep(NamedTuple):
    """An operator on a sequence of tensors. `axis`, `changes_rank` and `graph` serve the two that split and join."""

    description: str
    operation: str
    inputs: tuple[int, ...]
    result: int
    axis: int
    changes_rank: bool  # A split drops the axis, or a join adds it.
    graph: int | None  # It slices one block of shape (before, rows, after), or concatenates two.
    kind: Literal["SequenceStep"] = "SequenceStep"


class CpuRun(NamedTuple):
    """Neighbouring nodes that fall back to onnxruntime."""

    length: int
    kind: Literal["CpuRun"] = "CpuRun"


HostStep: TypeAlias = If | Loop | Scan | SequenceStep | CpuRun


class Graph(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    length: int
    last_use: dict[int, int]  # The position of each value's last reader.
    host_steps: dict[int, HostStep]  # By position.


class Constant(NamedTuple):
    """A constant that a host step reads, or that a graph gives as an output."""

    shape: tuple[int, ...]
    weight: Weight | None
    texts: tuple[str, ...]  # In place of a weight.


class Module(NamedTuple):
    """The model's own graph comes last, and each subgraph before the graph that runs it."""

    interface: Interface
    graphs: tuple[Graph, ...]
    constants: dict[int, Constant]
    fallbacks: tuple[Fallback, ...]
    files: tuple[Extent, ...]  # External data, each file whole.

    @property
    def weights(self) -> list[Weight]:
        return [constant.weight for constant in self.constants.values() if constant.weight]
