"""A kernel's memory in SPIR-V: its variables, and pointers into them."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import Any

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Kernel, Op, Region
from anygpu_shaders.ir.types import I32, I64, U8, U16, U32, Words

from .function import Function
from .module import Capability, Code, Decoration, Storage

UNITS = {1: U8, 2: U16, 4: U32, 8: Words(2), 16: Words(4)}
STORAGES = {"buffer": Storage.StorageBuffer, "parameters": Storage.Uniform, "shared": Storage.Workgroup}
ALIGNED, NON_PRIVATE_POINTER = 0x2, 0x20
FARTHEST_OFFSET = 1 << 24  # Taking less than this from a slot of a word or more cannot overflow.


def _parted(slot: Op) -> tuple[Op, int]:
    """A slot as the sum of a value and a constant."""
    last = slot.args[-1] if slot.code is Opcode.INDEX_ADD else None
    if last and last.code is Opcode.CONSTANT and abs(last.attr) < FARTHEST_OFFSET:
        return slot.args[0], last.attr
    return slot, 0


class Pointers:
    """Makes pointers into a kernel's regions, and declares each region when it is first used."""

    def __init__(self, function: Function, kernel: Kernel) -> None:
        self.function, self.module, self.kernel = function, function.module, kernel
        self._declared: dict[Hashable, int] = {}

    def to(self, region: Region, size: int, slot: Op) -> list[int]:
        """Pointers to a slot of `size` bytes. Memory declared as 16-byte vectors gives smaller slots word by word."""
        if self._has_address(region):
            return [self._by_address(region, size, slot)]
        make, uint, number = self.function.make, self.function.uint, self.function.id_of(slot)
        storage = STORAGES[region.space]
        path = [self._variable(region, size), uint(0)]
        if region.space == "buffer" or size == 16:
            return [self._chain(storage, UNITS[size], *path, number)]
        words = size // 4
        # Drivers do not see that slots whole vectors apart share their arithmetic, so the distance is added last.
        base, offset = _parted(slot)
        vectors, rest = divmod(offset, 4 // words)
        number = make(Code.IAdd, U32, self.function.id_of(base), uint(rest)) if rest else self.function.id_of(base)
        vector = make(Code.ShiftRightArithmetic, I32, number, uint(3 - words))
        vector = make(Code.IAdd, I32, vector, self.module.constant(I32, vectors))
        first = make(Code.BitwiseAnd, U32, make(Code.IMul, U32, number, uint(words)), uint(3))
        lanes = [first] + [make(Code.BitwiseOr, U32, first, uint(1))] * (words - 1)
        return [self._chain(storage, U32, *path, vector, lane) for lane in lanes]

    def private(self, region: Region, index: int) -> int:
        return self._chain(Storage.Function, region.type, self._variable(region, 0), index)

    def access(self, region: Region, size: int) -> list[int]:
        """Memory operands. Cooperative matrices need the Vulkan memory model, which declares sharing."""
        if self._has_address(region):
            return [ALIGNED, size]
        return [NON_PRIVATE_POINTER] if self.kernel.uses_matrices and region.space == "shared" else []

    def _chain(self, storage: Storage, type: Any, *path: int) -> int:
        return self.function.make(Code.AccessChain, self.module.pointer(storage, self.module.type(type)), *path)

    def _buffer_type(self, region: Region, size: int, *decorations: Decoration) -> int:
        if region.is_constant:
            decorations = (Decoration.NonWritable, *decorations)
        return self.module.block(UNITS[size], size, None, *decorations)

    # Variables

    def _variable(self, region: Region, size: int) -> int:
        """A buffer is declared again for each size in which it is accessed."""
        key = (region, size if region.space == "buffer" else 0)
        if key not in self._declared:
            self._declared[key] = self._declare(region, size)
        return self._declared[key]

    def _declare(self, region: Region, size: int) -> int:
        module, name = self.module, f"{region.space}{self.kernel.regions.index(region)}"
        if region.space in ("private", "shared"):
            length = self.function.uint(region.length)
            array = module.declare(Code.TypeArray, module.type(region.type or Words(4)), length)
            if region.space == "shared":  # Outside a struct, Mesa drops its unread lanes, but not the stores to those.
                return module.variable(Storage.Workgroup, module.declare(Code.TypeStruct, array), name)
            return module.variable(Storage.Function, array, name, self.function.locals)
        if region.space == "parameters":
            id = module.variable(Storage.Uniform, module.block(Words(4), 16, region.length), name)
        else:  # Restrict lets the driver start an epilogue's loads before its stores.
            id = module.variable(Storage.StorageBuffer, self._buffer_type(region, size), name)
            module.decorate(id, Decoration.Aliased if region.is_aliased else Decoration.Restrict)
        module.decorate(id, Decoration.DescriptorSet, 0)
        module.decorate(id, Decoration.Binding, self.kernel.bindings.index(region))
        return id

    # Addresses

    def _has_address(self, region: Region) -> bool:
        return region.space == "buffer" and self.kernel.capabilities.buffer_addresses

    @cached_property
    def _addresses(self) -> int:
        self.module.capabilities.add(Capability.PhysicalStorageBufferAddresses)
        return self.module.variable(Storage.PushConstant, self.module.block(I64, 8, len(self.kernel.bindings)), "at")

    def _by_address(self, region: Region, size: int, slot: Op) -> int:
        """A slot's constant part is added in 64 bits, so that neighbouring accesses share one address register."""
        module, function, make = self.module, self.function, self.function.make
        slot, offset = _parted(slot) if size >= 4 else (slot, 0)
        zero, binding = function.uint(0), function.uint(self.kernel.bindings.index(region))
        start = make(Code.Load, I64, self._chain(Storage.PushConstant, I64, self._addresses, zero, binding))
        distance = make(Code.IMul, I64, make(Code.SConvert, I64, function.id_of(slot)), module.constant(I64, size))
        address = make(Code.IAdd, I64, make(Code.IAdd, I64, start, distance), module.constant(I64, offset * size))
        if (region, size) not in self._declared:
            decorations = [] if region.is_aliased else [Decoration.Restrict]
            block = self._buffer_type(region, size, *decorations)
            self._declared[region, size] = module.pointer(Storage.PhysicalStorageBuffer, block)
        pointer = make(Code.ConvertUToPtr, self._declared[region, size], address)
        return self._chain(Storage.PhysicalStorageBuffer, UNITS[size], pointer, zero, zero)
