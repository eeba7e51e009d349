"""Choosing the blocks of a main loop over fragments, with a cost model that was fitted to timings on an H100."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from anygpu_shaders.language import Capabilities

from .blocking import MOST_CANDIDATES, Blocking, Problem, with_split_k
from .fragments import STEP
from .halo import TAPS, WIDTH, halo_pixels
from .shared_tiles import shared_tile_bytes
from .sliced_k import bytes_to_add_slices


class Measured(NamedTuple):
    """What the model cannot work out of a blocking."""

    registers: int
    gathering_registers: int  # With a convolution's masks and addresses.
    cost: float  # Its time, over the model's.


Subgroups = tuple[int, int, int]  # Down, across, and along K.


def _gemm(
    rows: int, columns: int, k: int, subgroups: Subgroups, depth: int, steps: int = 1, loads_first: bool = False
) -> Blocking:
    down, across, slices = subgroups
    return Blocking(rows, columns, k, down, across, slices=slices, depth=depth, steps=steps, loads_first=loads_first)


def _halo(height: int, columns: int, channels: int, subgroups: Subgroups, loads_first: bool = False) -> Blocking:
    down, across, slices = subgroups
    return Blocking(
        height * WIDTH, columns, channels, down, across, slices=slices, loads_first=loads_first, has_halo=True
    )


BLOCKS = {
    _gemm(144, 128, 64, (1, 4, 1), depth=1, steps=2): Measured(256, 256, 1.03),
    _gemm(64, 256, 64, (1, 4, 1), depth=1, steps=2): Measured(256, 256, 0.915),
    _gemm(128, 128, 64, (1, 4, 1), depth=1, steps=2, loads_first=True): Measured(248, 248, 0.98),
    _gemm(112, 128, 64, (1, 4, 1), depth=1, steps=2, loads_first=True): Measured(216, 224, 0.94),
    _gemm(96, 128, 64, (1, 4, 1), depth=1, steps=2, loads_first=True): Measured(208, 208, 0.96),
    _gemm(80, 128, 64, (1, 4, 1), depth=1, steps=2): Measured(192, 192, 0.93),
    _gemm(80, 128, 64, (1, 4, 1), depth=2, loads_first=True): Measured(232, 232, 1.07),
    _gemm(64, 128, 64, (1, 4, 1), depth=1, steps=4, loads_first=True): Measured(168, 176, 0.91),
    _gemm(128, 64, 64, (2, 2, 1), depth=1, steps=4, loads_first=True): Measured(184, 200, 1.00),
    _gemm(64, 128, 64, (1, 4, 1), depth=2, loads_first=True): Measured(216, 216, 1.03),
    _gemm(48, 128, 64, (1, 4, 1), depth=2): Measured(168, 168, 1.01),
    _gemm(48, 128, 64, (1, 4, 1), depth=3, loads_first=True): Measured(232, 232, 0.95),
    _gemm(48, 96, 64, (1, 3, 1), depth=2): Measured(168, 208, 1.01),
    _gemm(32, 128, 64, (1, 4, 1), depth=2): Measured(128, 160, 0.94),
    _gemm(64, 64, 64, (2, 2, 1), depth=2): Measured(176, 184, 1.06),
    _gemm(64, 32, 64, (2, 1, 1), depth=2): Measured(200, 216, 1.10),
    _gemm(80, 128, 128, (1, 4, 2), depth=1, steps=2, loads_first=True): Measured(192, 192, 1.01),
    _gemm(64, 128, 128, (1, 4, 2), depth=1, steps=2, loads_first=True): Measured(176, 176, 1.00),
    _gemm(48, 128, 128, (1, 4, 2), depth=2, loads_first=True): Measured(184, 192, 1.12),
    _gemm(32, 64, 128, (1, 2, 2), depth=2): Measured(176, 184, 1.05),
    _gemm(32, 64, 64, (1, 2, 2), depth=2): Measured(128, 128, 0.94),
    _gemm(80, 64, 128, (1, 2, 4), depth=2): Measured(216, 224, 1.11),
    _gemm(32, 32, 128, (1, 1, 4), depth=2): Measured(144, 152, 1.04),
    _gemm(16, 64, 128, (1, 2, 4), depth=3): Measured(120, 120, 1.01),
    _gemm(16, 32, 256, (1, 1, 8), depth=3): Measured(80, 128, 1.04),
    _halo(4, 64, 32, (1, 2, 1), loads_first=True): Measured(208, 208, 0.92),
    _halo(7, 128, 32, (1, 4, 2)): Measured(256, 256, 1.09),
    _halo(4, 160, 32, (1, 5, 2)): Measured(168, 168, 1.23),
    _halo(7, 64, 32, (1, 2, 2)): Measured(256, 256, 1.06),
    _halo(4, 64, 32, (1, 2, 2)): Measured(200, 200, 0.92),
    _halo(4, 32, 32, (1, 1, 2)): Measured(224, 224, 0.91),
    _halo(2, 64, 64, (1, 2, 4)): Measured(160, 160, 0.94),
    _halo(4, 32, 64, (1, 1, 4)): Measured(224, 224, 0.95),
    _halo(2, 32, 64, (1, 1, 4)): Measured(168, 168, 0.88),
}

# The model counts cycles of one compute unit. Only the ratios matter.
LOAD_BYTES, STORE_BYTES, PARTIAL_SUM_BYTES = 97, 13, 7.8  # In a cycle, beyond what arithmetic hides.
BUSY_MMA, LONE_MMA = 0.25, 0.49  # The share of an MMA's time that counts for its unit, and for its subgroup.
WAIT_LATENCY = 440  # For loads that were started a step or more ago.
GATHER_LATENCY = 25  # The address and the mask of one vector of a convolution's window.
SUM_LATENCY, SLICE_LATENCY = 15, 18  # For each sum of a thread: the epilogue, and a trip through shared memory.
# For each instruction. A transformer repeats its kernels, but a convolution's code seldom stays in a cache.
GEMM_FETCH_LATENCY, CONV_FETCH_LATENCY = 0.12, 2.3
EPILOGUE_INSTRUCTIONS = 8


class _Iteration(NamedTuple):
    """What one workgroup does in one iteration of its main loop."""

    k: int
    left_bytes: int
    waits: int  # For loads. A ring of one iteration is refilled in halves or less, which measures as two.


def _iteration(problem: Problem, blocking: Blocking) -> _Iteration:
    k = blocking.k
    if problem.image and blocking.has_halo:
        waits = TAPS * k // STEP // blocking.slices
        return _Iteration(k * TAPS**2, 2 * k * halo_pixels(blocking.rows, problem.image.dilation), waits)
    return _Iteration(k, 2 * k * blocking.rows, 2 if blocking.depth == 1 else 1)


def _workgroups(problem: Problem, blocking: Blocking) -> int:
    down = math.ceil(problem.rows / blocking.rows)
    if (image := problem.image) and blocking.has_halo:
        images = math.ceil(problem.rows / (image.height * image.width))
        down = images * math.ceil(image.height * WIDTH / blocking.rows) * math.ceil(image.width / WIDTH)
    return down * math.ceil(problem.columns / blocking.columns) * blocking.split_k


def _cycles(problem: Problem, blocking: Blocking, measured: Measured, device: Capabilities) -> float:
    """The work that a unit's workgroups take turns at, plus the waits of each wave of them."""
    assert problem.arithmetic.matrix
    work, threads = _iteration(problem, blocking), blocking.threads(problem.arithmetic)
    area, iterations = blocking.rows * blocking.columns, math.ceil(math.ceil(problem.k / work.k) / blocking.split_k)
    share = _workgroups(problem, blocking) / device.compute_units
    registers = measured.gathering_registers if problem.gathers else measured.registers
    resident = max(device.architecture.unit_registers // (threads * registers), 1)
    multiplying = area * work.k / problem.arithmetic.matrix.multiply_adds
    loading = (work.left_bytes + 2 * work.k * blocking.columns) / LOAD_BYTES
    busy = math.ceil(share) * (iterations * multiplying * BUSY_MMA + 2 * area / STORE_BYTES)
    busy += share * iterations * loading
    step_waits = work.waits * WAIT_LATENCY + LONE_MMA * multiplying * 128 / threads
    gathering = GATHER_LATENCY * work.left_bytes / 16 / threads if problem.gathers else 0
    ending = area / threads * (SUM_LATENCY + (SLICE_LATENCY * blocking.slices if blocking.slices > 1 else 0))
    waiting = math.ceil(share / resident) * (iterations * (step_waits + gathering) + ending)
    instructions = area / threads * (EPILOGUE_INSTRUCTIONS + work.k * blocking.depth / 32)
    fetching = instructions * (CONV_FETCH_LATENCY if problem.gathers else GEMM_FETCH_LATENCY)
    return (busy + waiting) * measured.cost + fetching + _joining(problem, blocking, device)


def _joining(problem: Problem, blocking: Blocking, device: Capabilities) -> float:
    """The kernel that adds up split-K's partial sums."""
    partial_sums = 4 * blocking.split_k * problem.rows * problem.columns / device.compute_units
    return device.launch_cycles + partial_sums / PARTIAL_SUM_BYTES if blocking.split_k > 1 else 0


def _variants(problem: Problem, blocking: Blocking, device: Capabilities) -> Iterator[Blocking]:
    """The ways in which a blocking fits the problem and the device."""
    image = problem.image if blocking.has_halo else None
    if blocking.has_halo and not (image and problem.k % (blocking.k * TAPS**2) == 0):
        return
    lines = halo_pixels(blocking.rows, image.dilation) if image else blocking.rows
    k_majors = [True] if image else [True, False]
    needed = max(shared_tile_bytes(problem.arithmetic.operand, lines, 2 * blocking.k, each) for each in k_majors)
    if blocking.slices > 1:
        assert problem.arithmetic.matrix
        needed = max(needed, bytes_to_add_slices(blocking, problem.arithmetic.matrix.m))
    if needed <= device.shared_bytes and blocking.threads(problem.arithmetic) <= device.workgroup_size:
        if device.ptx and not image:  # NVIDIA's OpenCL compiler sinks loads as far as their barrier lets it.
            blocking = replace(blocking, loads_first=True)
        yield from [blocking] if image else with_split_k(problem, blocking)


def candidates(problem: Problem, device: Capabilities) -> list[Blocking]:
    """The blockings that fit the device, the most promising first."""
    costs = {
        variant: _cycles(problem, variant, measured, device)
        for blocking, measured in BLOCKS.items()
        for variant in _variants(problem, blocking, device)
    }
    return sorted(costs, key=costs.__getitem__)[:MOST_CANDIDATES]
