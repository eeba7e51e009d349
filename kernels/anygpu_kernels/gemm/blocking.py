"""Choosing how to cut a GEMM into workgroups, from the device's capabilities and a small cost model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu_shaders.language import F16X2, I8X4, Capabilities

from . import registers
from .arithmetic import Arithmetic
from .shared_tiles import exchange_bytes, shared_tile_bytes

MOST_CANDIDATES = 8
VECTOR = 4  # Words that move together.
K_PADDING = 64  # Of a main loop over fragments, whose K is padded to a multiple of it.
LONGEST_IN_SOFTWARE = 8192  # lavapipe limits the iterations of a thread's loops.


def padded_k(k: int) -> int:
    return k + -k % K_PADDING


class Extent(NamedTuple):
    """The result of a 3 x 3 convolution with a stride of one, and that convolution's dilation."""

    height: int
    width: int
    dilation: int


class Problem(NamedTuple):
    """Typical sizes, and how they are multiplied."""

    batch: int
    rows: int
    columns: int
    k: int
    arithmetic: Arithmetic
    has_fragments: bool = False  # The right operand skips shared memory.
    gathers: bool = False  # The left one is a convolution's windows.
    image: Extent | None = None  # Set if blocks of it could be loaded with their halo instead.
    has_static_k: bool = True


@dataclass(frozen=True)
class Blocking:
    rows: int
    columns: int
    k: int
    down: int  # Threads, or subgroups for MMAs, along each side of the block.
    across: int
    transposes: bool = True  # Whether the left shared tile is turned to lie along its rows, for plain registers.
    split_k: int = 1  # Workgroups that share K, and whose partial sums are added by a second kernel.
    # The rest are for a main loop over fragments.
    slices: int = 1  # Subgroups that share K.
    depth: int = 1  # Iterations whose operands are in registers, or on their way there.
    steps: int = 2  # B is loaded in this many parts for each iteration.
    loads_first: bool = False  # A step's loads precede its barrier, so they start sooner and take more registers.
    has_halo: bool = False  # The rows are a block of an image, for `halo.py`.

    def threads(self, arithmetic: Arithmetic) -> int:
        return self.down * self.across * self.slices * arithmetic.lanes

    def shared_bytes(self, problem: Problem) -> int:
        type = problem.arithmetic.operand
        sides, k = [self.rows, self.columns], self.k
        tiles = sum(max(shared_tile_bytes(type, side, k, along) for along in (True, False)) for side in sides)
        return tiles + exchange_bytes(problem.arithmetic.matrix, self.down * self.across)

    def registers(self, arithmetic: Arithmetic) -> int:
        """An estimate for one thread, where both operands pass through shared memory."""
        threads, rows, columns = self.threads(arithmetic), self.rows // self.down, self.columns // self.across
        return (
            registers.accumulators(arithmetic.sum, self.rows * self.columns, threads)
            + registers.partial_sums(arithmetic.operand, self.rows * self.columns, threads)
            + registers.staged(arithmetic.operand, (self.rows + self.columns) * self.k, threads)
            + registers.operands(arithmetic, rows, columns, self.k, k_major=not self.transposes)
            + registers.ADDRESSES
        )


