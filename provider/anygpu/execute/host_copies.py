"""Letting go of the host's copy of the weights, where the device's copy takes the same memory.

A later plan may pack the weights in another way, so the bytes must stay within reach. They need not stay in RAM.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import tempfile
from typing import Any

import numpy as np

from anygpu.device.workers import Workers
from anygpu.executable import cache
from anygpu_graph.weights.buffers import Buffers
from anygpu_graph.weights.skeleton import EMBEDDED

SMALLEST_PAGED_OUT = 64 << 20

_writer = Workers(1)


def page_out(buffers: Buffers) -> None:
    """Begin leaving the large buffers to the disk. No run waits for it."""
    names = [name for name, _, size in buffers.extents if size >= SMALLEST_PAGED_OUT]
    if names:
        _writer.submit(_page_out, buffers, names)


def _page_out(buffers: Buffers, names: list[str]) -> None:
    for name in names:
        if mapping := _mapping_of(buffers[name]):
            if hasattr(mmap, "MADV_DONTNEED"):  # Windows trims mapped pages by itself, when memory is short.
                mapping.madvise(mmap.MADV_DONTNEED)
        elif name == EMBEDDED:  # The plugin's other buffers belong to onnxruntime.
            with contextlib.suppress(OSError):  # With no room on the disk, it stays in memory.
                buffers.move(name, _on_disk(buffers[name]))
                gc.collect()  # What is left of a compile is in cycles, and has views of the old copy.


def _mapping_of(array: np.ndarray) -> mmap.mmap | None:
    """The read-only mapping of a file that the array lies in."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and not isinstance(owner, np.memmap):
        owner = owner.base
    return owner.base if isinstance(owner, np.memmap) and owner.mode == "r" and type(owner.base) is mmap.mmap else None


def _on_disk(data: np.ndarray) -> np.ndarray:
    """A copy in a file with no name, since the model's own may be replaced or deleted while the session lives."""
    cache.folder().mkdir(parents=True, exist_ok=True)  # Unlike /tmp, it is not itself in memory.
    with tempfile.TemporaryFile(dir=cache.folder()) as file:
        file.write(data.data)
        file.flush()
        return np.asarray(np.memmap(file, np.uint8, "r"))
