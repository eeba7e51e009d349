"""Attention for a few queries, as in decoding. Workgroups share the keys, and a second kernel joins their results.

Neither the kernels nor their grids depend on the number of keys, so one recording serves a whole generation.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from anygpu_graph.symbolic.sizes import Dim, ceil_div, power_of_two_above, product, typical
from anygpu_kernels.context import capabilities, tuned
from anygpu_kernels.gemm.operands import result_width
from anygpu_kernels.tensor.access import current_kernel
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders import maths
from anygpu_shaders.language import (
    F32,
    Array,
    Index,
    Scalar,
    Value,
    Variable,
    as_index,
    barrier,
    combine_across,
    constant,
    fma,
    loop,
    masked,
    shared,
    thread_id,
    unravel,
    when,
    where,
)
from anygpu_shaders.language.conversions import pack, unpack

from .cache import Append
from .softmax import Attention, Softmax, finite_shift, larger, weigh

RUN = 8  # Neighbouring channels that a lane holds.
MOST_LANES = 32
MOST_RUNS = 4  # Of queries, and again of sums, in one lane.
WIDEST = RUN * MOST_LANES * MOST_RUNS
MOST_SLOTS = 64  # A thread holds something of each as it joins them. Only very narrow heads would have more.
MOST_SPLITS = 32
JOINING_LANES = 8
USUAL_TOKENS = 4  # Where their number may change.


@dataclass(frozen=True)
class Geometry:
    """A workgroup is `slots` sets of `lanes`. A set takes `keys` keys at a time, and keeps a softmax of its own."""

    slots: int
    lanes: int
    keys: int
    rows: int  # Queries that share each load of a key.
    splits: int

    @property
    def threads(self) -> int:
        return self.slots * self.lanes


def split_kv(attention: Attention, dtype: Scalar, append: Append | None = None) -> LazyTensor:
    """With `append`, the keys and values are its caches, and the kernel also writes the new rows there."""
    softmax, queries, width = attention.softmax, attention.queries, int(attention.values.shape[-1])
    *shared_heads, tokens = attention.rows
    heads = typical(product(attention.heads))
    rows = typical(product(shared_heads)) * (tokens if isinstance(tokens, int) else USUAL_TOKENS)
    widest = max(int(queries.shape[-1]), width)
    key = f"split-KV {heads} {rows} {queries.shape[-1]} {width} {attention.row_axes} {softmax.key} {bool(append)}"
    with tuned(key, candidates(heads, rows, widest)) as geometry:
        # For each query: every split's weighted sums, then their maxima, then their total weights.
        partial = blank((*queries.shape[:-1], geometry.splits * (width + 2)), F32)
        kernel = _Splits(attention, append, geometry)
        reads = [*append.new, append.starts] if append else [attention.keys, attention.values]
        launch(
            "decode_attention",
            [queries, *reads, softmax.scores],
            [partial, *(append.caches if append else ())],
            product(kernel.grid),
            geometry.threads,
            kernel.body,
            supplies={softmax.scores: [attention.product]},
        )
        return _joined(partial, softmax, geometry.splits, width, dtype)


def candidates(heads: int, rows: int, width: int) -> list[Geometry]:
    """The geometries to try, the most promising first."""
    device = capabilities()
    lanes = min(power_of_two_above(-(-width // RUN)), MOST_LANES)
    runs = -(-width // (lanes * RUN))

    def fitted(threads: int, keys: int, most_rows: int, workgroups: int) -> Geometry:
        threads = max(min(threads, device.workgroup_size, MOST_SLOTS * lanes), lanes)
        tiles = -(-rows // max(most_rows // runs, 1))
        geometry = Geometry(threads // lanes, lanes, max(keys // runs, 1), -(-rows // tiles), 1)
        while geometry.rows > 1 and 8 * threads * geometry.rows * runs * RUN > device.shared_bytes:
            geometry = replace(geometry, rows=geometry.rows // 2)
        wanted = -(-workgroups // (heads * -(-rows // geometry.rows)))
        return replace(geometry, splits=min(power_of_two_above(wanted), MOST_SPLITS))

    if not device.is_gpu:  # Software drivers compile slowly: keep the loop short.
        return [fitted(4 * lanes, 1, 2, 2 * heads)]
    units = device.compute_units
    return [fitted(256, 2, 2, units * 3 // 2), fitted(128, 4, 2, 3 * units), fitted(256, 2, MOST_RUNS, 3 * units)]


def _joined(partial: LazyTensor, softmax: Softmax, splits: int, width: int, dtype: Scalar) -> LazyTensor:
    """The second kernel. Up to `JOINING_LANES` lanes share the splits of a few channels, so that each loads little."""
    rank, lanes, run = partial.rank, min(splits, JOINING_LANES), math.gcd(width, 4)
    order = [0, rank - 2, *range(1, rank - 2), rank - 1] if rank > 3 else None  # Heads are joined next.
    result = blank((*partial.shape[:-1], width), dtype, order, result_width())
    shape, threads = (*partial.shape[:-1], width // run), min(128, capabilities().workgroup_size)

    def body(number: Index, write: Writer) -> None:
        wanted, lane = divmod(number * threads + thread_id(), lanes)
        *row, vector = unravel(wanted.clamp(0, product(shape) - 1), shape)
        own, channels = [lane + start for start in range(0, splits, lanes)], [vector * run + n for n in range(run)]
        maxima, totals = ([partial[(*row, split + splits * (width + n))] for split in own] for n in range(2))
        parts = [[partial[(*row, split * width + channel)] for split in own] for channel in channels]
        top, total, sums = _merged(maxima, totals, parts, lanes)
        elements = [((*row, channel), x) for channel, x in zip(channels, softmax.normalised(row, top, total, sums))]
        write(elements, [(wanted < product(shape)) & (lane < 1)] * run)

    workgroups = ceil_div(product(shape) * lanes, threads)
    launch("join_splits", [partial, softmax.sinks], [result], workgroups, threads, body, takes_epilogue=True)
    return result


def _merged(
    maxima: Sequence[Value], totals: Sequence[Value], sums: Sequence[Sequence[Value]], lanes: int = 1
) -> tuple[Value, Value, list[Value]]:
    """Join the softmaxes that `lanes` lanes hold: their maximum, their total weight, and each channel's sum."""
    (top,) = combine_across([functools.reduce(larger, maxima)], larger, lanes)
    factors = [maths.exp_nonpositive(maximum - finite_shift(top)) for maximum in maxima]
    total, *joined = combine_across([_dot(factors, each) for each in (totals, *sums)], Value.__add__, lanes)
    return top, total, joined


