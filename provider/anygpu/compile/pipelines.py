"""Compiling kernels: each distinct one once, in parallel, through the disk cache."""

from __future__ import annotations

import functools
import os
import threading
from collections import OrderedDict
from typing import Any

from anygpu.device.interface import Device, KernelCode
from anygpu.device.workers import Job, Workers
from anygpu.executable import cache
from anygpu_shaders.ir.tree import Kernel

from .emit import emit

MOST_REMEMBERED = 1024

_workers = Workers(min(os.cpu_count() or 1, 16))


class Compiler:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.compiled = 0  # How many kernels have gone to the driver.
        self._programs: OrderedDict[KernelCode, Job[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def start(self, kernel: Kernel) -> Job[Any]:
        """Begin compiling. Drivers release the GIL, so the next kernel can be written meanwhile."""
        source = emit(kernel, self.device.info.api)
        with self._lock:
            job = self._programs.pop(source, None)
            if job is None or job.error:
                job = _workers.submit(self._compile, source)
                self.compiled += 1
            self._programs[source] = job
            if len(self._programs) > MOST_REMEMBERED:
                self._programs.popitem(last=False)
        return job

    def _compile(self, kernel: KernelCode) -> Any:
        key = cache.key_of(self.device.info.name, self.device.info.driver, kernel.code)
        cached = cache.read(key)
        program, binary = self.device.compile(kernel, cached)
        if binary and not cached:
            cache.write(key, binary)
        return program


@functools.cache
def compiler_of(device: Device) -> Compiler:
    return Compiler(device)
