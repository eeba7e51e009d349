"""The linker: it numbers a trace's tensors, kernels and sizes, and lays out its parameters, to make an executable."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from anygpu.device.interface import KernelCode
from anygpu.executable import executable as plain
from anygpu_graph.symbolic.scope import Operand
from anygpu_graph.symbolic.sizes import Dim, is_symbolic
from anygpu_graph.symbolic.symbols import operand_of
from anygpu_kernels.codegen.writer import KernelCall
from anygpu_kernels.tensor.storage import Storage
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Op
from anygpu_shaders.language.index import LIMIT

from .tracing import Trace

VECTOR = 4  # Words. Kernels read whole vectors, and workgroup counts need no more alignment than that.


def link(
    trace: Trace, dispatches: Sequence[tuple[KernelCall, KernelCode]], numbers: Mapping[ir.Value, int], alignment: int
) -> plain.Executable:
    sizes, tensors = _SizeTable(), _Tensors(trace, [dispatch for dispatch, _ in dispatches])
    parameters, kernels = _Parameters(sizes, alignment), {code: None for _, code in dispatches}
    kernel_numbers = {code: number for number, code in enumerate(kernels)}
    linked, status_bytes = [], 0
    for dispatch, code in dispatches:
        workgroups, block = parameters.workgroups(dispatch.workgroups), parameters.block(dispatch.parameters)
        origins = tuple(plain.NodeName(origin.name, origin.op_type, origin.domain) for origin in dispatch.origins)
        faults = tuple(dispatch.faults) if "status" in dispatch.bindings else ()
        fields = tensors.bindings(dispatch), workgroups, block, status_bytes, faults, origins
        linked.append(plain.Dispatch(kernel_numbers[code], *fields))
        status_bytes += alignment if faults else 0
    outputs = [
        plain.Output(
            numbers[value], tensors.number(storage), sizes.all(shape), storage in trace.padded, _room(storage, sizes)
        )
        for storage, (value, shape) in trace.outputs.items()
    ]
    host_outputs = [
        plain.HostOutput(numbers[value], known.dtype.name, known.shape, sizes.all(known.items))
        for value, known in trace.known.items()
    ]
    slots = tensors.slots(sizes)
    return plain.Executable(
        end=trace.end,
        work=trace.scope.program(map(operand_of, _work(dispatch for dispatch, _ in dispatches))),
        sizes=trace.scope.program(sizes.operands),
        kernels=tuple(kernels),
        dispatches=tuple(linked),
        slots=slots,
        weights=tuple(tensors.weights),
        inputs=tuple(numbers[value] for value in tensors.inputs.values()),
        outputs=tuple(outputs),
        host_outputs=tuple(host_outputs),
        labels={numbers[value]: labels for value, labels in trace.labels.items()},
        parameters=tuple(parameters.words),
        status_bytes=status_bytes,
    )


def _room(storage: Storage, sizes: _SizeTable) -> tuple[int, plain.SizeRef] | None:
    return storage.room and (storage.room.axis, sizes.one(storage.room.capacity))


class _SizeTable:
    """The distinct numbers that an executable refers to."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self._references: dict[Any, int] = {}

    def one(self, number: Any) -> plain.SizeRef:
        operand = operand_of(number)
        key = repr(operand) if isinstance(operand, float) else operand
        if key not in self._references:
            self._references[key] = len(self.operands)
            self.operands.append(operand)
        return self._references[key]

    def all(self, numbers: Iterable[Any]) -> tuple[plain.SizeRef, ...]:
        return tuple(map(self.one, numbers))


