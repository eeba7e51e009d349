"""Geometries: how the elements of a pointwise or reducing kernel are mapped to threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anygpu_graph.symbolic.sizes import (
    Dim,
    Shape,
    capped_bound,
    ceil_div,
    divides,
    key_of,
    power_of_two_above,
    product,
    same,
    typical,
)
from anygpu_kernels.context import capabilities
from anygpu_kernels.tensor.layout import Indices, Layout
from anygpu_kernels.tensor.lazy import Tiling
from anygpu_kernels.tensor.steps import Reduction
from anygpu_shaders.language import Index, Value, unravel

from .groups import FusionGroup

MOST_IN_REGISTERS = 64  # Elements that a thread keeps between the passes over a row.
LONG_ROW = 1 << 15  # From this length on, every geometry gives a row the largest workgroup.
THREADS_PER_UNIT = 512  # With fewer threads than this on each compute unit, latency shows.
Counts = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Geometry:
    """How a kernel's rows are mapped to threads. A thread takes neighbouring rows, or else a cell of them."""

    threads: int  # In a workgroup.
    lanes: int = 1  # Neighbouring rows that a thread takes together.
    repeat: int = 1  # How many times it does that.
    cell: Counts = ()  # Elements in a thread, by axis.
    block: Counts = ()  # Threads in a workgroup, by axis.
    row_threads: int = 1  # The size of a reduction group: the threads that share one row.
    row_lanes: int = 1  # Neighbouring elements that a thread takes from its row.


