"""Tensors on the device, and copies to and from them through pinned memory."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu_graph.errors import Error

from .interface import Copy, Device, Range, Ticket
from .loans import Loans
from .pools import Lease, Pool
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


def wait_for_downloads(device: Device, ticket: Ticket) -> None:
    """A submission with downloads lets go of what it holds only once it is done, so the driver is asked only once."""
    if ticket.holds is not None or device.problem:
        device.wait(ticket)


class Outcome:
    """The faults that a run's kernels may report."""

    def __init__(self, device: Device, ticket: Ticket, status: Lease, faults: Sequence[tuple[int, list[str]]]) -> None:
        self.device, self.ticket, self._faults = device, ticket, faults
        self._status: Lease | None = status
        self._message: str | None = None

    def fault(self) -> str | None:
        if (status := self._status) is not None:
            wait_for_downloads(self.device, self.ticket)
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
        return (self._status is not None and not self.ticket.is_done()) or self.fault() is not None

    def check(self) -> None:
        if message := self.fault():
            raise Error(message)


class Tensor:
    """A dense array on a device. It belongs to whoever holds it, and no run overwrites it."""

    __slots__ = ("_download", "_lease", "_memory", "_outcomes", "dtype", "shape")

    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any], lease: Lease) -> None:
        self._memory, self.shape, self.dtype, self._lease = memory, shape, dtype, lease
        self._outcomes: Sequence[Outcome] = ()
        self._download: tuple[Ticket, Lease] | None = None  # A copy for the host that went with the tensor's own run.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> np.ndarray:
        """Wait for the tensor, and copy it to the host."""
        memory, download, self._download = self._memory, self._download, None
        if download:
            ticket, staged = download
            wait_for_downloads(memory.device, ticket)
        else:
            memory.device.check()
            batch = Batch(memory)
            staged = batch.download(self._lease.buffer, self.nbytes)
            memory.device.wait(batch.submit())
        for outcome in self._outcomes:
            outcome.check()
        return memory.array(staged, self.shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """Otherwise numpy would quietly make an array of one object."""
        raise Error("the tensor is on a device: call its numpy() to copy it to the host")

    def _viewed_as(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        view = Tensor(self._memory, shape, dtype, self._lease)
        view._outcomes = self._outcomes
        return view

    def __repr__(self) -> str:
        return f"anygpu.Tensor(shape={self.shape}, dtype={self.dtype}, device={self._memory.device.info.id!r})"


class _Lent:
    """The owner of an array that lives in pinned memory."""

    def __init__(self, lease: Lease, size: int) -> None:
        self.lease = lease
        self.__array_interface__ = lease.buffer.array[:size].__array_interface__


class _Staged(_Lent):
    """No caller has its array, so the device may read it where it is."""

    def __init__(self, memory: Memory, size: int) -> None:
        super().__init__(memory.pinned.take(size), size)
        self.memory, self.size = memory, size

    @staticmethod
    def lease_of(array: np.ndarray, memory: Memory) -> Lease | None:
        """Where the array lies, if it is all of something that this memory has staged."""
        owner = getattr(array.base, "base", None)
        if type(owner) is _Staged and owner.memory is memory and owner.size == array.nbytes:
            return owner.lease if array.flags.c_contiguous else None
        return None


class Memory:
    """A device's pools. Work happens in order, so a device buffer can be lent again at once."""

    def __init__(self, device: Device) -> None:
        self.device = device
        wait, largest = device.wait, device.largest_buffer
        self.buffers = Pool(lambda size: device.allocate(size), wait, MOST_IDLE_DEVICE, largest)
        self.pinned = Pool(lambda size: device.allocate_pinned(size), wait, MOST_IDLE_PINNED, largest)
        self._lent: Loans[int] = Loans()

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
        batch.upload(array, tensor._lease.buffer)
        if batch.uploads:
            batch.submit()
        return tensor

    def stage(self, data: np.ndarray) -> np.ndarray:
        """Copy bytes to pinned memory, from where a later run uploads them with no further copy."""
        self.device.check()
        staged = np.asarray(_Staged(self, len(data)))
        staged[:] = data
        return staged

    def may_lend(self, lease: Lease) -> bool:
        """Count pinned memory as a caller's for as long as its lease lives, unless callers hold too much."""
        self._lent.take_back()
        if has_room := lease.buffer.size + sum(list(self._lent.out.values())) <= MOST_LENT:
            self._lent.lend(lease, lease.buffer.size)
        return has_room

    def array(self, staged: Lease, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Downloaded data as an array of the caller's. A large one stays where it landed."""
        size = math.prod(shape) * dtype.itemsize
        if size >= SMALLEST_LENT and self.may_lend(staged):
            return np.ndarray(shape, dtype, np.asarray(_Lent(staged, size)))
        return np.ndarray(shape, dtype, staged.buffer.array).copy()


_memories: dict[Device, Memory] = {}


def memory_of(device: Device) -> Memory:
    return _memories.get(device) or _memories.setdefault(device, Memory(device))


class Batch:
    """The copies that go with one submission."""

    __slots__ = ("_room", "_staging", "downloads", "leases", "memory", "uploads")

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.uploads: list[Copy] = []
        self.downloads: list[Copy] = []
        self.leases: list[Lease] = []
        self._room = 0  # The bytes that are left at the end of `_staging`.

    def upload(self, array: np.ndarray, buffer: Any, offset: int = 0) -> None:
        size = array.nbytes
        if size >= SMALLEST_SPLIT and array.flags.c_contiguous:
            self._upload_in_pieces(array, buffer, offset)
        elif size >= SMALLEST_LENT and (lease := _Staged.lease_of(array, self.memory)):
            self.uploads.append(Copy(Range(buffer, offset, size), lease.buffer))
            self.leases.append(lease)
        elif size:
            self._stage(array, Range(buffer, offset, size))

    def upload_together(self, arrays: Sequence[tuple[np.ndarray, Range]]) -> None:
        """Upload many arrays through one staging buffer."""
        self._make_room(sum(where.size for _, where in arrays))
        for array, where in arrays:
            self._stage(array, where)

    def _make_room(self, size: int) -> None:
        self.leases.append(lease := self.memory.pinned.take(size))
        self._staging, self._room = lease.buffer, lease.buffer.size

    def _stage(self, array: np.ndarray, where: Range) -> None:
        if where.size > self._room:
            self._make_room(where.size)
        start = self._staging.size - self._room
        self._room += -where.size // ALIGNMENT * ALIGNMENT
        np.ndarray(array.shape, array.dtype, self._staging.array, start)[...] = array
        self.uploads.append(Copy(where, self._staging, start))

    def _upload_in_pieces(self, array: np.ndarray, buffer: Any, offset: int) -> None:
        size = array.nbytes
        lease = self.memory.pinned.take(size)
        data = array.reshape(-1).view(np.uint8)
        each = min(max(-(-size // (COPIERS * 4096)) * 4096, SMALLEST_PIECE), LARGEST_PIECE)

        def stage(start: int) -> Copy:
            piece = data[start : start + each]
            lease.buffer.array[start : start + len(piece)] = piece  # After Ctrl-C, this still holds the lease.
            return Copy(Range(buffer, offset + start, len(piece)), lease.buffer, start)

        staged = _copiers.map(stage, range(0, size, each))
        while copies := list(itertools.islice(staged, LARGEST_PIECE // each)):
            self.memory.device.submit(copies, holds=lease)

    def download(self, buffer: Any, size: int, offset: int = 0) -> Lease:
        lease = self.memory.pinned.take(size)
        if size:
            self.downloads.append(Copy(Range(buffer, offset, size), lease.buffer))
            self.leases.append(lease)
        return lease

    def start(self, recording: Any = None, parameters: np.ndarray | None = None) -> None:
        """Submit the uploads and a first part of the work. The downloads are left for `submit`."""
        uploads, self.uploads = self.uploads, []
        self.memory.device.submit(uploads, recording, parameters, (), self.leases)

    def submit(self, recording: Any = None, parameters: np.ndarray | None = None) -> Ticket:
        return self.memory.device.submit(self.uploads, recording, parameters, self.downloads, self.leases)
