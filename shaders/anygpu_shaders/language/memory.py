"""Typed access to buffers and shared memory.

Kernels read one element at a time. An address with a known alignment is served from a 16-byte load,
which its neighbours then share, so vector accesses need no code of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Op, Region, current
from anygpu_shaders.ir.types import U32, Scalar, Words

from .control import Variable, active, break_if, loop, masked, when
from .conversions import pack, unpack
from .index import LIMIT, Index, as_index
from .values import Value, as_value, constant

VECTOR_BYTES = 16


class Memory:
    """Elements of one type. Memory is padded to 16 bytes, so a vector never runs past its end.

    A buffer larger than one binding is bound as several windows of `window_bytes` each.
    """

    def __init__(self, type: Scalar, regions: Sequence[Region], window_bytes: int = 0) -> None:
        self.type, self.regions, self.window_bytes = type, regions, window_bytes

    def as_type(self, type: Scalar) -> Memory:
        return Memory(type, self.regions, self.window_bytes)

    def __getitem__(self, position: Any) -> Value:
        index, width = as_index(position), self.type.bytes
        size = max(math.gcd(index.step * width, VECTOR_BYTES), 4)
        slot, element = divmod(index, size // width)
        word, inside = divmod(element, 4 // width) if width < 8 else (element * 2, Index())
        return unpack(self._load(slot, size)[word.offset :], inside, self.type)

    def __setitem__(self, position: Any, value: Any) -> None:
        self.store([(position, value)])

    def store(self, elements: Iterable[tuple[Any, Any]]) -> None:
        """Store (position, value) pairs, as vectors where they are neighbours."""
        runs: dict[Hashable, dict[int, Value]] = {}
        for position, value in elements:
            index = as_index(position)
            runs.setdefault(index.terms, {})[index.offset] = as_value(value, self.type)
        for terms, run in runs.items():
            base = Index(terms)  # type: ignore[arg-type]
            while run:
                start, count = min(run), VECTOR_BYTES // self.type.bytes
                while base.step % count or start % count or any(start + i not in run for i in range(count)):
                    count //= 2
                words = pack([run.pop(start + i) for i in range(count)], self.type)
                self._store((base + start) // count, count * self.type.bytes, words)

    def update(self, position: Any, change: Callable[[Value], Value]) -> None:
        """Atomically replace an element of at most 32 bits by change(element)."""
        if self.type.bits > 32:
            raise TypeError("atomic updates take elements of at most 32 bits")
        slot, element = divmod(as_index(position), 32 // self.type.bits)
        shift = (element * self.type.bits).to(U32)
        keep = ~(constant((1 << self.type.bits) - 1, U32) << shift)
        for region, place, here in self._windows(slot, 4):
            with when(active() & here):
                seen = Variable(self._atomic("or", region, place, constant(0, U32)))
                for _ in loop(LIMIT):
                    old = seen.value
                    (new,) = pack([change(unpack([old], element, self.type))], self.type)
                    seen.value = self._atomic("exchange_if", region, place, old, old & keep | new << shift)
                    break_if(seen.value == old)

    def exchange(self, position: Any, value: Value, if_larger: bool = False) -> Value:
        """Atomically replace a 32-bit element, and return what it held. `if_larger` compares without sign."""
        old = Variable(constant(0, U32))
        for region, place, here in self._windows(as_index(position), 4):
            with when(active() & here):
                old.value = self._atomic("max" if if_larger else "exchange", region, place, value.bitcast(U32))
        return old.value.bitcast(self.type)

    def _windows(self, slot: Index, size: int) -> list[tuple[Region, Index, Value | bool]]:
        """Each window's region, the slot's place in it, and whether the slot lies there."""
        if len(self.regions) == 1:
            return [(self.regions[0], slot, True)]
        window, place = divmod(slot, self.window_bytes // size)
        return [(region, place, window == number) for number, region in enumerate(self.regions)]

    def _load(self, slot: Index, size: int) -> list[Value]:
        builder = current()
        key = (self.regions[0], builder.epoch if self.regions[0].written else 0, slot.key, size, builder.mask)
        return builder.remember(key, lambda: self._load_windows(slot, size))

    def _load_windows(self, slot: Index, size: int) -> list[Value]:
        builder, found = current(), None
        for region, place, here in self._windows(slot, size):
            region.loaded, region.paced = True, region.paced or builder.paced
            with masked(here):
                mask = [] if builder.mask is None else [builder.mask]
            if mask and mask[0].code is Opcode.CONSTANT:
                words = [constant(0, U32)] * (size // 4)
            else:
                attr = (region, builder.epoch if region.written else 0)
                words = _words(builder.pure(Opcode.LOAD, _word_type(size), place.op, *mask, attr=attr))
            found = words if found is None else [a | b for a, b in zip(found, words)]
        assert found is not None
        return found

    def _store(self, slot: Index, size: int, words: list[Value]) -> None:
        builder = current()
        for region, place, here in self._windows(slot, size):
            region.written = True
            region.store_sizes.add(size)
            with when(active() & here):
                if size >= 4 or (builder.capabilities.narrow_stores and region.space == "buffer"):
                    builder.append(Opcode.STORE, None, place.op, *(word.op for word in words), attr=(region, size))
                else:
                    word, part = divmod(place, 4 // size)
                    shift = (part * (8 * size)).to(U32)
                    self._atomic("and", region, word, ~(constant((1 << 8 * size) - 1, U32) << shift))
                    self._atomic("or", region, word, words[0] << shift)
        builder.epoch += 1

    @staticmethod
    def _atomic(operation: str, region: Region, word: Index, *operands: Value) -> Value:
        region.written = region.loaded = True
        current().epoch += 1
        arguments = (operand.op for operand in operands)
        return Value(current().append(Opcode.ATOMIC, U32, word.op, *arguments, attr=(region, operation)))


def _word_type(size: int) -> Scalar | Words:
    return U32 if size == 4 else Words(size // 4)


def _words(loaded: Op) -> list[Value]:
    if loaded.type is U32:
        return [Value(loaded)]
    return [Value(current().pure(Opcode.LANE, U32, loaded, attr=lane)) for lane in range(loaded.type.count)]


def shared(type: Scalar, length: int) -> Memory:
    """Memory that one workgroup shares. Store narrow types in whole words: lone ones cost two atomics."""
    region = Region("shared", -(-length * type.bytes // VECTOR_BYTES), written=True)
    current().lasting.setdefault(shared, region)
    return Memory(type, [region])


def spent(type: Scalar, length: int) -> Memory:
    """Shared memory for after a kernel's last barrier. It is some that the kernel has finished with, if it has any."""
    region = current().lasting.get(shared)
    is_enough = region and region.length * VECTOR_BYTES >= length * type.bytes
    return Memory(type, [region]) if region and is_enough else shared(type, length)


def scratch(purpose: str, type: Scalar, length: int) -> Memory:
    """Shared memory that every caller with the same arguments takes turns to use."""
    return current().lasting.setdefault((purpose, type, length), shared(type, length))
