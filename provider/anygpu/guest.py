"""Compiling inside someone's application, whose other threads keep running."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator

SWITCH_SECONDS = 1e-4
FEWEST_FROZEN = 1000  # `gc.freeze` leaves more objects than this. Python 3.12 freezes a few hundred by itself.


@contextlib.contextmanager
def as_a_guest() -> Iterator[None]:
    """Hand the GIL over promptly, since another thread's run needs it back after each call to the driver.

    Collecting cycles among the compiler's many small objects would double its time, and stall those threads too.
    """
    was_collecting, interval = gc.isenabled(), sys.getswitchinterval()
    try:
        if was_collecting:  # Otherwise another thread is compiling, and will put both back.
            gc.disable()
            sys.setswitchinterval(min(interval, SWITCH_SECONDS))
        yield
    finally:
        if was_collecting:
            sys.setswitchinterval(interval)
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The same for an import. Its objects last, so they join the oldest generation with no search for cycles."""
    with as_a_guest():
        yield
        if gc.get_freeze_count() < FEWEST_FROZEN:  # An application that has frozen its objects must keep them so.
            gc.freeze()
            gc.unfreeze()
