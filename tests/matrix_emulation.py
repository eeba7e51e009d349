"""Cooperative matrices and shuffles in plain statements, so that any device can run another vendor's kernels.

The layouts are written from the vendors' and Mesa's descriptions of the hardware, not from `architectures.py`.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import NamedTuple

from claims import claim

from anygpu.compile import matrix_probe
from anygpu.device.discovery import open_device
from anygpu_kernels.codegen.writer import KernelWriter
from anygpu_shaders.ir import architectures
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Builder, Op, current
from anygpu_shaders.ir.types import I8, U32, MatrixType
from anygpu_shaders.language import Array, Index, Memory, Value, barrier, constant, fma, loop, thread_id
from anygpu_shaders.language.conversions import unpack
from anygpu_shaders.language.memory import scratch

FAMILIES = ["NVIDIA", "APPLE", "GCN", "RDNA1", "RDNA2", "RDNA3", "RDNA4", "GEN9", "XE", "XE2", "UNKNOWN"]
SCRATCH_REGIONS = weakref.WeakSet()  # The emulator's shared memory, which real hardware would not need.


class Hardware(NamedTuple):
    """Each function lists the (row, column) of a lane's elements."""

    lanes: int
    a: Callable
    b: Callable
    c: Callable
    a_of_bytes: Callable | None = None
    b_of_bytes: Callable | None = None


