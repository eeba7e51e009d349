"""Tensors on the device, and copies to and from them through pinned memory."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu_graph.errors import Error

from .allocator import Allocation, CachingAllocator
from .interface import Copy, Device, Fence, Range
from .reclaiming import Reclaimer
from .workers import Workers

MOST_IDLE_DEVICE, MOST_IDLE_PINNED = 512 << 20, 512 << 20
MOST_LENT = 1 << 30  # Pinned memory that callers' arrays may hold; beyond it, results are copied out.
SMALLEST_LENT = 64 << 10
COPIERS = min(os.cpu_count() or 1, 8)
# Threads stage a large upload in pieces, and the device copies each while the host stages the next.
SMALLEST_PIECE, LARGEST_PIECE = 768 << 10, 4 << 20
SMALLEST_SPLIT = 2 * SMALLEST_PIECE
ALIGNMENT = 64  # Of the uploads that share a staging buffer.

_copiers = Workers(COPIERS)


def wait_for_downloads(device: Device, fence: Fence) -> None:
    """A submission with downloads lets go of what it holds only once it is done, so the driver is asked only once."""
    if fence.holds is not None or device.problem:
        device.wait(fence)


class DeferredError:
    """The faults that a run's kernels may report."""

    def __init__(
        self, device: Device, fence: Fence, status: Allocation, faults: Sequence[tuple[int, Sequence[str]]]
    ) -> None:
        self.device, self.fence, self._faults = device, fence, faults
        self._status: Allocation | None = status
        self._message: str | None = None

    def fault(self) -> str | None:
        if (status := self._status) is not None:
            wait_for_downloads(self.device, self.fence)
            words = status.buffer.array.view(np.int32)
            self._message = next((texts[words[at] - 1] for at, texts in self._faults if words[at]), None)
            self._status = None
        return self._message

    @property
    def has_failed(self) -> bool:
        """Whether a fault has been seen yet."""
        return self._message is not None

    def may_have_failed(self) -> bool:
        """It never waits."""
        return (self._status is not None and not self.fence.is_done()) or self.fault() is not None

    def check(self) -> None:
        if message := self.fault():
            raise Error(message)


