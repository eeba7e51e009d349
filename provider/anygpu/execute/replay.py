"""Repeating a run that updates all its device inputs in place, as a decoding step does.

Checking, donating and handing back each cache takes longer than a small model's kernels. While only the contents of
the host's arrays change, none of that can turn out differently, so a replay goes straight to the recording.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.device.transfers import Batch, Tensor
from anygpu_graph.symbolic.program import RUN_NUMBER

from .frames import Frame
from .model import LoadedModel
from .plan import Plan
from .sizes import Sizes


class Replay:
    """It overwrites the states, so only their one owner may use it."""

    def __init__(self, plan: Plan, sizes: Sizes, names: Sequence[str], feeds: Mapping[str, Any], result: int) -> None:
        """`names` are those of the plan's inputs. `result` is the position of the output that is wanted."""
        self._plan, self._sizes = plan, sizes
        executable, take = plan.executable, plan.engine.memory.buffers.take
        self._states = {name: feeds[name]._allocation for name in names if type(feeds[name]) is Tensor}
        self._arrays = [(slot, name) for slot, name in enumerate(names) if name not in self._states]
        held = {slot: self._states[name] for slot, name in enumerate(names) if name in self._states}
        edges = executable.slots[: executable.first_scratch]
        self._allocations = [held.get(slot) or take(sizes.numbers[each.bytes]) for slot, each in enumerate(edges)]
        self._buffers = tuple(allocation.buffer for allocation in self._allocations)
        self._slot = executable.outputs[result].slot
        self._shape, self._bytes, _ = sizes.outputs[result]
        self._dtype = np.dtype(executable.slots[self._slot].dtype)

    @staticmethod
    def of(model: LoadedModel, frame: Frame, result: int, updates: Mapping[int, int]) -> Replay | None:
        """The replay of this frame's run, if that updates each state in place. `updates` maps them to their outputs."""
        frame.donated = tuple(sorted(updates))
        found = model.main.plan_for(frame)
        if found is None:
            return None
        guards, plan, sizes = found
        executable = plan.executable
        if any(probe.reads_items for probe in guards.probes) or executable.sizes.reads(RUN_NUMBER):
            return None
        positions = {output.value: position for position, output in enumerate(executable.outputs)}
        for state, output in updates.items():
            position = positions.get(output)
            if position is None or state not in executable.inputs:
                return None
            is_in_place = executable.outputs[position].slot == executable.inputs.index(state)
            if not (is_in_place and sizes.outputs[position][0] == frame.values[state].shape):
                return None
        if result not in positions:
            return None
        ports = dict(zip(model.main.inputs, model.module.interface.inputs))
        feeds = {port.name: frame.values[value] for value, port in ports.items()}
        return Replay(plan, sizes, [ports[value].name for value in executable.inputs], feeds, positions[result])

    def serves(self, states: Mapping[str, Tensor]) -> bool:
        """Whether these tensors lie where the states did."""
        return all(states[name]._allocation is allocation for name, allocation in self._states.items())

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Tensor:
        """The arrays must have the frame's shapes and types. The result is valid until the next call."""
        plan, memory = self._plan, self._plan.engine.memory
        batch, frame = Batch(memory), Frame({}, {})
        memory.device.check()
        with plan.engine.lock:
            for slot, name in self._arrays:
                batch.upload(feeds[name], self._buffers[slot])
            staged = batch.download(self._buffers[self._slot], self._bytes)
            fence = plan.resubmit(batch, self._buffers, self._sizes, frame)
        result = Tensor(memory, self._shape, self._dtype, self._allocations[self._slot])
        result._deferred_errors, result._download = frame.deferred_errors, (fence, staged)
        return result
