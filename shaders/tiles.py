"""Matrix tiles: float16 products with float32 sums, computed by a whole subgroup at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, Literal

from .control import barrier, thread_id
from .index import Index, as_index
from .memory import Memory, scratch, shared
from .tree import Op, Region, current
from .types import F32, I32, U32, TileType
from .values import Value, where

Use = Literal["a", "b", "c"]


def tile_type(use: Use) -> TileType:
    shape = current().capabilities.tile
    assert shape is not None
    m, n, k = shape
    return TileType(use, *{"a": (m, k), "b": (k, n), "c": (m, n)}[use])


def positions() -> list[tuple[Index, Index]]:
    """The row and column of each element of a sum that this thread holds. Four neighbouring lanes share a row."""
    type, width = tile_type("c"), current().capabilities.subgroup_size
    row, pair = divmod(thread_id() % width, 4)
    return [
        (row + down, pair * 2 + across + lane)
        for down in range(0, type.rows, width // 4)
        for across in range(0, type.columns, 8)
        for lane in range(2)
    ]


def load_tile(use: Use, memory: Memory, start: Any, stride: int, by_columns: bool = False) -> Op:
    """Load from shared memory. `start` and `stride` count elements, and must be whole 16-byte vectors."""
    each = 16 // memory.type.bytes
    attr = (memory.regions[0], stride // each, by_columns)
    return current().append("tile_load", tile_type(use), (as_index(start) // each).op, attr=attr)


def multiply_tiles(a: Op, b: Op, c: Op) -> Op:
    return current().append("tile_multiply", c.type, a, b, c)


def zero_tile() -> Op:
    return current().pure("tile_zero", tile_type("c"))


def elements_of(tile: Op) -> list[Value]:
    """This thread's elements of a sum, in the order of `positions`."""
    builder, places = current(), positions()
    if builder.capabilities.tile_layout_known:
        return [Value(builder.pure("tile_element", F32, tile, attr=i)) for i in range(len(places))]
    memory, start = _exchange(tile.type)
    barrier(subgroup=True)
    builder.append("tile_store", None, (start // 4).op, tile, attr=(memory.regions[0], tile.type.columns // 4))
    barrier(subgroup=True)
    return [memory[start + row * tile.type.columns + column] for row, column in places]


def tile_of(elements: Sequence[Value]) -> Op:
    """The inverse of `elements_of`."""
    builder, type = current(), tile_type("c")
    if builder.capabilities.tile_layout_known:
        return builder.pure("tile_make", type, *(element.op for element in elements))
    memory, start = _exchange(type)
    barrier(subgroup=True)
    memory.store((start + row * type.columns + column, e) for (row, column), e in zip(positions(), elements))
    barrier(subgroup=True)
    return load_tile("c", memory, start, type.columns)


def gather_neighbours(values: Sequence[Value]) -> list[Value]:
    """Four lanes that each hold a pair from four runs of 8 columns swap them, so that each holds one whole run."""
    values = list(values)
    for distance in (1, 2):
        is_upper = thread_id() // distance % 2 > 0
        for low in (position for position in range(8) if not position & 2 * distance):
            high = low + 2 * distance
            sent = where(is_upper, values[low], values[high]).bitcast(U32)
            received = Value(current().append("shuffle", U32, sent.op, attr=distance)).bitcast(F32)
            values[low], values[high] = where(is_upper, received, values[low]), where(is_upper, values[high], received)
    return values


def _exchange(type: TileType) -> tuple[Memory, Index]:
    """Shared memory for one tile of each subgroup, for devices that hide which lane holds what."""
    builder = current()
    width, size = builder.capabilities.subgroup_size, type.rows * type.columns
    memory = scratch("tile", F32, builder.group_size // width * size)
    return memory, thread_id() // width * size


def layout_probe(verdicts: Memory) -> None:
    """A kernel for one subgroup: each lane writes 1 if it holds the elements that `positions` says."""
    type = tile_type("c")
    memory, places = shared(F32, type.rows * type.columns), [row * type.columns + column for row, column in positions()]
    memory.store((place, place.to(F32)) for place in places)
    barrier()
    held = elements_of(load_tile("c", memory, 0, type.columns))
    verdicts[thread_id()] = reduce(and_, (element == place.to(F32) for element, place in zip(held, places))).to(I32)


class TileArray:
    """Tiles that change in a loop."""

    def __init__(self, use: Use, length: int) -> None:
        self.type = tile_type(use)
        self.region = Region("private", length, self.type)

    def __getitem__(self, index: Any) -> Op:
        return current().append("read", self.type, as_index(index).op, attr=(self.region,))

    def __setitem__(self, index: Any, tile: Op) -> None:
        current().append("assign", None, as_index(index).op, tile, attr=(self.region,))