# Each with the share of the device's peak that its main loop reaches, as measured on an H200.
SCALAR_BLOCKS = {
    Blocking(128, 128, 16, 16, 16): 0.76,
    Blocking(128, 64, 16, 16, 8): 0.75,
    Blocking(64, 128, 16, 8, 16): 0.76,
    Blocking(64, 64, 16, 8, 16): 0.66,
    Blocking(128, 32, 16, 16, 8): 0.61,
    Blocking(64, 32, 16, 16, 8): 0.50,
    Blocking(32, 64, 16, 8, 16): 0.52,
    Blocking(32, 32, 32, 16, 8, transposes=False): 0.35,
    Blocking(16, 64, 32, 8, 16, transposes=False): 0.34,
    Blocking(128, 16, 16, 32, 4): 0.34,
    Blocking(32, 32, 8, 8, 8): 0.30,
}
# On an H100, where a few follow their neighbours. K counts words, and so does the peak.
# Threads hold half as many sums, since one of packed halves takes two registers.
PACKED_BLOCKS = {
    Blocking(64, 128, 16, 16, 16): 0.66,
    Blocking(128, 64, 16, 16, 16): 0.62,
    Blocking(64, 64, 16, 8, 16): 0.64,
    Blocking(64, 64, 16, 16, 16): 0.65,
    Blocking(128, 32, 16, 16, 8): 0.59,
    Blocking(128, 32, 8, 16, 8): 0.50,
    Blocking(64, 32, 16, 16, 8): 0.56,
    Blocking(32, 64, 16, 8, 16): 0.58,
    Blocking(32, 32, 16, 8, 8): 0.54,
    Blocking(32, 32, 16, 16, 8, transposes=False): 0.43,
    Blocking(16, 64, 16, 8, 16, transposes=False): 0.45,
    Blocking(128, 16, 16, 32, 4): 0.47,
    Blocking(32, 32, 8, 8, 8): 0.42,
}
MMA_BLOCKS = {
    Blocking(128, 128, 64, 2, 2): 0.62,
    Blocking(128, 128, 64, 2, 4): 0.57,
    Blocking(128, 128, 32, 2, 4): 0.50,
    Blocking(128, 128, 16, 2, 4): 0.36,
    Blocking(128, 64, 64, 2, 2): 0.44,
    Blocking(128, 64, 64, 4, 2): 0.41,
    Blocking(128, 64, 32, 2, 2): 0.37,
    Blocking(64, 64, 64, 2, 2): 0.33,
    Blocking(64, 64, 32, 2, 2): 0.26,
    Blocking(128, 32, 32, 4, 1): 0.22,
    Blocking(64, 32, 64, 4, 1): 0.22,
    Blocking(32, 64, 64, 2, 2): 0.22,
    Blocking(32, 32, 128, 2, 2): 0.16,
    Blocking(32, 32, 64, 2, 2): 0.16,
    Blocking(128, 16, 32, 4, 1): 0.12,
    Blocking(32, 32, 32, 2, 1): 0.12,
}
# Where registers are scarce, more threads share a block. These shares were not timed: they follow the entries above,
# and the compilers' estimates of cycles.
LEAN_SCALAR_BLOCKS = SCALAR_BLOCKS | {
    Blocking(128, 128, 16, 32, 16): 0.70,
    Blocking(128, 64, 16, 16, 16): 0.68,
    Blocking(64, 128, 16, 16, 16): 0.68,
}
LEAN_MMA_BLOCKS = MMA_BLOCKS | {
    Blocking(128, 128, 16, 4, 4): 0.40,
    Blocking(128, 64, 32, 4, 4): 0.31,
    Blocking(64, 64, 32, 2, 4): 0.24,
    Blocking(128, 32, 32, 4, 2): 0.20,
    Blocking(64, 32, 32, 4, 2): 0.16,
    Blocking(32, 64, 32, 2, 4): 0.16,
    Blocking(32, 32, 32, 2, 2): 0.12,
    Blocking(128, 16, 32, 8, 1): 0.11,
}

# The model counts cycles of one compute unit. Only the ratios matter.
LOAD_LATENCY, WORKGROUP_LATENCY, SUM_LATENCY = 550, 2500, 30
# Of PACKED_BLOCKS, whose threads hold few sums: for an iteration, for each product in it, and for each sum.
PACKED_LATENCIES = 150, 3.7, 96


def _takes_packed_blocks(arithmetic: Arithmetic, capabilities: Capabilities) -> bool:
    """Also true of bytes on GPUs like the one that was timed, where a dot product takes as long as two FMAs."""
    return arithmetic.operand is F16X2 or (arithmetic.operand is I8X4 and not registers.is_scarce(capabilities))


