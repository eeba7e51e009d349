"""Progress bars for work that turns out to be long. They appear on a terminal, and never in a pipe."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Any, TypeVar

T = TypeVar("T")

DELAY = 1.0  # Seconds. Quicker work shows nothing.

_owner = threading.RLock()  # One thread draws; its nested tasks share the display.
_display: Any = None


def track(items: Iterable[T], description: str) -> Iterator[T]:
    """Yield the items, and count each as done when the next is asked for."""
    global _display
    if not (sys.stderr and sys.stderr.isatty() and _owner.acquire(blocking=False)):
        yield from items
        return
    timer = None
    if _display is None:
        _display = _new_display()
        timer = threading.Timer(DELAY, _display.start)
        timer.start()
    display, task = _display, _display.add_task(description, total=length_hint(items) or None)
    try:
        for item in items:
            yield item
            display.advance(task)
    finally:
        display.remove_task(task)
        if timer:
            timer.cancel()
            timer.join()
            display.live.stop()
            _display = None
        _owner.release()


def _new_display() -> Any:
    from rich import console, progress

    columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    return progress.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False)
