"""An executable: the kernels of one segment and all that is needed to run them, as plain data.

A field of the type `SizeRef` stands for a number that may change from run to run. It indexes the results of `sizes`.
"""

from typing import NamedTuple, TypeAlias

from anygpu.device.interface import KernelCode
from anygpu_graph.symbolic.program import SizeProgram
from anygpu_graph.weights.recipe import Weight

from .module import Fallback

SizeRef: TypeAlias = int

PARAMETERS, STATUS = -1, -2  # In a binding, in place of a tensor's number.
STATUS_BYTES = 16  # Of the range in which a kernel reports a fault.


class Probe(NamedTuple):
    """A value whose shape, or whose elements, are arguments of the size programs; and what kind it must be."""

    value: int
    reads_items: bool
    dtype: str  # Empty for what is no tensor.
    rank: int
    is_known: bool
    is_donated: bool
    room_axis: int = -1  # The axis along which it has room to grow, whose capacity is an argument after its shape.


class Guards(NamedTuple):
    """The runs that an executable is right for: those whose probes have these kinds, and pass the program."""

    probes: tuple[Probe, ...]
    program: SizeProgram


class Slot(NamedTuple):
    """A tensor in device memory, other than a weight. It lives from its first dispatch to its last."""

    dtype: str
    bytes: SizeRef
    first: int
    last: int
    origin: str  # How messages name it.


class Output(NamedTuple):
    value: int
    slot: int  # An input's, if the output takes over that donated input's memory.
    shape: tuple[SizeRef, ...]
    is_padded: bool  # Its true size is another output, and what lies beyond that is not written.
    room: tuple[int, SizeRef] | None = None  # An axis that has room to grow, and its capacity.


class HostOutput(NamedTuple):
    """A result that follows from sizes and constants alone, and so stays on the host."""

    value: int
    dtype: str
    shape: tuple[int, ...]
    items: tuple[SizeRef, ...]


class Binding(NamedTuple):
    tensor: int  # A slot's number, then a weight's after those; or PARAMETERS or STATUS.
    window: int  # Which part of a tensor that is larger than one binding.
    is_written: bool


class NodeName(NamedTuple):
    name: str
    op_type: str
    domain: str


class Dispatch(NamedTuple):
    kernel: int
    bindings: tuple[Binding, ...]
    workgroups: tuple[int, int] | int  # The counts, or their offset in the parameter buffer.
    parameters: tuple[int, int]  # The offset and the size of its block in the parameter buffer.
    status: int  # Its offset in the status buffer, where n + 1 reports faults[n].
    faults: tuple[str, ...]
    origins: tuple[NodeName, ...]


class Executable(NamedTuple):
    """The slots are the inputs, then the outputs that have memory of their own, then the scratch tensors."""

    end: int  # The position after the segment's last node.
    sizes: SizeProgram
    work: SizeProgram  # For each dispatch: its operations, its bytes, and those operations that are a GEMM's.
    kernels: tuple[KernelCode, ...]
    dispatches: tuple[Dispatch, ...]
    slots: tuple[Slot, ...]
    weights: tuple[Weight, ...]
    inputs: tuple[int, ...]  # Values.
    outputs: tuple[Output, ...]
    host_outputs: tuple[HostOutput, ...]
    labels: dict[int, tuple[str | None, ...]]  # Names for the results' dynamic sizes, which later segments share.
    parameters: tuple[SizeRef, ...]  # The words of the parameter buffer.
    status_bytes: int

    @property
    def first_scratch(self) -> int:
        return max([len(self.inputs), *(output.slot + 1 for output in self.outputs)])


class Deferral(NamedTuple):
    """What stands in for an executable where a segment's first node needs the host for these inputs."""

    fallback: Fallback | None  # None for an If, which has a host step.
    error: str | None  # What to say if onnxruntime refuses the node too. None if it is known to be valid.
