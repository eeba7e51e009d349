"""Choosing how a quantised GEMV shares its columns and K among threads."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from anygpu_kernels.gemm import registers
from anygpu_shaders.language import Capabilities

from .gemv import Geometry
from .mma import LINES, QUAD, WARP
from .multipliers import IntegerMultiplier, MmaMultiplier, Multiplier

MOST_ROWS_TOGETHER = 4  # More rows go to other workgroups, which find the weights in the cache.


class Problem(NamedTuple):
    """Typical sizes. `weights` matrices of one shape are multiplied together, in chunks of `length` codes."""

    matrices: int
    rows: int
    n: int
    k: int
    weights: int
    length: int
    multiplier: type[Multiplier]


def fitted(problem: Problem, device: Capabilities, across: int, along: int, columns: int, steps: int) -> Geometry:
    """The geometry nearest to this one that the problem can fill and the device can hold."""
    chunks, rows = -(-problem.k // problem.length), min(problem.rows, MOST_ROWS_TOGETHER)
    while along > 1 and (along * QUAD >= 2 * chunks or across * along * WARP > device.workgroup_size):
        along //= 2
    across = min(across, device.workgroup_size // (along * WARP))
    per_thread = -(-chunks // (along * QUAD))
    iterations = -(-per_thread // steps)
    geometry = Geometry(across, along, columns, -(-per_thread // iterations), rows, stages_all=True)
    if _shared_bytes(problem, geometry, iterations) <= device.shared_bytes:
        return geometry
    geometry = replace(geometry, stages_all=False)
    while _shared_bytes(problem, geometry, 1) > device.shared_bytes:
        if geometry.steps > 1:
            geometry = replace(geometry, steps=geometry.steps // 2)
        elif geometry.along > 1:
            geometry = replace(geometry, along=geometry.along // 2)
        else:
            geometry = replace(geometry, across=geometry.across // 2)
    return geometry


def _shared_bytes(problem: Problem, geometry: Geometry, iterations: int) -> int:
    staged = iterations * geometry.chunks * problem.length * problem.multiplier.element_bytes
    partial_sums = 4 * geometry.threads * geometry.columns * problem.weights
    statistics = 4 * geometry.threads
    return geometry.rows * (staged + partial_sums + statistics) + 256


def candidates(problem: Problem, device: Capabilities) -> list[Geometry]:
    """The geometries to try, the most promising first."""
    columns = 2 // problem.weights
    if not device.is_gpu:  # Software drivers compile slowly: keep the loop short.
        return [fitted(problem, device, 1, 2, columns if problem.multiplier is MmaMultiplier else 1, 1)]
    workgroups = problem.matrices * problem.n // (columns * LINES)
    deep, short, wide = (1, 8, columns, 2), (1, 4, columns, 2), (2, 4, 2 * columns, 1)
    shapes = [deep, short, wide, (2, 4, columns, 1)]
    if workgroups >= 4 * device.compute_units:  # With plenty, each can do more work for the activations that it stages.
        shapes.insert(0, wide if problem.rows > 2 else short if problem.k <= 2048 else deep)
    if registers.is_scarce(device) and problem.multiplier is not MmaMultiplier:
        # Integer dot products hold a whole chunk of each row's activations, which leaves room for only one column.
        is_crowded = problem.multiplier is IntegerMultiplier and problem.rows > 2
        shapes.insert(0 if is_crowded else len(shapes), (2, 4, 1, 1))
    return [fitted(problem, device, *shape) for shape in shapes]
