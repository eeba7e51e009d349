"""Threads to hand work to, which Ctrl-C cannot wedge.

`concurrent.futures` takes locks in Python code. An interrupt there leaves one held, and the next call waits for ever.
"""

from __future__ import annotations

import _thread
import atexit
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from anygpu_graph.errors import Error

T = TypeVar("T")
POLL_SECONDS = 0.05


class Job(Generic[T]):
    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
        try:
            self._value = function(*arguments)
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._unfinished.release()

    def result(self) -> T:
        while not self.is_done:  # If an interrupted waiter has kept the lock, the timeout lets the others go.
            if self._unfinished.acquire(timeout=POLL_SECONDS):
                self._unfinished.release()
        if self.error:
            raise self.error
        return self._value


class Workers:
    def __init__(self, count: int) -> None:
        self._unstarted, self._process = count, 0
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._running: set[Job[Any]] = set()
        self._is_closed = False
        atexit.register(self._close)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Job[T]:
        if self._unstarted > 0:
            self._process = os.getpid()
            _thread.start_new_thread(self._serve, ())  # `Thread.start` waits on such a lock too.
            self._unstarted -= 1
        job: Job[T] = Job()
        self._jobs.put((job, function, arguments))
        return job

    def map(self, function: Callable[..., T], items: Iterable[Any]) -> Iterator[T]:
        return map(Job.result, [self.submit(function, item) for item in items])

    def _serve(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, job: Job[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._running.add(job)
        job.run(_refuse if self._is_closed else function, arguments)
        self._running.discard(job)

    def _close(self) -> None:
        """A driver must not be torn down under a thread that is inside it."""
        self._is_closed = True
        while self._running and self._process == os.getpid():
            time.sleep(POLL_SECONDS)


def _refuse(*_: Any) -> None:
    raise Error("the interpreter is exiting")
