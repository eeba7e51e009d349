"""What a runtime provides: memory, compiled kernels, and one queue whose work happens in order."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from anygpu_graph.errors import Error
from anygpu_shaders.language import Capabilities

FORKED = "GPU drivers do not survive fork: use the 'spawn' start method, or fork before anygpu first looks for a device"

_starter = 0  # The process that started the drivers.
_alive: weakref.WeakSet[Device | Resource] = weakref.WeakSet()


class DeviceLost(Error):
    """The driver says that the device is gone."""


class WorkgroupTooLarge(Error):
    """The driver built a kernel, but with so many registers that its workgroup has room for only `limit` threads."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


def claim_drivers() -> None:
    """Call this before any driver or lock, so that a forked child gets an error where it would hang."""
    global _starter
    if (_starter := _starter or os.getpid()) != os.getpid():
        raise Error(FORKED)


def _after_fork() -> None:
    """The child must not touch the driver, so what it inherits is never released, not even at exit."""
    for each in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
        if isinstance(each, Device):
            each.problem = FORKED
    # Drivers' own exit handlers wait for threads that the child lacks. glibc can leave before them, with the status.
    if _starter and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@dataclass(eq=False)
class Resource:
    """A driver's object. It is destroyed with its last reference; submissions hold what they use."""

    handle: Any

    def __post_init__(self) -> None:
        _alive.add(self)

    def on_release(self, destroy: Callable[..., Any], *arguments: Any) -> None:
        weakref.finalize(self, destroy, *arguments).atexit = False


@dataclass(eq=False)
class Buffer(Resource):
    size: int
    # Unlike a handle or an id, it is never used again, and remembering it keeps no memory alive.
    serial: int = field(default_factory=itertools.count().__next__, init=False)


@dataclass(eq=False)
class Pinned(Buffer):
    """Host memory that the device copies to and from at full speed."""

    array: np.ndarray


class Range(NamedTuple):
    buffer: Buffer
    offset: int
    size: int


class Copy(NamedTuple):
    """A transfer between a range on the device and pinned memory at `offset`."""

    range: Range
    pinned: Pinned
    offset: int = 0


@dataclass(frozen=True)
class KernelCode:
    """A kernel as a driver takes it: SPIR-V or OpenCL C, and how it is launched."""

    name: str
    code: bytes
    workgroup_size: int
    spaces: tuple[str, ...]  # "buffer" or "parameters", for each binding.
    subgroup_size: int  # 0 if the kernel works with any.
    by_address: bool  # It reaches buffers through addresses in push constants.


class Command(NamedTuple):
    program: Any
    ranges: Sequence[Range]
    workgroups: tuple[int, int] | Range  # A range of the parameter buffer, where the counts change from run to run.
    needs_barrier: bool  # It conflicts with a command since the last barrier.


class Fence(ABC):
    """A submission. It keeps alive whatever its work uses."""

    holds: Any = None

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...


@dataclass(frozen=True)
class DeviceInfo:
    id: str
    name: str
    kind: str  # "discrete", "integrated", "virtual" or "software"
    driver: str
    vendor_id: int

    @property
    def api(self) -> str:
        return self.id.partition(":")[0]

    @property
    def is_gpu(self) -> bool:
        return self.kind != "software"


