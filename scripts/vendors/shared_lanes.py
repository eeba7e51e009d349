#!/usr/bin/env python3
"""Fail if AMD's Vulkan compiler shrinks a shared array whose words are stored one at a time.

Mesa 26 drops the lanes of a vector that no load reads, but leaves the stores' lanes as they were. Nothing is run.
"""

import sys

import targets

from anygpu.compile.emit import emit
from anygpu.device.discovery import open_device
from anygpu_shaders.ir.tree import Builder, Region, building
from anygpu_shaders.language import I32, Memory, barrier, shared, thread_id

TARGET, THREADS = "rdna3", 256


def shared_bytes(device, lanes):
    """Of a kernel that stores every word, and reads these lanes of each vector."""
    with building(Builder("lanes", THREADS, device.capabilities)) as builder:
        source, result = (Memory(I32, [Region("buffer")]) for _ in range(2))
        words = shared(I32, 4 * THREADS)
        for first in range(0, 4 * THREADS, THREADS):
            words[first + thread_id()] = source[first + thread_id()]
        barrier()
        result[thread_id()] = sum(words[(thread_id() * 7 + 3) % THREADS * 4 + lane] for lane in lanes)
    pipeline, _ = device.compile(emit(builder.finish(), "vulkan"), None)
    return device.statistics(pipeline)["LDS size"]


def check_here():
    sizes = {lanes: shared_bytes(open_device("vulkan"), lanes) for lanes in [(1,), (0, 1), (2, 3), (0, 1, 2), (0,)]}
    print(f"{TARGET}: bytes of shared memory, by the lanes that are read: {sizes}")
    return set(sizes.values()) != {16 * THREADS}


if __name__ == "__main__":
    sys.exit(check_here() if sys.argv[1:] == ["--here"] else not targets.succeeds(TARGET, __file__, "--here"))
