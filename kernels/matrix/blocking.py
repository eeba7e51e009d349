"""Choosing how to cut a matrix product into groups, from the device's capabilities and a small cost model."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.shaders import F16, Capabilities, Scalar

from .panels import panel_bytes

MOST_CANDIDATES = 8


class Problem(NamedTuple):
    """Typical sizes, and the type in which the factors sit in shared memory: float16 means tensor cores."""

    batch: int
    rows: int
    columns: int
    depth: int
    type: Scalar


@dataclass(frozen=True)
class Blocking:
    rows: int
    columns: int
    depth: int
    down: int  # Threads, or subgroups for tensor cores, along each side of the block.
    across: int
    stages: int = 2
    transposes: bool = True  # Whether the left panel is turned to lie along its rows, for plain registers.
    splits: int = 1  # Groups that share the depth, and whose partial sums are added by a second kernel.

    def threads(self, type: Scalar, capabilities: Capabilities) -> int:
        return self.down * self.across * (capabilities.subgroup_size if type is F16 else 1)

    def shared_bytes(self, type: Scalar, capabilities: Capabilities) -> int:
        sides = (self.rows, self.columns)
        panels = sum(max(panel_bytes(type, side, self.depth, along) for along in (True, False)) for side in sides)
        hidden_layout = type is F16 and not capabilities.tile_layout_known
        return self.stages * panels + hidden_layout * self.down * self.across * 1024


# Each with the share of the device's peak that it reaches on a large product.
REGISTER_BLOCKS = {
    Blocking(128, 128, 16, 16, 16): 0.70,
    Blocking(128, 128, 8, 16, 16): 0.66,
    Blocking(128, 128, 16, 16, 16, transposes=False): 0.65,
    Blocking(128, 128, 8, 8, 16): 0.65,
    Blocking(128, 64, 16, 16, 8): 0.66,
    Blocking(128, 64, 16, 16, 8, transposes=False): 0.62,
    Blocking(64, 128, 16, 8, 16): 0.64,
    Blocking(128, 64, 16, 16, 16): 0.56,
    Blocking(64, 64, 16, 8, 16): 0.55,
    Blocking(64, 64, 16, 8, 16, transposes=False): 0.54,
    Blocking(64, 64, 32, 16, 16, transposes=False): 0.45,
    Blocking(128, 32, 16, 16, 8, transposes=False): 0.50,
    Blocking(64, 32, 32, 16, 8, transposes=False): 0.42,
    Blocking(32, 64, 32, 8, 16, transposes=False): 0.42,
    Blocking(32, 32, 32, 16, 8, transposes=False): 0.28,
    Blocking(16, 64, 32, 8, 16, transposes=False): 0.28,
    Blocking(128, 16, 16, 32, 4, transposes=False): 0.35,
    Blocking(32, 32, 8, 8, 8, transposes=False): 0.25,
}
TILE_BLOCKS = {
    Blocking(256, 128, 32, 4, 2, stages=1): 0.60,
    Blocking(128, 256, 32, 2, 4, stages=1): 0.59,
    Blocking(128, 128, 32, 2, 2): 0.58,
    Blocking(128, 128, 64, 2, 2, stages=1): 0.57,
    Blocking(128, 128, 32, 2, 4): 0.52,
    Blocking(128, 128, 64, 2, 4, stages=1): 0.52,
    Blocking(192, 128, 64, 4, 2, stages=1): 0.52,
    Blocking(128, 64, 32, 2, 2): 0.44,
    Blocking(128, 64, 64, 2, 2, stages=1): 0.44,
    Blocking(64, 128, 64, 2, 2, stages=1): 0.44,
    Blocking(64, 64, 64, 2, 2): 0.33,
    Blocking(64, 64, 32, 2, 2): 0.31,
    Blocking(128, 32, 32, 4, 1): 0.28,
    Blocking(64, 32, 64, 4, 1): 0.20,
    Blocking(32, 64, 64, 2, 2): 0.20,
    Blocking(32, 32, 128, 2, 2): 0.14,
    Blocking(16, 64, 64, 1, 4): 0.10,
    Blocking(32, 32, 32, 2, 1): 0.13,
}

# The model counts cycles of one compute unit. Only the ratios matter, and those are alike across GPUs.
PRODUCTS_PER_CYCLE = {False: 128, True: 1280}
BYTES_PER_CYCLE = 24
LOAD_LATENCY = 600
LAUNCH = 5000
REGISTERS = 65_536


def _cycles(problem: Problem, blocking: Blocking, efficiency: float, capabilities: Capabilities) -> float:
    type, units = problem.type, capabilities.compute_units
    threads, area = blocking.threads(type, capabilities), blocking.rows * blocking.columns
    blocks = problem.batch * math.ceil(problem.rows / blocking.rows) * math.ceil(problem.columns / blocking.columns)
    queued = math.ceil(blocks * blocking.splits / units)
    resident = max(1, min(queued, REGISTERS // (area + 64 * threads)))
    turns = math.ceil(problem.depth / blocking.depth / blocking.splits)
    turn = area * blocking.depth / (PRODUCTS_PER_CYCLE[type is F16] * efficiency)
    output = area * (4 if blocking.splits > 1 else type.bytes) / BYTES_PER_CYCLE
    busy = queued * (turns * turn + output)
    waiting = math.ceil(queued / resident) * (turns + 3) * LOAD_LATENCY
    partial_sums = 4 * blocking.splits * problem.batch * problem.rows * problem.columns / units / BYTES_PER_CYCLE
    return math.hypot(busy, waiting) + (LAUNCH + partial_sums if blocking.splits > 1 else 0)


def candidates(problem: Problem, capabilities: Capabilities) -> list[Blocking]:
    """The blockings that fit the device, the most promising first."""
    costs = {}
    for blocking, efficiency in (TILE_BLOCKS if problem.type is F16 else REGISTER_BLOCKS).items():
        fits = (
            blocking.threads(problem.type, capabilities) <= capabilities.group_size
            and blocking.shared_bytes(problem.type, capabilities) <= capabilities.shared_bytes
        )
        # A software driver's time goes into compiling, and that grows with the sums that a thread holds.
        held = blocking.rows * blocking.columns // blocking.threads(problem.type, capabilities)
        if fits and (capabilities.is_gpu or held <= (64 if problem.type is F16 else 16)):
            for splits in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64):
                if splits == 1 or problem.depth >= 2 * splits * blocking.depth:
                    split = replace(blocking, splits=splits)
                    costs[split] = _cycles(problem, split, efficiency, capabilities)
    return sorted(costs, key=costs.__getitem__)[:MOST_CANDIDATES]