def estimated_cycles(problem: Problem, blocking: Blocking, efficiency: float, capabilities: Capabilities) -> float:
    """A unit is either busy, or waiting with too few workgroups to hide latency; the result blends the two."""
    arithmetic, units, architecture = problem.arithmetic, capabilities.compute_units, capabilities.architecture
    peak = arithmetic.matrix.multiply_adds if arithmetic.matrix else architecture.unit_lanes
    threads, area = blocking.threads(arithmetic), blocking.rows * blocking.columns
    blocks = problem.batch * math.ceil(problem.rows / blocking.rows) * math.ceil(problem.columns / blocking.columns)
    queued = math.ceil(blocks * blocking.split_k / units)
    held = area + registers.partial_sums(arithmetic.operand, area, 1) + 56 * threads
    resident = max(1, min(queued, architecture.unit_registers // held))
    iterations = math.ceil(problem.k / blocking.k / blocking.split_k)
    iteration, sums = area * blocking.k / (peak * efficiency), area / threads
    output = area * (4 if blocking.split_k > 1 else arithmetic.operand.bytes) / architecture.unit_bytes
    if _takes_packed_blocks(arithmetic, capabilities):
        load, product, ending = PACKED_LATENCIES
        waiting = queued / resident * (iterations * (load + product * blocking.k * sums) + ending * sums)
    else:
        alone = iterations * (LOAD_LATENCY + iteration / 4) + WORKGROUP_LATENCY + SUM_LATENCY * sums
        waiting = math.ceil(queued / resident) * alone
    cycles = math.hypot(queued * (iterations * iteration + output), waiting)
    partial_sums = 4 * blocking.split_k * problem.batch * problem.rows * problem.columns / units
    return cycles + (
        capabilities.launch_cycles + 1.5 * partial_sums / architecture.unit_bytes if blocking.split_k > 1 else 0
    )


def _fits(problem: Problem, blocking: Blocking, capabilities: Capabilities) -> bool:
    return (
        blocking.threads(problem.arithmetic) <= capabilities.workgroup_size
        and blocking.shared_bytes(problem) <= capabilities.shared_bytes
    )


def _table(problem: Problem, capabilities: Capabilities) -> dict[Blocking, float]:
    """The blockings that fit the device's limits, and its registers if any does."""
    arithmetic, is_scarce = problem.arithmetic, registers.is_scarce(capabilities)
    if _takes_packed_blocks(arithmetic, capabilities):
        table = PACKED_BLOCKS
    elif is_scarce:
        table = LEAN_MMA_BLOCKS if arithmetic.matrix else LEAN_SCALAR_BLOCKS
    else:
        table = MMA_BLOCKS if arithmetic.matrix else SCALAR_BLOCKS
    fitting = [blocking for blocking in table if _fits(problem, blocking, capabilities)]
    if is_scarce:
        fitting = registers.within_budget(fitting, lambda each: each.registers(arithmetic), capabilities)
    return {blocking: table[blocking] for blocking in fitting}


def with_split_k(problem: Problem, blocking: Blocking) -> Iterator[Blocking]:
    yield blocking
    iterations = math.ceil(problem.k / blocking.k)
    for split_k in (2, 3, 4, 5, 6, 8, 12, 16, 32, 64):
        all_have_work = (split_k - 1) * math.ceil(iterations / split_k) < iterations
        if problem.k >= 2 * split_k * blocking.k and all_have_work:
            yield replace(blocking, split_k=split_k)


def _trimmed(problem: Problem, blocking: Blocking) -> Blocking:
    """The same with the shortest steps along K that need no more iterations. A short K would be mostly padding."""
    if problem.arithmetic.matrix or not (blocking.transposes and problem.has_static_k):
        return blocking
    iterations = math.ceil(problem.k / blocking.k)
    return replace(blocking, k=math.ceil(problem.k / iterations / VECTOR) * VECTOR)


def _in_software(problem: Problem) -> Blocking:
    """Software drivers load a lane at a time and compile slowly, so the main loop is kept short."""
    split_k = -(-problem.k // LONGEST_IN_SOFTWARE)
    if problem.arithmetic.matrix:
        return Blocking(32, 32, K_PADDING if problem.has_fragments else 16, 2, 1, split_k=split_k)
    is_large = min(problem.rows, problem.columns) >= 32 and problem.rows * problem.columns * problem.k > 1 << 20
    side = 32 if is_large else 16
    return Blocking(side, side, 4, 4, 4, split_k=split_k)


def _costs(problem: Problem, capabilities: Capabilities) -> dict[Blocking, float]:
    return {
        split: estimated_cycles(problem, split, efficiency, capabilities)
        for blocking, efficiency in _table(problem, capabilities).items()
        for split in with_split_k(problem, _trimmed(problem, blocking))
    }


def least_cycles(problem: Problem, capabilities: Capabilities) -> float:
    """The estimate for the best blocking, to weigh a GEMM against another algorithm."""
    return min(_costs(problem, capabilities).values())


def candidates(problem: Problem, capabilities: Capabilities) -> list[Blocking]:
    """The blockings that fit the device, the most promising first."""
    if not capabilities.is_gpu:
        return [_in_software(problem)]
    costs = _costs(problem, capabilities)
    ranked = sorted(costs, key=costs.__getitem__)
    best = ranked[:MOST_CANDIDATES]
    if registers.is_scarce(capabilities):  # The last resort, if the driver says that all the others spill.
        best.append(min(ranked, key=lambda each: each.registers(problem.arithmetic)))
    return best
