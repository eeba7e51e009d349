"""Compiling kernels: each distinct one once, in parallel, through the disk cache."""

from __future__ import annotations

import functools
import os
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from anygpu.shaders.tree import Kernel

from . import cache
from .runtimes.device import Device

MOST_REMEMBERED = 1024


class Compiler:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.compiled = 0  # How many kernels have gone to the driver.
        self._programs: OrderedDict[bytes, Future[Any]] = OrderedDict()
        self._lock = threading.Lock()
        self._workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "anygpu-compile")

    def start(self, kernel: Kernel) -> Future[Any]:
        """Begin compiling. Drivers release the GIL, so the next kernel can be written meanwhile."""
        source = self.device.emit(kernel)
        with self._lock:
            future = self._programs.pop(source, None)
            if future is None or (future.done() and future.exception()):
                future = self._workers.submit(self._compile, kernel, source)
                self.compiled += 1
            self._programs[source] = future
            if len(self._programs) > MOST_REMEMBERED:
                self._programs.popitem(last=False)
        return future

    def _compile(self, kernel: Kernel, source: bytes) -> Any:
        key = cache.key_of(self.device.info.name, self.device.info.driver, source)
        cached = cache.read(key)
        program, binary = self.device.compile(kernel, source, cached)
        if binary and not cached:
            cache.write(key, binary)
        return program


@functools.cache
def compiler_of(device: Device) -> Compiler:
    return Compiler(device)
