"""Estimates of the registers that a thread needs in a main loop, so that blocks can be chosen not to spill."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from anygpu_shaders.ir.architectures import NVIDIA
from anygpu_shaders.language import F16X2, Capabilities, Scalar

from .arithmetic import Arithmetic

T = TypeVar("T")

ADDRESSES = 16  # Counters, addresses and masks.
STEPS_IN_FLIGHT = 2  # Compilers load the operands of the next step along K while they multiply this one's.


def is_scarce(device: Capabilities) -> bool:
    """Whether a thread has fewer registers than on the GPUs where the blocks were timed."""
    return device.architecture.registers < NVIDIA.registers


def within_budget(options: Sequence[T], estimate: Callable[[T], int], device: Capabilities) -> list[T]:
    """The options that a thread has registers for; failing that, those that need the fewest."""
    budget = max(device.architecture.registers, min(map(estimate, options), default=0))
    return [option for option in options if estimate(option) <= budget]


def accumulators(type: Scalar, elements: int, threads: int) -> int:
    """For a workgroup's block of sums."""
    return elements * type.register.bytes // 4 // threads


def partial_sums(type: Scalar, elements: int, threads: int) -> int:
    """For the packed halves that feed such a block, if the operands are of that type."""
    return elements // threads if type is F16X2 else 0


def staged(type: Scalar, elements: int, threads: int) -> int:
    """For a workgroup's blocks on their way to shared memory."""
    return -(-elements * type.bytes // 4 // threads)


def operands(arithmetic: Arithmetic, rows: int, columns: int, k: int, k_major: bool = False) -> int:
    """For what a thread, or with MMAs a subgroup, reads from shared tiles for its own rows and columns."""
    type, matrix = arithmetic.operand, arithmetic.matrix
    if matrix:
        elements = rows // matrix.m * matrix.a.length + columns // matrix.n * matrix.b.length
        return elements * type.bytes // 4 * min(k // matrix.k, STEPS_IN_FLIGHT)
    words = 4 if k_major else max(type.bytes // 4, 1)  # Along K, a thread loads a whole vector of each line.
    return (rows + columns) * words * STEPS_IN_FLIGHT