def _quads(lane):
    return [(lane // 4 + e // 4 * 8, lane % 4 * 2 + e // 2 % 2 * 8 + e % 2) for e in range(8)]


def _quads_of_bytes(lane):
    return [(lane // 4 + e // 8 * 8, lane % 4 * 4 + e // 4 % 2 * 16 + e % 4) for e in range(16)]


def _halves(lane):
    return [(lane // 16 * 8 + e, lane % 16) for e in range(8)]


def _transposed(layout):
    return lambda lane: [(column, row) for row, column in layout(lane)]


HARDWARE = {
    "NVIDIA": Hardware(32, _quads, _transposed(_quads), _quads, _quads_of_bytes, _transposed(_quads_of_bytes)),
    "RDNA3": Hardware(
        32,
        lambda lane: [(lane % 16, e) for e in range(16)],
        lambda lane: [(e, lane % 16) for e in range(16)],
        lambda lane: [(2 * e + lane // 16, lane % 16) for e in range(8)],
    ),
    "RDNA4": Hardware(32, _transposed(_halves), _halves, _halves),
    "XE2": Hardware(
        16,
        lambda lane: [(e // 2 * 2 + lane // 8, lane % 8 * 2 + e % 2) for e in range(8)],
        lambda lane: [(e, lane) for e in range(16)],
        lambda lane: [(e, lane) for e in range(8)],
    ),
}


def claim_family(monkeypatch, device, family, is_probed=False, **changes):
    """Make a device claim a family's matrix units, and return it. `changes` are to the matrix instruction."""
    architecture = getattr(architectures, family)
    claims = {"architecture": architecture, "subgroup_size": architecture.subgroup_size, "ptx": 0}
    claims["integer_matrix"] = architecture.integer_matrix
    claims["matrix"] = dataclasses.replace(architecture.matrix, **changes)
    opened = claim(monkeypatch, device, is_gpu=False, **claims)
    monkeypatch.setattr(matrix_probe, "_found", {})
    if not is_probed:
        monkeypatch.setattr(matrix_probe, "_verified", lambda _, matrix: matrix)
    return opened


def pretend(monkeypatch, device, family, hardware=None, is_probed=False, **changes):
    """The same, and make it behave as that family's hardware does, or as some other."""
    opened = claim_family(monkeypatch, device, family, is_probed, **changes)
    emulator, add = Emulator(hardware or HARDWARE[family]), Builder._add

    def emulating(builder, code, type, args, attr):
        is_matrix = code in (Opcode.READ, Opcode.ASSIGN) and isinstance(attr[0].type, MatrixType)
        if not (is_matrix or code in (Opcode.SHUFFLE, Opcode.MMA) or code.startswith("matrix_")):
            return add(builder, code, type, args, False if code is Opcode.BARRIER else attr)
        mask, builder.mask = builder.mask, None
        result = getattr(emulator, code.removeprefix("matrix_"))(type, attr, *args)
        builder.mask = mask
        return Op(0, code, type, (), result) if isinstance(result, list) else result

    monkeypatch.setattr(Builder, "_add", emulating)
    return opened


def choose_like(monkeypatch, device, family, compute_units):
    """Make a software driver take the very blocks that a GPU of that family would, which compile slowly."""
    has_fused_fma = open_device(device).capabilities.architecture.fused_fma  # Exact quotients count on the truth.
    architecture = dataclasses.replace(getattr(architectures, family), fused_fma=has_fused_fma)
    if family in HARDWARE:
        pretend(monkeypatch, device, family)
        require_fit = KernelWriter._require_fit

        def require_own_to_fit(writer, kernel):
            own = [region for region in kernel.regions if region not in SCRATCH_REGIONS]
            require_fit(writer, dataclasses.replace(kernel, regions=own))

        monkeypatch.setattr(KernelWriter, "_require_fit", require_own_to_fit)
    else:
        claim(monkeypatch, device, matrix=None, integer_matrix=None)
    claim(monkeypatch, device, is_gpu=True, architecture=architecture, compute_units=compute_units)


def _scratch(*arguments):
    memory = scratch(*arguments)
    SCRATCH_REGIONS.update(memory.regions)
    return memory


class Emulator:
    """A matrix is a statement that is in no block, whose attribute lists this lane's elements."""

    def __init__(self, hardware):
        self.hardware = hardware

    def places(self, type):
        return getattr(self.hardware, type.use + ("_of_bytes" if type.element is I8 else ""))(
            thread_id() % self.hardware.lanes
        )

    def addresses(self, type, start, stride, column_major=False):
        each = 16 // type.element.bytes
        places = [place[::-1] if column_major else place for place in self.places(type)]
        return [(Index.of(Value(start), 0, 4095) + line * stride) * each + place for line, place in places]

    def load(self, type, attr, start):
        memory = Memory(type.element, [attr[0]])
        return [memory[address] for address in self.addresses(type, start, *attr[1:])]

    def store(self, _, attr, start, matrix):
        Memory(matrix.type.element, [attr[0]]).store(zip(self.addresses(matrix.type, start, attr[1]), matrix.attr))

    def zero(self, type, _):
        return [constant(0, type.element) for _ in self.places(type)]

    def element(self, _, number, matrix):
        return matrix.attr[number].op

    def make(self, type, _, *elements):
        assert len(elements) == len(self.places(type))
        return list(map(Value, elements))

    def pack(self, type, _, *words):
        count = 4 // type.element.bytes
        assert count * len(words) == len(self.places(type))
        return [unpack([Value(word)], Index((), part), type.element) for word in words for part in range(count)]

    def array(self, region):
        return current().lasting.setdefault(region, Array(region.type.element, 8 * region.length))

    def read(self, _, attr, index):
        return [self.array(attr[0])[Value(index) * 8 + number] for number in range(8)]

    def assign(self, _, attr, index, matrix):
        for number, element in enumerate(matrix.attr):
            self.array(attr[0])[Value(index) * 8 + number] = element

    def mma(self, type, _, a, b, c):
        depth = a.type.columns
        memory = _scratch("emulated", type.element, current().workgroup_size // self.hardware.lanes * 32 * depth)
        left = thread_id() // self.hardware.lanes * 32 * depth
        right, sums = left + 16 * depth, Array(type.element, 8)
        barrier()
        for start, pitch, matrix in ((left, depth, a), (right, 16, b)):
            places = zip(self.places(matrix.type), matrix.attr)
            memory.store((start + row * pitch + column, element) for (row, column), element in places)
        barrier()
        sums.assign(c.attr)
        for k in loop(depth):
            for n, (row, column) in enumerate(self.places(type)):
                sums[n] = fma(memory[left + row * depth + k], memory[right + k * 16 + column], sums[n])
        return [sums[n] for n in range(8)]

    def shuffle(self, _, distance, word):
        assert distance < self.hardware.lanes
        memory, thread = _scratch("shuffled", U32, current().workgroup_size), thread_id()
        barrier()
        memory[thread] = Value(word)
        barrier()
        return memory[Index.of(Value(thread.op) ^ distance, 0, current().workgroup_size - 1)].op
