"""Putting off onnxruntime's copies, for the length of one run of a decoder that is wholly ours.

onnxruntime copies a run's feeds to the device before any node runs, and copies whole outputs back. But the feeds
outlive the run. So they are only borrowed, and a present is put together on the host, from its past and the new rows.
"""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from . import abi, contents
from .allocators import BLOCK_BITS, FIRST_ADDRESS, blocks


class Present(NamedTuple):
    """A cache of (batch, heads, rows, width), as its past and each sequence's new rows."""

    shape: tuple[int, ...]
    past: np.ndarray
    past_address: int
    new: list[tuple[int, np.ndarray]]  # Where they start, and (heads, rows, width).

    def copy_to(self, address: int) -> None:
        is_in_place = address == self.past_address and self.shape == self.past.shape
        target = self.past if is_in_place else np.zeros(self.shape, self.past.dtype)
        for sequence, (start, rows) in enumerate(self.new):
            if not is_in_place:
                target[sequence, :, :start] = self.past[sequence, :, :start]
            target[sequence, :, start : start + rows.shape[1]] = rows
        if not is_in_place:
            contents.write_bytes(address, target.reshape(-1).view(np.uint8))


class Feed(NamedTuple):
    address: int  # The host's.
    data: Any

    def copy_to(self, address: int) -> None:
        contents.write_bytes(address, self.data)


@dataclass
class Run:
    takes_feeds: bool = True  # Until the first node runs. What is copied later may not last.
    deferred: dict[int, Feed | Present] = field(default_factory=dict)  # By their addresses on the device.


class _Current(threading.local):
    run: Run | None = None


current = _Current()


def watch_runs(provider: Any) -> None:
    """Have onnxruntime tell this provider's struct of each run. Other providers save those two calls."""
    callbacks = _run_callbacks().copy()
    for slot, _ in (abi.PROVIDER["OnRunStart"], abi.PROVIDER["OnRunEnd"]):
        provider[slot] = callbacks[slot]


@functools.cache
def _run_callbacks() -> abi.Struct:
    return abi.Struct(abi.PROVIDER, OnRunStart=_start_run, OnRunEnd=_end_run)


def _start_run(provider: int, options: int) -> None:
    current.run = Run()


def _end_run(provider: int, options: int, synchronises: int) -> None:
    """What onnxruntime has left on the device for the caller can borrow no longer."""
    run, current.run = current.run, None
    for address, each in run.deferred.items() if run else ():
        if address >> BLOCK_BITS in blocks:
            each.copy_to(address)


def copy_tensors(struct: int, sources: Any, targets: Any, streams: Any, count: int) -> None:
    if (run := current.run) is None:
        return contents.copy_tensors(struct, sources, targets, streams, count)
    others = []
    for number in range(count):
        source, target, size = abi.describe_copy(sources[number], targets[number])
        if source in run.deferred:
            run.deferred[source].copy_to(target)
        elif run.takes_feeds and size and source < FIRST_ADDRESS <= target:
            feed = run.deferred[target] = Feed(source, abi.bytes_at(source, size))
            contents.write(target, size, contents.Stored(size, None, feed.data), [])
        else:
            others.append(number)
    contents.copy_tensors(struct, [sources[n] for n in others], [targets[n] for n in others], streams, len(others))