class Tensor:
    """An array on a device. It belongs to whoever holds it, and no run overwrites it."""

    __slots__ = ("_allocation", "_deferred_errors", "_download", "_memory", "_room", "dtype", "shape")

    def __init__(
        self, memory: DeviceMemory, shape: tuple[int, ...], dtype: np.dtype[Any], allocation: Allocation
    ) -> None:
        self._memory, self.shape, self.dtype, self._allocation = memory, shape, dtype, allocation
        self._deferred_errors: Sequence[DeferredError] = ()
        self._room: tuple[int, int] | None = None  # An axis that lies as if it had this many positions, to grow into.
        self._download: tuple[Fence, Allocation] | None = (
            None  # A copy for the host that went with the tensor's own run.
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> np.ndarray:
        """Wait for the tensor, and copy it to the host."""
        if self._room:
            whole = Tensor(self._memory, _padded(self.shape, self._room), self.dtype, self._allocation)
            whole._deferred_errors, whole._download, self._download = self._deferred_errors, self._download, None
            return whole.numpy()[tuple(map(slice, self.shape))].copy()
        memory, download, self._download = self._memory, self._download, None
        if download:
            fence, staged = download
            wait_for_downloads(memory.device, fence)
        else:
            memory.device.check()
            batch = Batch(memory)
            staged = batch.download(self._allocation.buffer, self.nbytes)
            memory.device.wait(batch.submit())
        for deferred in self._deferred_errors:
            deferred.check()
        return memory.array(staged, self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """Otherwise numpy would quietly make an array of one object."""
        raise Error("the tensor is on a device: call its numpy() to copy it to the host")

    def _viewed_as(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        if self._room:
            return self._memory.upload(self.numpy())._viewed_as(shape, dtype)
        view = Tensor(self._memory, shape, dtype, self._allocation)
        view._deferred_errors = self._deferred_errors
        return view

    def _shortened(self, axis: int, length: int) -> Tensor:
        """The first positions along an axis, which keep the rest as room. It has room along no other axis."""
        view = Tensor(self._memory, _padded(self.shape, (axis, length)), self.dtype, self._allocation)
        view._deferred_errors, view._room = self._deferred_errors, self._room or (axis, self.shape[axis])
        return view

    def __repr__(self) -> str:
        return f"anygpu.Tensor(shape={self.shape}, dtype={self.dtype}, device={self._memory.device.info.id!r})"


def _padded(shape: tuple[int, ...], room: tuple[int, int]) -> tuple[int, ...]:
    axis, capacity = room
    return (*shape[:axis], capacity, *shape[axis + 1 :])


class _Lent:
    """The owner of an array that lives in pinned memory."""

    def __init__(self, allocation: Allocation, size: int) -> None:
        self.allocation = allocation
        self.__array_interface__ = allocation.buffer.array[:size].__array_interface__


class _Staged(_Lent):
    """No caller has its array, so the device may read it where it is."""

    def __init__(self, memory: DeviceMemory, size: int) -> None:
        super().__init__(memory.pinned.take(size), size)
        self.memory, self.size = memory, size

    @staticmethod
    def allocation_of(array: np.ndarray, memory: DeviceMemory) -> Allocation | None:
        """Where the array lies, if it is all of something that this memory has staged."""
        owner = getattr(array.base, "base", None)
        if type(owner) is _Staged and owner.memory is memory and owner.size == array.nbytes:
            return owner.allocation if array.flags.c_contiguous else None
        return None


class DeviceMemory:
    """A device's pools. Work happens in order, so a device buffer can be lent again at once."""

    def __init__(self, device: Device) -> None:
        self.device = device
        wait, largest = device.wait, device.largest_buffer
        self.buffers = CachingAllocator(lambda size: device.allocate(size), wait, MOST_IDLE_DEVICE, largest)
        self.pinned = CachingAllocator(lambda size: device.allocate_pinned(size), wait, MOST_IDLE_PINNED, largest)
        self._lent: Reclaimer[int] = Reclaimer()

    def trim(self) -> None:
        """Give the driver back all that is idle."""
        self.device.retire_finished()
        self.buffers.trim(0)
        self.pinned.trim(0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        return Tensor(self, shape, dtype, self.buffers.take(math.prod(shape) * dtype.itemsize))

    def upload(self, array: np.ndarray) -> Tensor:
        self.device.check()
        tensor, batch = self.empty(array.shape, array.dtype), Batch(self)
        batch.upload(array, tensor._allocation.buffer)
        if batch.uploads:
            batch.submit()
        return tensor

    def stage(self, data: np.ndarray) -> np.ndarray:
        """Copy bytes to pinned memory, from where a later run uploads them with no further copy."""
        self.device.check()
        staged = np.asarray(_Staged(self, len(data)))
        staged[:] = data
        return staged

    def may_lend(self, allocation: Allocation) -> bool:
        """Count pinned memory as a caller's for as long as its allocation lives, unless callers hold too much."""
        self._lent.reclaim()
        if has_room := allocation.buffer.size + sum(list(self._lent.in_use.values())) <= MOST_LENT:
            self._lent.track(allocation, allocation.buffer.size)
        return has_room

    def array(self, staged: Allocation, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Downloaded data as an array of the caller's. A large one stays where it landed."""
        size = math.prod(shape) * dtype.itemsize
        if size >= SMALLEST_LENT and self.may_lend(staged):
            return np.ndarray(shape, dtype, np.asarray(_Lent(staged, size)))
        return np.ndarray(shape, dtype, staged.buffer.array).copy()


_memories: dict[Device, DeviceMemory] = {}


def memory_of(device: Device) -> DeviceMemory:
    return _memories.get(device) or _memories.setdefault(device, DeviceMemory(device))


def _pieces_of(array: np.ndarray, where: Range) -> list[tuple[np.ndarray, Range]]:
    """A large array cut along its first axis, with each piece's place."""
    if array.nbytes <= LARGEST_PIECE:
        return [(array, where._replace(size=array.nbytes))] if array.size else []
    if len(array) == 1:
        return _pieces_of(array[0], where)
    row = array.nbytes // len(array)
    step = max(LARGEST_PIECE // row, 1)
    parts = [(array[start : start + step], where.offset + start * row) for start in range(0, len(array), step)]
    return [(part, Range(where.buffer, offset, part.nbytes)) for part, offset in parts]


class Batch:
    """The copies that go with one submission. They happen in no order, so no two may write the same bytes."""

    __slots__ = ("_room", "_staging", "allocations", "downloads", "memory", "uploads")

    def __init__(self, memory: DeviceMemory) -> None:
        self.memory = memory
        self.uploads: list[Copy] = []
        self.downloads: list[Copy] = []
        self.allocations: list[Allocation] = []
        self._room = 0  # The bytes that are left at the end of `_staging`.

    def upload(self, array: np.ndarray, buffer: Any, offset: int = 0) -> None:
        size = array.nbytes
        if not size or self.memory.device.write_in_place(Range(buffer, offset, size), array):
            return
        if size >= SMALLEST_SPLIT and array.flags.c_contiguous:
            self._upload_in_pieces(array, buffer, offset)
        elif size >= SMALLEST_LENT and (allocation := _Staged.allocation_of(array, self.memory)):
            self.uploads.append(Copy(Range(buffer, offset, size), allocation.buffer))
            self.allocations.append(allocation)
        else:
            self._reserve(array, Range(buffer, offset, size))[...] = array

    def upload_together(self, arrays: Sequence[tuple[np.ndarray, Range]]) -> None:
        """Upload many arrays through one staging buffer. Threads copy them, since a strided one is slow to read."""
        pieces = [piece for array, where in arrays for piece in _pieces_of(array, where)]
        if self.memory.device.has_unified_memory:
            written = _copiers.map(lambda piece: self.memory.device.write_in_place(*piece[::-1]), pieces)
            pieces = [piece for piece, is_written in zip(pieces, list(written)) if not is_written]
        if pieces:
            self._make_room(sum(where.size + ALIGNMENT for _, where in pieces))
            holds = self.allocations[-1]  # After Ctrl-C, the threads keep the allocation.
            copies = [(self._reserve(array, where), array, holds) for array, where in pieces]
            list(_copiers.map(lambda each: np.copyto(*each[:2]), copies))

    def _make_room(self, size: int) -> None:
        self.allocations.append(allocation := self.memory.pinned.take(size))
        self._staging, self._room = allocation.buffer, allocation.buffer.size

    def _reserve(self, array: np.ndarray, where: Range) -> np.ndarray:
        """Add an upload, and return the staging memory that the array must be copied to."""
        if where.size > self._room:
            self._make_room(where.size)
        start = self._staging.size - self._room
        self._room += -where.size // ALIGNMENT * ALIGNMENT
        self.uploads.append(Copy(where, self._staging, start))
        return np.ndarray(array.shape, array.dtype, self._staging.array, start)

    def _upload_in_pieces(self, array: np.ndarray, buffer: Any, offset: int) -> None:
        size = array.nbytes
        allocation = self.memory.pinned.take(size)
        data = array.reshape(-1).view(np.uint8)
        each = min(max(-(-size // (COPIERS * 4096)) * 4096, SMALLEST_PIECE), LARGEST_PIECE)

        def stage(start: int) -> Copy:
            piece = data[start : start + each]
            allocation.buffer.array[start : start + len(piece)] = piece  # After Ctrl-C, this keeps the allocation.
            return Copy(Range(buffer, offset + start, len(piece)), allocation.buffer, start)

        staged = _copiers.map(stage, range(0, size, each))
        while copies := list(itertools.islice(staged, LARGEST_PIECE // each)):
            self.memory.device.submit(copies, holds=allocation)

    def download(self, buffer: Any, size: int, offset: int = 0) -> Allocation:
        allocation = self.memory.pinned.take(size)
        if size:
            self.downloads.append(Copy(Range(buffer, offset, size), allocation.buffer))
            self.allocations.append(allocation)
        return allocation

    def start(self, recording: Any = None, parameters: np.ndarray | None = None) -> None:
        """Submit the uploads and a first part of the work. The downloads are left for `submit`."""
        uploads, self.uploads = self.uploads, []
        self.memory.device.submit(uploads, recording, parameters, (), self.allocations)

    def submit(self, recording: Any = None, parameters: np.ndarray | None = None) -> Fence:
        return self.memory.device.submit(self.uploads, recording, parameters, self.downloads, self.allocations)