class Space:
    """A kernel's index space, as rows along its reduced axes. With no reduction, each element is a row."""

    def __init__(self, group: FusionGroup) -> None:
        self.group, self.shape = group, group.shape
        reduction = next((stage.step for stage in group.stages if isinstance(stage.step, Reduction)), None)
        written = [s.step.targets[0] for s in group.stages if not s.remap and s.step.targets[0].storage in group.kept]
        leader = reduction.reads[0].layout if reduction else (written or group.stages[0].step.targets)[0].layout
        order = [axis for axis in leader.order if not same(self.shape[axis], 1)]
        self.kept = [axis for axis in order if axis not in group.axes]
        self.reduced = [axis for axis in order if axis in group.axes]
        self.along_memory = bool(self.reduced) and order[-1] in self.reduced
        self.inner_run = product(self.shape[axis] for axis in itertools.takewhile(group.axes.__contains__, order[::-1]))
        self.rows, self.length = (product(self.shape[axis] for axis in axes) for axes in (self.kept, self.reduced))
        self.reads = [
            (storage, layout)
            for stage in group.stages
            for storage, layout in stage.footprint.reads.items()
            if not stage.remap and not group.producer(storage)
        ]
        streamed = [storage for storage, layout in self.reads if layout and not layout.is_broadcast]
        types = [storage.type for storage in (*group.kept, *streamed)]
        self.vector = min(16 // min((type.bytes for type in types), default=4), 8)

    @property
    def key(self) -> str:
        """The name under which the tuner keeps its choice of geometry."""
        steps = [f"{type(stage.step).__name__}{stage.step.reads[0].cost}" for stage in self.group.stages]
        sizes = [typical(size) for size in self.shape]
        static = [isinstance(part, int) for part in key_of(self.shape)]
        return f"sweep {steps} {sizes} {static} {self.kept} {self.reduced} {self.vector} {len(self.reads)}"

    # Choosing

    def candidates(self) -> list[Geometry]:
        """Geometries to try, the most promising first."""
        threads = min(256, capabilities().workgroup_size)
        tilings = self.group.stages[0].step.reads[0].tilings or self._transposing()
        if tilings and not self.along_memory:
            return [self._with_reduction_groups(self._tiled(tiling, threads)) for tiling in tilings]
        if self.along_memory:
            shares_lines = tilings and not tilings[0].workgroup and set(tilings[0].thread) <= set(self.kept)
            return self._along_memory(threads, tuple(tilings[0].thread.items()) if shares_lines else ())
        spare = typical(self.rows) * (min(typical(self.length), 32)) // _full_device()
        lanes = _widest(self.rows, min(self.vector, max(spare, 1, 0 if self.reduced else self.vector // 4)))
        if self.reduced:
            widths = [lanes, 1, _widest(self.rows, 2)]
            return [self._with_reduction_groups(Geometry(threads, lanes), more) for more in (1, 2) for lanes in widths]
        repeat = 1 if spare < 4 * lanes else max(4 // lanes, 1)
        return [Geometry(size, lanes, repeat * more) for more in (1, 2, 4) for size in (threads, threads // 2)]

    def _transposing(self) -> list[Tiling]:
        """Where the data is read along one axis and written along another, threads transpose small cells."""
        large = [layout for _, layout in self.reads if layout and not layout.is_broadcast]
        if self.reduced or not large or not self.kept or typical(self.rows) < 4096:
            return []
        read, written = _inner_axis(large[0]), self.kept[-1]
        if any(_inner_axis(layout) == written for layout in large):
            return []
        return [Tiling({read: 4, written: self.vector}, {read: 16, written: 8})]

    def _tiled(self, tiling: Tiling, threads: int) -> Geometry:
        """The geometry nearest to an operator's tiling that fits these sizes and the device."""
        cell = {axis: _fitted(self.shape[axis], count) for axis, count in tiling.thread.items() if axis in self.kept}
        if self.reduced:
            cell = {axis: count for axis, count in cell.items() if axis == self.kept[-1]}
        block = {axis: count for axis, count in tiling.workgroup.items() if axis in self.kept}
        wanted = min(math.prod(block.values()), capabilities().workgroup_size)
        for axis in block:
            block[axis] = min(block[axis], _power_above(typical(self.shape[axis]) / cell.get(axis, 1)))
        for axis in block:  # Small axes leave threads for the others.
            while math.prod(block.values()) < wanted and block[axis] * cell.get(axis, 1) < typical(self.shape[axis]):
                block[axis] *= 2
        while math.prod(block.values()) > wanted:
            block[max(block, key=block.__getitem__)] //= 2
        if math.prod(block.values()) < 64 or (
            self.reduced and capped_bound(self.length, MOST_IN_REGISTERS + 1) > MOST_IN_REGISTERS
        ):
            return Geometry(threads, cell=tuple(cell.items()))
        return Geometry(math.prod(block.values()), cell=tuple(cell.items()), block=tuple(block.items()))

    def _with_reduction_groups(self, geometry: Geometry, more: int = 1) -> Geometry:
        """Share rows that run across memory until the device is full and a row fits in registers."""
        if geometry.block or not self.reduced:
            return geometry
        held = geometry.lanes * math.prod(count for _, count in geometry.cell)
        row_threads = max(
            _power_above(_full_device() * held / typical(self.rows)),
            _power_above(typical(self.length) * held / MOST_IN_REGISTERS),
        )
        side_by_side = min(8, _power_above(typical(self.rows) / held))
        most = min(geometry.threads // side_by_side, _power_above(typical(self.length) / 4))
        return replace(geometry, row_threads=min(row_threads * more, most))

    def _along_memory(self, threads: int, cell: Counts) -> list[Geometry]:
        """Geometries for contiguous rows: a reduction group reads each with coalesced vectors."""
        lanes = _widest(self.inner_run, self.vector)
        vectors = capped_bound(self.length, LONG_ROW) / lanes
        together = math.prod(count for _, count in cell)
        row_threads = _power_above(vectors * lanes / (64 if cell else 16))  # A cell has more sums to combine.
        while row_threads < min(vectors, 8) or (
            row_threads < vectors / 2 and self._leaves_idle(row_threads / together)
        ):
            row_threads *= 2
        most = min(1024, capabilities().workgroup_size)
        sizes = [min(max(size, 1), most) for size in (row_threads, row_threads * 2, row_threads // 2)]
        return [Geometry(max(size, threads // 2), cell=cell, row_threads=size, row_lanes=lanes) for size in sizes]

    def _leaves_idle(self, row_threads: float) -> bool:
        return typical(self.rows) * row_threads < _full_device()

    # Using

    def workgroup_count(self, geometry: Geometry) -> Dim:
        slots = geometry.threads // geometry.row_threads
        if geometry.block:
            return product(self._cells(geometry))
        if geometry.cell:
            return ceil_div(product(self._cells(geometry)), slots)
        return ceil_div(self.rows, slots * geometry.lanes * geometry.repeat)

    def _cells(self, geometry: Geometry) -> Shape:
        """How many cells, or blocks of cells, there are along each kept axis."""
        cell, block = dict(geometry.cell), dict(geometry.block)
        return tuple(ceil_div(self.shape[axis], cell.get(axis, 1) * block.get(axis, 1)) for axis in self.kept)

    def thread_rows(self, geometry: Geometry, workgroup: Index, slot: Index) -> Iterator[tuple[Indices, Value | bool]]:
        """The indices of each of a thread's rows, and whether the row exists."""
        slots, sizes = geometry.threads // geometry.row_threads, [self.shape[axis] for axis in self.kept]
        if not geometry.cell and not geometry.block:
            for iteration in range(geometry.repeat):
                first = ((workgroup * geometry.repeat + iteration) * slots + slot) * geometry.lanes
                for lane in range(geometry.lanes):
                    yield self.placed((), self.kept, unravel(first + lane, sizes)), first < self.rows
            return
        cells = self._cells(geometry)
        cell, block = ([dict(counts).get(axis, 1) for axis in self.kept] for counts in (geometry.cell, geometry.block))
        exists: Value | bool = True
        if geometry.block:
            corner = [a * n + b for a, n, b in zip(unravel(workgroup, cells), block, unravel(slot, block))]
        else:
            corner = list(unravel(workgroup * slots + slot, cells))
            exists = workgroup * slots + slot < product(cells)
        for offsets in itertools.product(*map(range, cell)):
            indices, inside = [c * n + o for c, n, o in zip(corner, cell, offsets)], exists
            for index, size, count, threads in zip(indices, sizes, cell, block):
                inside = inside if divides(count * threads, size) else (index < size) & inside
            yield self.placed((), self.kept, indices), inside

    def placed(self, base: Indices, axes: list[int], indices: Indices | list[Index]) -> Indices:
        """`base`, or zeros, with these indices at these axes."""
        found = dict(zip(axes, indices))
        return tuple(found.get(axis, base[axis] if base else Index()) for axis in range(len(self.shape)))


def _full_device() -> int:
    return capabilities().compute_units * THREADS_PER_UNIT


def _power_above(number: float) -> int:
    return power_of_two_above(math.ceil(number))


def _widest(size: Dim, most: int) -> int:
    """The largest power of two, up to `most`, that always divides the size."""
    return max(lanes for lanes in (1, 2, 4, 8) if lanes <= most and divides(lanes, size))


def _fitted(size: Dim, count: int) -> int:
    return min(size, count) if isinstance(size, int) else count


def _inner_axis(layout: Layout) -> int:
    return layout.order[-1] if layout.order else 0
