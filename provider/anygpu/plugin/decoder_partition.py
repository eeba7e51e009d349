"""A decoder whose KV caches are in host memory, as onnxruntime-genai keeps them for every provider but its own.

Each cache has a mirror on the device. Only its live rows go up, and only the new ones come down.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu.device.interface import Copy, Range
from anygpu.device.transfers import Batch, Tensor
from anygpu.execute.frames import Frame
from anygpu.execute.model import LoadedModel

from . import abi, lending
from .allocators import FIRST_ADDRESS
from .in_place import Port
from .kv_caches import KvCache
from .partition import Partition


class Step(NamedTuple):
    """One cache in one run."""

    cache: KvCache
    past: np.ndarray
    address: int  # The past's.
    rows: list[tuple[int, int]]  # Where each sequence's new ones start and end.


class Mirror(NamedTuple):
    tensor: Tensor
    address: int  # Of the host's cache.
    lengths: list[int]  # How many of each sequence's rows it holds.


class DecoderPartition(Partition):
    """With `keeps_cache`, rows that have come down are trusted to be unchanged, and do not go up again."""

    def __init__(
        self,
        model: LoadedModel,
        inputs: Sequence[str],
        outputs: Sequence[str],
        struct: Any,
        caches: Sequence[KvCache],
        keeps_cache: bool,
    ) -> None:
        super().__init__(model, inputs, outputs, struct)
        self._caches, self._keeps_cache = caches, keeps_cache
        self._ports = dict(zip([*inputs, *outputs], [*self._inputs, *self._outputs]))
        self._mirrors: dict[KvCache, Mirror] = {}

    def _run(self, context: int, frame: Frame, downloads: set[int]) -> Sequence[Port]:
        run = lending.current.run
        if run:
            run.takes_feeds = False
        steps = list(self._steps(context, frame, run)) if run else []
        if not (run and steps):
            return super()._run(context, frame, downloads)
        self._upload_live_rows(steps, frame)
        presents = [self._ports[step.cache.present] for step in steps]
        others = [port for port in self._outputs if port not in presents]
        self.model.main.run(frame, {value for _, value in others})
        frame.check()  # First, since the rows of a run that has failed may lie outside its results.
        results = [self._on_device(frame, value) for _, value in presents]
        new_rows = self._download_new_rows(steps, results)
        for step, (position, _), result, new in zip(steps, presents, results, new_rows):
            present = lending.Present(result.shape, step.past, step.address, new)
            if (address := abi.output_address(context, position, result.shape)) < FIRST_ADDRESS:
                present.copy_to(address)
            else:
                run.deferred[address] = present
            if result.shape == step.past.shape:
                self._mirrors[step.cache] = Mirror(result, step.address, [end for _, end in step.rows])
        return others

    def _on_device(self, frame: Frame, value: int) -> Tensor:
        result = frame.values[value]
        return result if type(result) is Tensor else self._memory.upload(frame.on_host(value))

    def _steps(self, context: int, frame: Frame, run: lending.Run) -> Iterator[Step]:
        """The caches that this run has borrowed. Lengths that do not fit are left for the kernels to report."""
        formulas = {cache.lengths for cache in self._caches}
        new_rows = {each: each.new_rows(lambda name: frame.values[self._ports[name][1]]) for each in formulas}
        for cache in self._caches:
            position, value = self._ports[cache.past]
            feed = run.deferred.get(abi.describe_input(context, position)[2])
            past, rows = frame.values[value], new_rows[cache.lengths]
            is_borrowed = isinstance(feed, lending.Feed) and isinstance(past, np.ndarray) and past.ndim == 4
            if is_borrowed and rows and len(rows) == len(past) and max(rows)[0] <= past.shape[2]:
                yield Step(cache, past, feed.address, rows)  # type: ignore[union-attr]

    def _upload_live_rows(self, steps: Sequence[Step], frame: Frame) -> None:
        """Put the mirrors in the frame, as donated tensors."""
        uploads: list[tuple[np.ndarray, Range]] = []
        donated = []
        for cache, past, address, rows in steps:
            mirror = self._mirrors.pop(cache, None)  # So that no other thread has it, nor a run that fails.
            if mirror is None or mirror.tensor.shape != past.shape:
                mirror = Mirror(self._memory.empty(past.shape, past.dtype), 0, [])
            held = mirror.lengths if self._keeps_cache and mirror.address == address else [0] * len(rows)
            for sequence, ((start, _), length) in enumerate(zip(rows, held)):
                if start > length:
                    ranges = _ranges(mirror.tensor, sequence, length, start)
                    uploads += zip(past[sequence, :, length:start], ranges)
            donated.append(value := self._ports[cache.past][1])
            frame.values[value] = mirror.tensor
        frame.donated = tuple(sorted([*frame.donated, *donated]))
        batch = Batch(self._memory)
        batch.upload_together(uploads)
        if batch.uploads:
            batch.submit()

    def _download_new_rows(
        self, steps: Sequence[Step], results: Sequence[Tensor]
    ) -> list[list[tuple[int, np.ndarray]]]:
        """For each cache and sequence, where its new rows start, and those rows. All come in one submission."""
        ranges = [
            _ranges(result, sequence, start, end)
            for step, result in zip(steps, results)
            for sequence, (start, end) in enumerate(step.rows)
        ]
        staged = self._memory.pinned.take(sum(where.size for heads in ranges for where in heads))
        copies, offset = [], 0
        for where in itertools.chain.from_iterable(ranges):
            copies.append(Copy(where, staged.buffer, offset))
            offset += where.size
        device = self._memory.device
        device.wait(device.submit(downloads=copies, holds=staged))
        data, offset = staged.buffer.array[:offset].copy(), 0
        found: list[list[tuple[int, np.ndarray]]] = [[] for _ in steps]
        for (_, past, _, rows), new in zip(steps, found):
            for start, end in rows:
                new.append((start, np.ndarray((past.shape[1], end - start, past.shape[3]), past.dtype, data, offset)))
                offset += new[-1][1].nbytes
        return found


def _ranges(cache: Tensor, sequence: int, start: int, end: int) -> list[Range]:
    """Where these rows of each of a sequence's heads lie."""
    _, heads, capacity, width = cache.shape
    if cache._room:  # It has outgrown its past, and has spare rows.
        capacity = cache._room[1]
    buffer, row = cache._allocation.buffer, width * cache.dtype.itemsize
    return [Range(buffer, ((sequence * heads + n) * capacity + start) * row, (end - start) * row) for n in range(heads)]