class Device(ABC):
    info: DeviceInfo
    capabilities: Capabilities
    alignment: int  # Of every range that is bound.
    largest_buffer: int
    most_in_flight = 32
    reports_spills = False
    limits_each_kernel = False  # `compile` may raise WorkgroupTooLarge.
    has_unified_memory = False  # It shares the host's memory, so an upload needs no staging buffer.

    def __init__(self) -> None:
        self._queue_lock = threading.Lock()
        self._in_flight: deque[Fence] = deque()
        self.problem: str | None = None  # Why the device can never be used again.
        _alive.add(self)

    def check(self) -> None:
        if self.problem:
            raise Error(self.problem)

    @property
    def is_idle(self) -> bool:
        """Whether all submitted work has been seen to finish."""
        return not self._in_flight

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> Pinned: ...

    @abstractmethod
    def limit_allocations(self, most: int) -> None:
        """Behave as if the driver allowed only so many allocations at once, if the API has such a limit."""

    @abstractmethod
    def _write(self, where: Range, array: np.ndarray) -> bool:
        """Copy from the host to an idle device before returning, or return False if staging would be better."""

    @abstractmethod
    def compile(self, kernel: KernelCode, cached: bytes | None) -> tuple[Any, bytes]:
        """Return the program, and the driver's binary, which makes the next compile quick. Thread-safe."""

    def spills(self, program: Any) -> int:
        """How many of a thread's registers the compiler moved to memory. Only if `reports_spills`."""
        return 0

    @abstractmethod
    def record(self, commands: Sequence[Command]) -> Any: ...

    @abstractmethod
    def time(self, commands: Sequence[Command], parameters: np.ndarray | None) -> list[float]:
        """Run the commands one at a time, and return the seconds that each took on the device."""

    @abstractmethod
    def _enqueue(
        self, uploads: Sequence[Copy], recording: Any, parameters: np.ndarray | None, downloads: Sequence[Copy]
    ) -> Fence: ...

    @abstractmethod
    def _drain(self) -> None:
        """Wait until the queue is idle."""

    def submit(
        self,
        uploads: Sequence[Copy] = (),
        recording: Any = None,
        parameters: np.ndarray | None = None,
        downloads: Sequence[Copy] = (),
        holds: Any = None,
    ) -> Fence:
        """Copy in, replay and copy out, after all earlier work. `parameters` is the parameter buffer's content."""
        if self.problem:
            raise Error(self.problem)
        with self._queue_lock:
            in_flight = self._in_flight
            try:
                if len(in_flight) >= self.most_in_flight:
                    in_flight[len(in_flight) // 4].wait()
                    self._retire(in_flight[len(in_flight) // 4])
                while uploads and in_flight and in_flight[0].is_done():  # Frees staging memory for the next upload.
                    self._retire(in_flight[0])
            except Error as error:
                raise self._lose(error) from None
            try:
                fence = self._enqueue(uploads, recording, parameters, downloads)
                fence.holds = uploads, recording, downloads, holds
                in_flight.append(fence)
            except DeviceLost as error:  # A wait on a lost device may well succeed, so it would not tell.
                raise self._lose(error) from None
            except BaseException:  # Work may be under way, with no fence to hold what it uses.
                try:
                    self._drain()
                except Error as error:
                    raise self._lose(error) from None
                raise
        return fence

    def write_in_place(self, where: Range, array: np.ndarray) -> bool:
        """Upload with no staging buffer, if memory is unified and the queue is idle. Return whether it was done.

        A buffer is lent again while work that reads it is still in flight, and only a copy in the queue waits for that.
        """
        if not self.has_unified_memory:
            return False
        self.retire_finished()
        return not (self._in_flight or self.problem) and self._write(where, array)

    def wait(self, fence: Fence | None = None) -> None:
        """Wait for a submission, by default the latest, and so for all before it."""
        if self.problem:
            raise Error(self.problem)
        if fence is None:
            with self._queue_lock:
                fence = self._in_flight[-1] if self._in_flight else None
        if fence:
            try:
                fence.wait()
            except Error as error:
                with self._queue_lock:
                    raise self._lose(error) from None
            with self._queue_lock:
                self._retire(fence)
            if self.problem:  # Another thread saw earlier work fail.
                raise Error(self.problem)

    def retire_finished(self) -> None:
        """Let go of what finished work holds. A finaliser may call it, even in the thread that has the lock."""
        if not (self.problem or self._queue_lock.locked()):
            with self._queue_lock, contextlib.suppress(Error):  # The next wait will report an error.
                while self._in_flight and self._in_flight[0].is_done():
                    self._retire(self._in_flight[0])

    def _lose(self, error: Error) -> Error:
        """Work that was accepted has failed, so nothing on the device can be trusted."""
        self.problem = self.problem or f"{error}; its sessions and tensors are gone, and a new session opens it again"
        with contextlib.suppress(Error):
            self._drain()
        if self._in_flight:
            self._retire(self._in_flight[-1])
        return Error(self.problem)

    def _retire(self, last: Fence) -> None:
        while last.holds is not None:
            self._in_flight[0].holds = None  # No call comes between these lines, so neither does Ctrl-C.
            del self._in_flight[0]
