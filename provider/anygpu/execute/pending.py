"""The runs that a session has not waited for, whose kernels may yet report a fault."""

from __future__ import annotations

import threading

from anygpu.device.interface import Device
from anygpu.device.transfers import DeferredError
from anygpu_graph.errors import Error


class PendingErrors:
    def __init__(self) -> None:
        self._unchecked: dict[DeferredError, None] = {}  # Oldest first.
        self._lock = threading.RLock()

    def watch(self, deferred_errors: list[DeferredError]) -> None:
        """Keep only the runs under way, or else the first that failed."""
        unchecked = self._unchecked
        with self._lock:
            while unchecked and not next(iter(unchecked)).may_have_failed():
                del unchecked[next(iter(unchecked))]
            if not (unchecked and next(iter(unchecked)).has_failed):
                unchecked |= dict.fromkeys(deferred_errors)

    def wait(self, device: Device) -> None:
        """Wait for every run so far, and raise the first fault."""
        device.check()
        with self._lock:
            deferred_errors = list(self._unchecked)
        device.wait()
        fault = next(filter(None, map(DeferredError.fault, deferred_errors)), None)
        with self._lock:  # Only now, so that Ctrl-C during the wait loses no fault.
            for deferred in deferred_errors:
                self._unchecked.pop(deferred, None)
        if fault:
            raise Error(fault)