class _Parameters:
    """The layout of the parameter buffer. Kernels with equal numbers share a block."""

    def __init__(self, sizes: _SizeTable, alignment: int) -> None:
        self._sizes, self._alignment = sizes, alignment
        self.words: list[plain.SizeRef] = []
        self._offsets: dict[tuple[int, ...], int] = {}

    def block(self, numbers: Sequence[Dim]) -> tuple[int, int]:
        """The offset and the size, in bytes, of a kernel's sizes."""
        if not numbers:
            return 0, 0
        return self._place(numbers, self._alignment // 4), 4 * VECTOR * math.ceil(len(numbers) / VECTOR)

    def workgroups(self, counts: tuple[Dim, Dim]) -> tuple[int, int] | int:
        if any(map(is_symbolic, counts)):
            return self._place([*counts, 1], VECTOR)
        return int(counts[0]), int(counts[1])

    def _place(self, numbers: Sequence[Dim], boundary: int) -> int:
        references, zero = self._sizes.all(numbers), self._sizes.one(0)
        if (key := (*references, boundary)) not in self._offsets:
            self.words += [zero] * (-len(self.words) % boundary)
            self._offsets[key] = 4 * len(self.words)
            self.words += [*references, *[zero] * (-len(numbers) % VECTOR)]
        return self._offsets[key]


class _Tensors:
    """The numbers of a trace's storages: inputs, outputs, scratch, and then weights."""

    def __init__(self, trace: Trace, dispatches: Sequence[KernelCall]) -> None:
        self._spans: dict[Storage, tuple[int, int]] = {}
        for position, dispatch in enumerate(dispatches):
            for binding in dispatch.bindings:
                if isinstance(binding, tuple):
                    storage = binding[0].donor or binding[0]
                    self._spans[storage] = self._spans.get(storage, (position,))[0], position
        donors = {storage.donor for storage in trace.outputs}
        self.inputs = {each: value for each, value in trace.inputs.items() if each in self._spans or each in donors}
        outputs = [storage for storage in trace.outputs if not storage.donor]
        scratch = [each for each in self._spans if not (each.weight or each in trace.inputs or each in trace.outputs)]
        self._slots = {storage: number for number, storage in enumerate([*self.inputs, *outputs, *scratch])}
        weights = dict.fromkeys(storage.weight for storage in self._spans if storage.weight)
        self.weights = {weight: number for number, weight in enumerate(weights, len(self._slots))}

    def number(self, storage: Storage) -> int:
        return self.weights[storage.weight] if storage.weight else self._slots[storage.donor or storage]

    def bindings(self, dispatch: KernelCall) -> tuple[plain.Binding, ...]:
        bindings = []
        for binding, region in zip(dispatch.bindings, dispatch.kernel.bindings):
            if isinstance(binding, tuple):
                bindings.append(plain.Binding(self.number(binding[0]), binding[1], region.written))
            else:
                bindings.append(plain.Binding(plain.STATUS if binding == "status" else plain.PARAMETERS, 0, False))
        return tuple(bindings)

    def slots(self, sizes: _SizeTable) -> tuple[plain.Slot, ...]:
        return tuple(
            plain.Slot(each.type.name, sizes.one(each.bytes), *self._spans.get(each, (0, 0)), self._describe(each))
            for each in self._slots
        )

    def _describe(self, storage: Storage) -> str:
        if storage in self.inputs:
            return f"input {self.inputs[storage].name!r}"
        origin = storage.writers[0].origin if storage.writers else None
        return str(origin) if origin else "an empty tensor"


def _work(dispatches: Iterable[KernelCall]) -> list[Dim]:
    """Three numbers for each dispatch, for the watchdog and the profiler."""
    numbers: list[Dim] = []
    statements: dict[int, int] = {}
    for dispatch in dispatches:
        kernel, operations = dispatch.kernel, dispatch.flops
        if not (is_symbolic(operations) or operations):  # Fused work may be long, and yet touch little memory.
            if id(kernel) not in statements:
                statements[id(kernel)] = _statements(kernel.body)
            threads = dispatch.workgroups[0] * dispatch.workgroups[1] * kernel.workgroup_size
            operations = threads * statements[id(kernel)]
        bound = {binding[0]: None for binding in dispatch.bindings if isinstance(binding, tuple)}
        numbers += [operations, sum(storage.bytes for storage in bound), dispatch.flops]
    return numbers


def _statements(block: list[Op]) -> int:
    """Those that one thread runs. A loop of unknown length counts once."""
    total = len(block)
    for op in [op for op in block if op.body]:
        is_counted = op.code is Opcode.LOOP and op.args[0].code is Opcode.CONSTANT and op.args[0].attr < LIMIT
        total += _statements(op.body or []) * (op.args[0].attr if is_counted else 1)
    return total
