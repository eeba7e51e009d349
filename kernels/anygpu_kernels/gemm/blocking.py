"""Choosing how to cut a matrix product into groups, from the device's capabilities and a small cost model."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu_shaders.language import F16, Capabilities, Scalar, cooperative

from .shared_tiles import shared_tile_bytes

MOST_CANDIDATES = 8
SHORTEST_TURN = 64  # Of a main loop over fragments, whose depth is padded to a multiple of it.
LONGEST_IN_SOFTWARE = 8192  # lavapipe limits the turns of a thread's loops.


def padded_depth(depth: int) -> int:
    return depth + -depth % SHORTEST_TURN


class Problem(NamedTuple):
    """Typical sizes, and the type in which the factors sit in shared memory: float16 means tensor cores."""

    batch: int
    rows: int
    columns: int
    depth: int
    type: Scalar
    has_fragments: bool = False  # The right factor skips shared memory.


@dataclass(frozen=True)
class Blocking:
    rows: int
    columns: int
    depth: int
    down: int  # Threads, or subgroups for tensor cores, along each side of the block.
    across: int
    transposes: bool = True  # Whether the left panel is turned to lie along its rows, for plain registers.
    splits: int = 1  # Groups that share the depth, and whose partial sums are added by a second kernel.

    def threads(self, type: Scalar, capabilities: Capabilities) -> int:
        return self.down * self.across * (capabilities.subgroup_size if type is F16 else 1)

    def shared_bytes(self, problem: Problem, capabilities: Capabilities) -> int:
        type = problem.type
        sides, depth = (
            ([self.rows], 2 * self.depth) if problem.has_fragments else ([self.rows, self.columns], self.depth)
        )
        panels = sum(max(shared_tile_bytes(type, side, depth, along) for along in (True, False)) for side in sides)
        hidden_layout = type is F16 and not capabilities.tile_layout_known
        return panels + hidden_layout * self.down * self.across * cooperative.EXCHANGE_BYTES


# Each with the share of the device's peak that its main loop reaches, as measured on an H200.
REGISTER_BLOCKS = {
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
TILE_BLOCKS = {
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
FRAGMENT_BLOCKS = {
    Blocking(64, 256, 64, 1, 4): 0.88,
    Blocking(128, 128, 64, 1, 4): 0.78,
    Blocking(96, 128, 64, 1, 4): 0.69,
    Blocking(64, 128, 64, 1, 4): 0.68,
    Blocking(64, 128, 128, 1, 4): 0.66,
    Blocking(48, 128, 128, 1, 4): 0.62,
    Blocking(48, 128, 64, 1, 4): 0.60,
    Blocking(32, 128, 64, 1, 4): 0.58,
    Blocking(32, 128, 128, 1, 4): 0.56,
    Blocking(64, 64, 64, 2, 2): 0.50,
    Blocking(32, 64, 64, 2, 2): 0.42,
    Blocking(32, 64, 128, 2, 2): 0.42,
    Blocking(32, 64, 192, 2, 2): 0.35,
    Blocking(16, 64, 128, 1, 2): 0.30,
}

# The model counts cycles of one compute unit. Only the ratios matter, and those are alike across GPUs.
PRODUCTS_PER_CYCLE = {False: 128, True: 1280}  # Without and with tensor cores.
BYTES_PER_CYCLE = 24
REGISTERS = 65_536
LOAD_LATENCY, FRAGMENT_LATENCY, GROUP_LATENCY, SUM_LATENCY = 550, 700, 2500, 30


def _cycles(problem: Problem, blocking: Blocking, efficiency: float, capabilities: Capabilities) -> float:
    """A unit is either busy, or waiting with too few groups to hide latency; the result blends the two."""
    type, units = problem.type, capabilities.compute_units
    threads, area = blocking.threads(type, capabilities), blocking.rows * blocking.columns
    blocks = problem.batch * math.ceil(problem.rows / blocking.rows) * math.ceil(problem.columns / blocking.columns)
    queued = math.ceil(blocks * blocking.splits / units)
    in_flight = (blocking.rows + blocking.columns * blocking.down) * blocking.depth // 2
    registers = area + (40 * threads + in_flight if problem.has_fragments else 56 * threads)
    resident = max(1, min(queued, REGISTERS // registers))
    iterations = math.ceil(problem.depth / blocking.depth / blocking.splits)
    iteration = area * blocking.depth / (PRODUCTS_PER_CYCLE[type is F16] * efficiency)
    output = area * (4 if blocking.splits > 1 else type.bytes) / BYTES_PER_CYCLE
    # Fragments are loaded only half a turn ahead, so less of the wait is hidden.
    lone_turn = FRAGMENT_LATENCY + iteration / 2 if problem.has_fragments else LOAD_LATENCY + iteration / 4
    alone = iterations * lone_turn + GROUP_LATENCY + SUM_LATENCY * area / threads
    cycles = math.hypot(queued * (iterations * iteration + output), math.ceil(queued / resident) * alone)
    partial_sums = 4 * blocking.splits * problem.batch * problem.rows * problem.columns / units
    return cycles + (capabilities.launch_cycles + 1.5 * partial_sums / BYTES_PER_CYCLE if blocking.splits > 1 else 0)


def _fits(problem: Problem, blocking: Blocking, capabilities: Capabilities) -> bool:
    padded = padded_depth(problem.depth)
    return (
        blocking.threads(problem.type, capabilities) <= capabilities.workgroup_size
        and blocking.shared_bytes(problem, capabilities) <= capabilities.shared_bytes
        and not (problem.has_fragments and padded % blocking.depth)  # Fragments are loaded with no mask.
    )


def candidates(problem: Problem, capabilities: Capabilities) -> list[Blocking]:
    """The blockings that fit the device, the most promising first."""
    if not capabilities.is_gpu:  # Software drivers load a lane at a time and compile slowly: keep the loop short.
        is_large = min(problem.rows, problem.columns) >= 32 and problem.rows * problem.columns * problem.depth > 1 << 20
        side = 32 if is_large else 16
        tiled = Blocking(32, 32, SHORTEST_TURN if problem.has_fragments else 16, 2, 1)
        plain = tiled if problem.type is F16 else Blocking(side, side, 4, 4, 4)
        return [replace(plain, splits=-(-problem.depth // LONGEST_IN_SOFTWARE))]
    costs = {}
    blocks = FRAGMENT_BLOCKS if problem.has_fragments else TILE_BLOCKS if problem.type is F16 else REGISTER_BLOCKS
    for blocking, efficiency in blocks.items():
        if _fits(problem, blocking, capabilities):
            iterations = math.ceil(problem.depth / blocking.depth)
            for splits in (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64):
                all_have_work = (splits - 1) * math.ceil(iterations / splits) < iterations
                if splits == 1 or (problem.depth >= 2 * splits * blocking.depth and all_have_work):
                    split = replace(blocking, splits=splits)
                    costs[split] = _cycles(problem, split, efficiency, capabilities)
    return sorted(costs, key=costs.__getitem__)[:MOST_CANDIDATES]
