"""The OpenCL runtime. A run enqueues kernels whose arguments were set when they were recorded.

pyopencl makes buffers and builds programs. Enqueuing goes straight to the C library, because
pyopencl makes an event for every command, which costs more than a small kernel does.
"""

from __future__ import annotations

import contextlib
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cffi
import numpy as np
import pyopencl as cl

from anygpu.device.interface import (
    Buffer,
    Command,
    Copy,
    Device,
    DeviceInfo,
    Fence,
    KernelCode,
    Pinned,
    Range,
    Resource,
    WorkgroupTooLarge,
)
from anygpu_graph.errors import Error
from anygpu_shaders.language import Capabilities

ffi = cffi.FFI()
ffi.cdef("""
    uintptr_t clCreateKernel(uintptr_t program, const char *name, int *status);
    int clGetKernelWorkGroupInfo(uintptr_t kernel, uintptr_t device, unsigned name, size_t size, void *value,
        size_t *written);
    int clGetDeviceInfo(uintptr_t device, unsigned name, size_t size, void *value, size_t *written);
    int clReleaseKernel(uintptr_t kernel);
    int clSetKernelArg(uintptr_t kernel, unsigned index, size_t size, const void *value);
    int clEnqueueNDRangeKernel(uintptr_t queue, uintptr_t kernel, unsigned rank, const size_t *offset,
        const size_t *global, const size_t *local, unsigned waits, void *wait_list, uintptr_t *event);
    int clEnqueueWriteBuffer(uintptr_t queue, uintptr_t buffer, unsigned blocking, size_t offset, size_t size,
        uintptr_t host, unsigned waits, void *wait_list, uintptr_t *event);
    int clEnqueueReadBuffer(uintptr_t queue, uintptr_t buffer, unsigned blocking, size_t offset, size_t size,
        uintptr_t host, unsigned waits, void *wait_list, uintptr_t *event);
    int clEnqueueMigrateMemObjects(uintptr_t queue, unsigned count, const uintptr_t *buffers, uint64_t flags,
        unsigned waits, void *wait_list, uintptr_t *event);
    int clFlush(uintptr_t queue);
    int clFinish(uintptr_t queue);
""")
# Symbols are looked up through pyopencl's own module, so that both use the same loader.
lib: Any = ffi.dlopen("OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__)
NULL = ffi.NULL
SMALLEST_WRITTEN = 256 << 10  # A blocking write is a round trip to the driver, which only a large copy repays.
LONGEST_LOG = 2000
SUB_GROUP_SIZES_INTEL, SPILL_MEM_SIZE_INTEL = 0x4108, 0x4109  # pyopencl cannot ask for these.
OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def _check(status: int, doing: str) -> None:
    if status:
        reason = "the device is out of memory" if status in OUT_OF_MEMORY else cl.status_code.to_string(status, "%d")
        raise Error(f"OpenCL could not {doing}: {reason}")


@contextlib.contextmanager
def _checked(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        _check(error.code, doing)


def is_nvidia(device: Any) -> bool:
    """Whether the driver is NVIDIA's own, which takes inline PTX."""
    return "NVIDIA" in device.platform.name


def intel_subgroup_sizes(device: Any) -> list[int]:
    """Those that a kernel can ask for, if the device has Intel's subgroups."""
    if not {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= set(device.extensions.split()):
        return []
    sizes = ffi.new("size_t[16]")
    failed = lib.clGetDeviceInfo(device.int_ptr, SUB_GROUP_SIZES_INTEL, ffi.sizeof(sizes), sizes, NULL)
    return [] if failed else [size for size in sizes if size]


@dataclass(eq=False)
class BuiltKernel:
    built: Any
    name: bytes
    workgroup_size: Any

    def new_kernel(self) -> int:
        kernel = lib.clCreateKernel(self.built.int_ptr, self.name, status := ffi.new("int*"))
        _check(status[0], "create a kernel")
        return kernel


@dataclass(eq=False)
class Mapped(Pinned):
    address: int


@dataclass(eq=False)
class Recording(Resource):
    """`handle` lists each launch's kernel, global size and local size."""

    commands: Sequence[Command]
    indirect: list[tuple[Any, int, int]]  # A global size, its workgroup size, and where its counts are.
    parameters: np.ndarray | None = None


class Submission(Fence):
    """Only copies get an event: the driver keeps alive what kernels use, and events cost device time."""

    def __init__(self, queue: Any, event: Any) -> None:
        self.queue, self.event = queue, event

    def is_done(self) -> bool:
        try:
            status = self.event.command_execution_status if self.event else cl.command_execution_status.COMPLETE
        except cl.Error as error:
            status = error.code
        _check(min(status, 0), "run")  # A command that failed has a negative status.
        return status == cl.command_execution_status.COMPLETE

    def wait(self) -> None:
        if not self.event:
            return _check(lib.clFinish(self.queue.int_ptr), "run")
        try:
            self.event.wait()
        except cl.Error as error:
            _check(error.code, "run")


class OpenClDevice(Device):
    most_in_flight = 1024  # Waiting for a submission with no event drains the queue, so do it seldom.

    def __init__(self, info: DeviceInfo, capabilities: Capabilities, device: Any) -> None:
        super().__init__()
        self.info, self.capabilities, self._device = info, capabilities, device
        self.alignment, self.largest_buffer = 256, device.max_mem_alloc_size // 256 * 256
        self.limits_each_kernel = not is_nvidia(device)  # Its driver answers 256 for kernels that run with more.
        self.has_unified_memory = info.kind in ("integrated", "software")
        self.reports_spills = info.is_gpu and bool(intel_subgroup_sizes(device))
        self._context = cl.Context([device])
        # Allocating waits, and should not wait for runs. NVIDIA's driver also crashes if a buffer is mapped on a queue
        # where a migration is still to be done.
        self._queue, self._allocating = cl.CommandQueue(self._context), cl.CommandQueue(self._context)

    def allocate(self, size: int) -> Buffer:
        """Drivers find the memory only at a buffer's first use. Use it now, while a pool can still make room."""
        at_once = 0 if self.info.is_gpu else cl.mem_flags.ALLOC_HOST_PTR  # PoCL aborts if memory runs out later.
        with _checked(doing := f"allocate {size:,} bytes"):
            handle = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | at_once, size)
        buffers, flags = [handle.int_ptr], cl.mem_migration_flags.CONTENT_UNDEFINED
        _check(lib.clEnqueueMigrateMemObjects(self._allocating.int_ptr, 1, buffers, flags, 0, NULL, NULL), doing)
        _check(lib.clFinish(self._allocating.int_ptr), doing)
        return Buffer(handle, size)

    def allocate_pinned(self, size: int) -> Pinned:
        """It stays mapped, so no command may name the buffer. Copies name its address, as plain host memory."""
        with _checked(f"pin {size:,} bytes"):
            handle = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            array, _ = cl.enqueue_map_buffer(self._allocating, handle, access, 0, size, np.uint8)
        return Mapped(handle, size, array, array.ctypes.data)

    def limit_allocations(self, most: int) -> None:
        """OpenCL has no such limit."""

    def _write(self, where: Range, array: np.ndarray) -> bool:
        if array.nbytes < SMALLEST_WRITTEN or not array.flags.c_contiguous:
            return False
        queue, buffer, host = self._queue.int_ptr, where.buffer.handle.int_ptr, array.ctypes.data
        _check(lib.clEnqueueWriteBuffer(queue, buffer, True, where.offset, array.nbytes, host, 0, NULL, NULL), "copy")
        return True

    def compile(self, kernel: KernelCode, cached: bytes | None) -> tuple[BuiltKernel, bytes]:
        try:
            built = self._build(kernel, cached)
        except Error:
            if cached:
                return self.compile(kernel, None)
            raise
        program = BuiltKernel(built, f"anygpu_{kernel.name}".encode(), ffi.new("size_t[2]", [kernel.workgroup_size, 1]))
        if self.limits_each_kernel:
            self._require_fit(program, kernel.workgroup_size)
        # PoCL compiles again for its binary, and has a cache of its own.
        return program, cached or (built.get_info(cl.program_info.BINARIES)[0] if self.info.is_gpu else b"")

    def _build(self, kernel: KernelCode, binary: bytes | None) -> Any:
        """pyopencl's own `Program` would add options, warnings and a second cache."""
        arguments = ([self._device], [binary]) if binary else (kernel.code.decode(),)
        with _checked(f"load the kernel {kernel.name}"):
            built = cl._cl._Program(self._context, *arguments)
        try:
            built._build(b"-w", None)
        except cl.Error as error:
            status = cl.status_code.to_string(error.code, "%d")
            raise Error(f"OpenCL could not compile a kernel, {kernel.name}: {status}{self._log_of(built)}") from None
        return built

    def _log_of(self, built: Any) -> str:
        """The start of the build log, where the first error is, as the end of a sentence."""
        try:
            log = built.get_build_info(self._device, cl.program_build_info.LOG)
        except (cl.Error, UnicodeDecodeError):
            log = ""
        return f". The driver's log: {textwrap.shorten(log, LONGEST_LOG)}" if log.strip() else ""

    def _require_fit(self, program: BuiltKernel, threads: int) -> None:
        """A kernel with many registers may get a smaller workgroup than the device's limit."""
        kernel, most, name = program.new_kernel(), ffi.new("size_t*"), cl.kernel_work_group_info.WORK_GROUP_SIZE
        status = lib.clGetKernelWorkGroupInfo(kernel, self._device.int_ptr, name, ffi.sizeof("size_t"), most, NULL)
        lib.clReleaseKernel(kernel)
        _check(status, "compile a kernel")
        if most[0] < threads:
            message = f"{self.info.name} runs a kernel of {threads} threads with at most {most[0]}"
            raise WorkgroupTooLarge(message, most[0])

    def spills(self, program: BuiltKernel) -> int:
        """Only Intel's driver says. It counts the bytes of a whole subgroup."""
        kernel, size = program.new_kernel(), ffi.new("uint64_t*")
        lib.clGetKernelWorkGroupInfo(kernel, self._device.int_ptr, SPILL_MEM_SIZE_INTEL, 8, size, NULL)
        lib.clReleaseKernel(kernel)
        return size[0] // (4 * self.capabilities.architecture.subgroup_size)

    def record(self, commands: Sequence[Command]) -> Recording:
        recording = Recording([], commands, [])
        recording.on_release(lambda launches: [lib.clReleaseKernel(each[0]) for each in launches], recording.handle)
        pointer, start = ffi.new("uintptr_t*"), ffi.new("unsigned*")
        for program, ranges, workgroups, _ in commands:
            kernel, size, threads = program.new_kernel(), ffi.new("size_t[2]"), program.workgroup_size[0]
            recording.handle.append((kernel, size, program.workgroup_size))
            for number, (buffer, offset, _) in enumerate(ranges):
                pointer[0], start[0] = buffer.handle.int_ptr, offset // 16
                _check(lib.clSetKernelArg(kernel, 2 * number, ffi.sizeof("uintptr_t"), pointer), "bind a buffer")
                _check(lib.clSetKernelArg(kernel, 2 * number + 1, 4, start), "bind a buffer")
            if isinstance(workgroups, Range):
                recording.indirect.append((size, threads, workgroups.offset // 4))
            else:
                size[0:2] = workgroups[0] * threads, workgroups[1]
        return recording

    @staticmethod
    def _launches(recording: Recording, parameters: np.ndarray | None) -> list[tuple[int, Any, Any]]:
        if parameters is not None and parameters is not recording.parameters:
            recording.parameters = None  # In case Ctrl-C comes half way.
            for size, threads, word in recording.indirect:
                size[0:2] = parameters.item(word) * threads, parameters.item(word + 1)
            recording.parameters = parameters
        return recording.handle

    def time(self, commands: Sequence[Command], parameters: np.ndarray | None) -> list[float]:
        with _checked("time kernels"):
            queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        recording, out, events = self.record(commands), ffi.new("uintptr_t*"), []
        with self._queue_lock:
            _check(lib.clFinish(self._queue.int_ptr), "run")
            for kernel, size, workgroup in self._launches(recording, parameters):
                _check(lib.clEnqueueNDRangeKernel(queue.int_ptr, kernel, 2, NULL, size, workgroup, 0, NULL, out), "run")
                events.append(cl.Event.from_int_ptr(out[0], retain=False))
            _check(lib.clFinish(queue.int_ptr), "run")
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def _copy(self, enqueue: Any, copies: Sequence[Copy], event: Any) -> None:
        for copy in copies:
            (buffer, offset, size), host = copy.range, copy.pinned.address + copy.offset  # type: ignore[attr-defined]
            out = event if copy is copies[-1] else NULL
            _check(enqueue(self._queue.int_ptr, buffer.handle.int_ptr, 0, offset, size, host, 0, NULL, out), "copy")

    def _drain(self) -> None:
        _check(lib.clFinish(self._queue.int_ptr), "run")

    def _enqueue(
        self, uploads: Sequence[Copy], recording: Any, parameters: np.ndarray | None, downloads: Sequence[Copy]
    ) -> Fence:
        queue, launch = self._queue.int_ptr, lib.clEnqueueNDRangeKernel
        out = ffi.new("uintptr_t*") if uploads or downloads else NULL
        launches = self._launches(recording, parameters) if recording else []
        self._copy(lib.clEnqueueWriteBuffer, uploads, NULL if launches or downloads else out)
        for each in launches:
            last = out if each is launches[-1] and not downloads else NULL
            if status := launch(queue, each[0], 2, NULL, each[1], each[2], 0, NULL, last):
                _check(status, "run")
        self._copy(lib.clEnqueueReadBuffer, downloads, out)
        _check(lib.clFlush(queue), "run")
        return Submission(self._queue, cl.Event.from_int_ptr(out[0], retain=False) if out else None)
