"""Collectives: work that the threads of a workgroup do together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import current
from anygpu_shaders.ir.types import BOOL, U32

from .control import barrier, thread_id
from .conversions import pack, unpack
from .index import Index
from .memory import scratch
from .values import Value

RADIX = 8  # Partial results that a thread reads from shared memory between two barriers.


def combine_across(
    values: Sequence[Value], combine: Callable[[Value, Value], Value], size: int, spacing: int = 1
) -> list[Value]:
    """Combine each value over a reduction group: `size` threads whose ids lie `spacing` apart. All get the results.

    `size` and `spacing` are powers of two. Every thread of the workgroup must get here, unmasked.
    """
    builder, results = current(), list(values)
    width = builder.capabilities.subgroup_size
    while size > 1 and spacing < width and builder.workgroup_size % width == 0:
        results = [combine(value, shuffle(value, spacing)) for value in results]
        size, spacing = size // 2, spacing * 2
    while size > 1:
        radix = min(size, RADIX)
        results = _combine_in_shared_memory(results, combine, radix, spacing)
        size, spacing = size // radix, spacing * radix
    return results


def shuffle(value: Value, distance: int) -> Value:
    """The value in the lane whose number is this lane's XOR `distance`."""
    words = [Value(current().append(Opcode.SHUFFLE, U32, word.op, attr=distance)) for word in pack([value], value.type)]
    return unpack(words, Index(), value.type)


def _combine_in_shared_memory(
    values: list[Value], combine: Callable[[Value, Value], Value], radix: int, spacing: int
) -> list[Value]:
    builder, thread, type = current(), thread_id(), values[0].type
    threads, stored = builder.workgroup_size, U32 if type is BOOL else type
    rows = max(1, min(len(values), builder.capabilities.shared_bytes // 4 // (threads * stored.bytes)))
    memory = scratch("combine", stored, rows * threads)
    first = thread // (spacing * radix) * (spacing * radix) + thread % spacing
    results = []
    for start in range(0, len(values), rows):
        batch = values[start : start + rows]
        barrier()
        memory.store((row * threads + thread, value.to(stored)) for row, value in enumerate(batch))
        barrier()
        for row in range(len(batch)):
            total = memory[row * threads + first].to(type)
            for partner in range(1, radix):
                total = combine(total, memory[row * threads + first + partner * spacing].to(type))
            results.append(total)
    return results
