"""A device's compiled kernels: each distinct one goes to the driver once, in parallel, through the disk cache."""

from __future__ import annotations

import functools
import os
import threading
from collections import OrderedDict
from typing import Any

from anygpu.device.interface import Device, KernelCode
from anygpu.device.workers import Job, Workers
from anygpu.executable import cache

MOST_REMEMBERED = 1024

_workers = Workers(min(os.cpu_count() or 1, 16))


class Pipelines:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.compiled = 0  # How many kernels have gone to the driver.
        self._jobs: OrderedDict[KernelCode, Job[Any]] = OrderedDict()
        self._lock = threading.Lock()

    def start(self, kernel: KernelCode) -> Job[Any]:
        """Begin compiling. Drivers release the GIL, so the caller can write the next kernel or upload meanwhile."""
        with self._lock:
            job = self._jobs.pop(kernel, None)
            if job is None or job.error:
                job = _workers.submit(self._compile, kernel)
                self.compiled += 1
            self._jobs[kernel] = job
            if len(self._jobs) > MOST_REMEMBERED:
                self._jobs.popitem(last=False)
        return job

    def _compile(self, kernel: KernelCode) -> Any:
        key = cache.key_of(self.device.info.name, self.device.info.driver, str(kernel.subgroup_size), kernel.code)
        cached = cache.read(key)
        pipeline, binary = self.device.compile(kernel, cached)
        if binary and not cached:
            cache.write(key, binary)
        return pipeline


@functools.cache
def pipelines_of(device: Device) -> Pipelines:
    return Pipelines(device)
