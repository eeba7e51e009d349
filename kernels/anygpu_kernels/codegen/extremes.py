"""An Extremes step inside a kernel."""

from __future__ import annotations

from functools import partial

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import current
from anygpu_shaders.language import F32, Array, Memory, Value, active, barrier, combine_across, thread_id, when, where
from anygpu_shaders.language.memory import spent
from anygpu_shaders.language.values import call

_larger = partial(call, Opcode.MAX)  # It passes over a NaN.


class RunningExtremes:
    """How far one thread's values have reached below and above zero."""

    def __init__(self) -> None:
        self._reach = Array(F32, 2, 0)

    def include(self, value: Value, mask: Value | bool) -> None:
        value = where(active() & mask, value.to(F32), 0)
        self._reach.assign([_larger(self._reach[0], -value), _larger(self._reach[1], value)])

    def publish(self, target: Memory) -> None:
        """Atomics on one address take turns, so a workgroup makes just one pair. Every thread must get here.

        Floats that have no sign compare as their bits do.
        """
        builder, thread = current(), thread_id()
        lanes = builder.capabilities.subgroup_size
        lanes = lanes if lanes and builder.workgroup_size % lanes == 0 else 1
        reach, pair = combine_across([self._reach[0], self._reach[1]], _larger, lanes), spent(F32, 2)
        barrier()
        with when(thread < 1):
            pair.store([(0, 0), (1, 0)])
        barrier()
        with when(thread % lanes < 1):
            for side, value in enumerate(reach):
                pair.exchange(side, abs(value), if_larger=True)
        barrier()
        with when(thread < 1):
            for side in (0, 1):
                target.exchange(side, pair[side], if_larger=True)
