"""Matrix tiles: float16 products with float32 sums, computed by a whole subgroup at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, Literal

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Op, Region, current
from anygpu_shaders.ir.types import F16, F32, I32, U32, TileType

from .control import barrier, thread_id
from .conversions import pack
from .index import Index, as_index
from .memory import Memory, scratch
from .values import Value, where

Use = Literal["a", "b", "c"]
USES: tuple[Use, ...] = ("a", "b", "c")
EXCHANGE_BYTES = 16 * 16 * 4  # The largest tile.


def tile_type(use: Use) -> TileType:
    shape = current().capabilities.tile
    assert shape is not None
    m, n, k = shape
    return TileType(use, *{"a": (m, k), "b": (k, n), "c": (m, n)}[use])


def lines_of(use: Use) -> tuple[int, int]:
    """How many lines a tile has, and their length. A line is a row, but in the right factor a column."""
    type = tile_type(use)
    return (type.columns, type.rows) if use == "b" else (type.rows, type.columns)


def positions(use: Use = "c") -> list[tuple[Index, Index]]:
    """The line, and the place in it, of each element that this thread holds. Four neighbouring lanes share a line."""
    (lines, length), width = lines_of(use), current().capabilities.subgroup_size
    line, pair = divmod(thread_id() % width, 4)
    return [
        (line + down, pair * 2 + across + lane)
        for down in range(0, lines, width // 4)
        for across in range(0, length, 8)
        for lane in range(2)
    ]


def load_tile(use: Use, memory: Memory, start: Any, stride: int, by_columns: bool = False) -> Op:
    """Load from shared memory. `start` and `stride` count elements, and must be whole 16-byte vectors."""
    each = 16 // memory.type.bytes
    attr = (memory.regions[0], stride // each, by_columns)
    return current().append(Opcode.TILE_LOAD, tile_type(use), (as_index(start) // each).op, attr=attr)


def multiply_tiles(a: Op, b: Op, c: Op) -> Op:
    return current().append(Opcode.TILE_MULTIPLY, c.type, a, b, c)


def zero_tile() -> Op:
    return current().pure(Opcode.TILE_ZERO, tile_type("c"))


def elements_of(tile: Op) -> list[Value]:
    """This thread's elements of a sum, in the order of `positions`."""
    builder, places = current(), positions()
    if builder.capabilities.tile_layout_known:
        return [Value(builder.pure(Opcode.TILE_ELEMENT, F32, tile, attr=i)) for i in range(len(places))]
    memory, start = _exchange("c")
    barrier(subgroup=True)
    builder.append(Opcode.TILE_STORE, None, (start // 4).op, tile, attr=(memory.regions[0], tile.type.columns // 4))
    barrier(subgroup=True)
    return [memory[start + row * tile.type.columns + column] for row, column in places]


def tile_of(use: Use, elements: Sequence[Value]) -> Op:
    """A tile from this thread's elements of it, in the order of `positions`."""
    builder = current()
    if not builder.capabilities.tile_layout_known:
        return _through_memory(use, elements)
    code, parts = (Opcode.TILE_MAKE, elements) if use == "c" else (Opcode.TILE_PACK, pack(elements, F16))
    return builder.pure(code, tile_type(use), *(part.op for part in parts))


def _through_memory(use: Use, elements: Sequence[Value]) -> Op:
    (memory, start), length = _exchange(use), lines_of(use)[1]
    barrier(subgroup=True)
    memory.store((start + line * length + place, each) for (line, place), each in zip(positions(use), elements))
    barrier(subgroup=True)
    return load_tile(use, memory, start, length, by_columns=use == "b")


def gather_neighbours(values: Sequence[Value]) -> list[Value]:
    """Four lanes that each hold a pair from four runs of 8 columns swap them, so that each holds one whole run."""
    values = list(values)
    for distance in (1, 2):
        is_upper = thread_id() // distance % 2 > 0
        for low in (position for position in range(8) if not position & 2 * distance):
            high = low + 2 * distance
            sent = where(is_upper, values[low], values[high]).bitcast(U32)
            received = Value(current().append(Opcode.SHUFFLE, U32, sent.op, attr=distance)).bitcast(F32)
            values[low], values[high] = where(is_upper, received, values[low]), where(is_upper, values[high], received)
    return values


def _exchange(use: Use) -> tuple[Memory, Index]:
    """Shared memory for one tile of each subgroup, for devices that hide which lane holds what."""
    builder = current()
    width = builder.capabilities.subgroup_size
    memory, subgroup = scratch("tile", F32, builder.workgroup_size // width * EXCHANGE_BYTES // 4), thread_id() // width
    memory = memory.as_type(F32 if use == "c" else F16)
    return memory, subgroup * (EXCHANGE_BYTES // memory.type.bytes)


def layout_probe(verdicts: Memory) -> None:
    """A kernel for one subgroup: each lane writes 1 if it holds what `positions` says, in every kind of tile."""
    numbered = {use: [(line * 16 + place).to(F32) for line, place in positions(use)] for use in USES}
    loaded = {use: _through_memory(use, numbered[use]) for use in USES}
    a, b = (tile_of(use, numbered[use]) for use in USES[:2])
    expected = elements_of(multiply_tiles(loaded["a"], loaded["b"], zero_tile()))
    # A factor's elements cannot be read on every device, but a product shows them. Each is tried alone.
    found = [
        *elements_of(multiply_tiles(a, loaded["b"], zero_tile())),
        *elements_of(multiply_tiles(loaded["a"], b, zero_tile())),
    ]
    pairs = [*zip(found, expected * 2), *zip(elements_of(loaded["c"]), numbered["c"])]
    verdicts[thread_id()] = reduce(and_, (ours == right for ours, right in pairs)).to(I32)


class TileArray:
    """Tiles that change in a loop."""

    def __init__(self, use: Use, length: int) -> None:
        self.type = tile_type(use)
        self.region = Region("private", length, self.type)

    def __getitem__(self, index: Any) -> Op:
        return current().append(Opcode.READ, self.type, as_index(index).op, attr=(self.region,))

    def __setitem__(self, index: Any, tile: Op) -> None:
        current().append(Opcode.ASSIGN, None, as_index(index).op, tile, attr=(self.region,))