def _dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:]):
        total = fma(a, b, total)
    return total


@dataclass(eq=False)
class _Splits:
    """The first kernel. Splits take blocks of keys in turn, so that they stay even at any length."""

    attention: Attention
    append: Append | None
    geometry: Geometry

    @property
    def grid(self) -> list[Dim]:
        attention, geometry = self.attention, self.geometry
        return [product(attention.heads), geometry.splits, ceil_div(product(attention.rows), geometry.rows)]

    def body(self, number: Index, write: Writer, *write_caches: Writer) -> None:
        attention, geometry = self.attention, self.geometry
        head, split, tile = unravel(number, self.grid)
        place, count = unravel(head, attention.heads), product(attention.rows)
        # Rows beyond the last repeat it, and are never written.
        numbers = [(tile * geometry.rows + n).clamp(0, count - 1) for n in range(geometry.rows)]
        slot = _Slot(attention, geometry, [(*place, *unravel(n, attention.rows)) for n in numbers])
        begin, end = Index(), as_index(attention.keys.shape[-2])
        if band := attention.softmax.band:
            begin, end = band.span(place[0], Index(), as_index(attention.rows[-1] - 1), attention.keys.shape[-2])
        if self.append:
            end = self.append.start(place[0]).clamp(begin, attention.keys.shape[-2])
        self._take_cached(slot, split, begin, end)
        if self.append:
            self._take_new(slot, self.append, split, tile, write_caches)
        self._finish(slot, write, place, split, tile)

    def _take_cached(self, slot: _Slot, split: Index, begin: Index, end: Index) -> None:
        geometry, head = self.geometry, slot.rows[0][:-1]
        block = geometry.slots * geometry.keys
        stride = block * geometry.splits
        for iteration in loop(Index.of(Value((end - begin + stride - 1 - split * block).op), 0) // stride):
            first = begin + iteration * stride + split * block + slot.number
            wanted = [first + n * geometry.slots for n in range(geometry.keys)]
            keys = [Index.of(where(key < end, key, end - 1), 0) for key in wanted]
            loaded = [
                [slot.read(x, (*head, key)) for key in keys] for x in (self.attention.keys, self.attention.values)
            ]
            slot.add(keys, [key < end for key in wanted], *loaded)

    def _take_new(self, slot: _Slot, append: Append, split: Index, tile: Index, writers: Sequence[Writer]) -> None:
        """The last split has the fewest cached keys, so it takes the new ones. No thread reads them from the cache."""
        geometry, tokens, head = self.geometry, append.new[0].shape[2], slot.rows[0][:2]
        iterations = where(split < geometry.splits - 1, 0, as_index(ceil_div(tokens, geometry.slots)))
        for iteration in loop(Index.of(iterations, 0)):
            wanted = iteration * geometry.slots + slot.number
            token = wanted.clamp(0, tokens - 1)
            key = append.start(head[0]) + token
            new = [
                [_rounded(value, cache.storage_type) for value in slot.read(x, (*head, token))]
                for x, cache in zip(append.new, append.caches)
            ]
            slot.add([key], [wanted < tokens], new[:1], new[1:])
            for write, x, values in zip(writers, append.new, new):
                elements = [((*head, key, channel), value) for channel, value in zip(slot.channels(x), values)]
                for _, run in itertools.groupby(elements, lambda each: (each[0][-1] < x.shape[-1]).key):  # noqa: B023
                    together = list(run)
                    with masked((wanted < tokens) & (tile < 1) & (together[0][0][-1] < x.shape[-1])):
                        write(together)

    def _finish(self, slot: _Slot, write: Writer, place: Indices, split: Index, tile: Index) -> None:
        """Join the slots through shared memory, and write this split's part of each row."""
        attention, geometry = self.attention, self.geometry
        slots, width, pitch = geometry.slots, int(attention.values.shape[-1]), slot.held * geometry.lanes
        sums, statistics = shared(F32, geometry.rows * slots * pitch), shared(F32, 2 * geometry.rows * slots)
        for row in range(geometry.rows):
            start, channels = (slot.number + row * slots) * pitch, slot.channels(attention.values)
            sums.store((start + channel, slot.sums[row * slot.held + n]) for n, channel in enumerate(channels))
            with when(slot.lane < 1):
                statistics[2 * row * slots + slot.number] = slot.maxima[row].value
                statistics[(2 * row + 1) * slots + slot.number] = slot.totals[row].value
        barrier()
        for iteration in loop(-(-geometry.rows * width // geometry.threads), unroll=True):
            row, channel = divmod(iteration * geometry.threads + thread_id(), width)
            with when((row < geometry.rows) & (tile * geometry.rows + row < product(attention.rows))):
                maxima, totals = ([statistics[(2 * row + n) * slots + s] for s in range(slots)] for n in range(2))
                top, total, (value,) = _merged(
                    maxima, totals, [[sums[(row * slots + s) * pitch + channel] for s in range(slots)]]
                )
                indices = (*place, *unravel(tile * geometry.rows + row, attention.rows))
                write([((*indices, split * width + channel), value)])
                with when(channel < 1):
                    write([((*indices, geometry.splits * (width + n) + split), x) for n, x in enumerate((top, total))])


def _rounded(value: Value, type: Scalar) -> Value:
    """The value as it will read back from memory."""
    return unpack(pack([value], type), Index(), type)


class _Slot:
    """A set of lanes that share a key's channels, with its running softmax of each row."""

    def __init__(self, attention: Attention, geometry: Geometry, rows: Sequence[Indices]) -> None:
        self.attention, self.lanes, self.rows = attention, geometry.lanes, rows
        self.number, self.lane = divmod(thread_id(), geometry.lanes)
        self.queries = [self.read(attention.queries, row) for row in rows]
        self.held = len(self.channels(attention.values))
        self.sums = Array(F32, len(rows) * self.held, 0.0)
        self.maxima = [Variable(constant(-maths.INF, F32)) for _ in rows]
        self.totals = [Variable(constant(0, F32)) for _ in rows]

    def channels(self, x: LazyTensor) -> list[Index]:
        starts = range(0, int(x.shape[-1]), self.lanes * RUN)
        return [self.lane * RUN + start + n for start in starts for n in range(RUN)]

    def read(self, x: LazyTensor, row: Sequence[Index]) -> list[Value]:
        """This lane's channels of a row. Those beyond its end are zero."""
        values = []
        for channel in self.channels(x):
            with masked(inside := channel < x.shape[-1]):
                value = x[(*row, channel)].to(F32)
            values.append(value if x.storage else where(inside, value, 0))
        return values

    def add(
        self,
        positions: Sequence[Index],
        exist: Sequence[Value],
        keys: Sequence[Sequence[Value]],
        values: Sequence[Sequence[Value]],
    ) -> None:
        """Take some keys into each row's softmax. The model's own scaling and masking give their scores."""
        attention, supplied = self.attention, current_kernel().supplied
        parts = [_dot(query, key) for query in self.queries for key in keys]
        products = iter(combine_across(parts, Value.__add__, self.lanes))
        for number, row in enumerate(self.rows):
            scores = []
            for position, exists in zip(positions, exist):
                supplied[attention.product] = next(products)
                scores.append(where(exists, attention.softmax.scores[(*row, position)].to(F32), -maths.INF))
            top = functools.reduce(larger, scores, self.maxima[number].value)
            weights, factor = weigh(scores, top, self.maxima[number], self.totals[number])
            for n, channel in enumerate(zip(*values), number * self.held):
                self.sums[n] = _dot([factor, *weights], [self.sums[n], *channel])
