"""Sequences of tensors. The host keeps each as a list, and the tensors stay where they are.

No list is ever changed, since other values may be the same list. Only splitting and joining launch kernels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygpu.device.transfers import DeviceMemory, Tensor
from anygpu.executable import module
from anygpu_graph.errors import Error
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.pieces import check_lengths, item_position
from anygpu_graph.symbolic.shapes import axis_of, unsqueezed

from .frames import Frame
from .stacking import Runnable, reshaped


class SequenceStep:
    def __init__(self, step: module.SequenceStep, programs: Sequence[Runnable], memory: DeviceMemory) -> None:
        self._step, self._memory = step, memory
        self._program = None if step.graph is None else programs[step.graph]
        self._operation: Callable[..., Any] = OPERATIONS[step.operation]

    def run(self, frame: Frame) -> None:
        step = self._step
        try:
            frame.values[step.result] = self._operation(self, frame, *step.inputs)
        except Error as error:
            frame.check()  # A kernel's fault names its own node, and may be what made a position wrong.
            if type(error) is not Error:
                raise
            raise Error(f"{step.description}: {error}") from None

    def construct(self, frame: Frame, *tensors: int) -> list[Any]:
        return [_tensor(frame, value) for value in tensors]

    def identity(self, frame: Frame, sequence: int) -> list[Any]:
        return _items(frame, sequence)

    def length(self, frame: Frame, sequence: int) -> Known:
        return _known(len(_items(frame, sequence)))

    def at(self, frame: Frame, sequence: int, position: int) -> Any:
        items = _items(frame, sequence)
        return items[_place(frame, position, len(items), len(items) - 1)]

    def insert(self, frame: Frame, sequence: int, tensor: int, position: int | None = None) -> list[Any]:
        items, added = _items(frame, sequence), _tensor(frame, tensor)
        if items and items[0].dtype != added.dtype:
            raise Error(f"cannot add a tensor of {added.dtype} to a sequence of {items[0].dtype}")
        place = _place(frame, position, len(items), len(items))
        return [*items[:place], added, *items[place:]]

    def erase(self, frame: Frame, sequence: int, position: int | None = None) -> list[Any]:
        items = _items(frame, sequence)
        place = _place(frame, position, len(items), len(items) - 1)
        return items[:place] + items[place + 1 :]

    def split(self, frame: Frame, tensor: int, given: int | None = None) -> list[Any]:
        whole = _tensor(frame, tensor)
        axis = axis_of(self._step.axis, len(whole.shape))
        before, size, after = whole.shape[:axis], whole.shape[axis], whole.shape[axis + 1 :]
        lengths = [1] * size if given is None else _lengths(size, frame.on_host(given))
        blocks = _as_blocks(whole if isinstance(whole, Tensor) else self._memory.upload(whole), axis)
        pieces = []
        for start, length in zip(itertools.accumulate(lengths, initial=0), lengths):
            shape = (*before, *after) if given is None and self._step.changes_rank else (*before, length, *after)
            pieces.append(reshaped(self._launch(frame, blocks, _known([start, length])), shape))
        return pieces

    def concatenate(self, frame: Frame, sequence: int) -> Any:
        items, axis = _items(frame, sequence), self._step.axis
        if not items:
            raise Error("its sequence is empty")
        if self._step.changes_rank:
            items = [reshaped(item, unsqueezed(item.shape, [axis])) for item in items]
        first = items[0].shape
        axis = axis_of(axis, len(first))
        before, after = first[:axis], first[axis + 1 :]
        for item in items:
            if (len(item.shape), item.shape[:axis], item.shape[axis + 1 :]) != (len(first), before, after):
                raise Error(f"cannot join {list(first)} and {list(item.shape)} along axis {axis}")
        blocks = [_as_blocks(item, axis) for item in [item for item in items if item.shape[axis]] or items[:1]]
        while len(blocks) > 1:  # In pairs, so that one kernel serves any count and each element is copied log n times.
            joined = [self._launch(frame, *pair) for pair in zip(blocks[::2], blocks[1::2])]
            blocks = joined + blocks[2 * len(joined) :]
        return reshaped(blocks[0], (*before, blocks[0].shape[1], *after))

    def _launch(self, frame: Frame, *inputs: Any) -> Any:
        """Run this step's graph on blocks of shape (before, rows, after)."""
        program = self._program
        assert program
        inner = frame.nested(dict(zip(program.inputs, inputs)))
        for value, given in inner.values.items():
            if not isinstance(given, Known):
                inner.labels[value] = "before", (value, 1), "after"
        program.run(inner)
        return inner[program.outputs[0]]


OPERATIONS: dict[str, Callable[..., Any]] = {
    "ConcatFromSequence": SequenceStep.concatenate,
    "Identity": SequenceStep.identity,
    "OptionalGetElement": SequenceStep.identity,
    "SequenceAt": SequenceStep.at,
    "SequenceConstruct": SequenceStep.construct,
    "SequenceEmpty": SequenceStep.construct,
    "SequenceErase": SequenceStep.erase,
    "SequenceInsert": SequenceStep.insert,
    "SequenceLength": SequenceStep.length,
    "SplitToSequence": SequenceStep.split,
}


def _items(frame: Frame, value: int) -> list[Any]:
    if not isinstance(found := frame[value], list):
        raise Error("its input is no sequence")
    return found


def _tensor(frame: Frame, value: int) -> Any:
    if not hasattr(found := frame[value], "dtype"):
        raise Error("its input is no tensor")
    return found.array if isinstance(found, Known) else found


def _known(numbers: int | list[int]) -> Known:
    array = np.array(numbers, np.int64)
    return Known(array, array.dtype)


def _place(frame: Frame, position: int | None, length: int, last: int) -> int:
    """Without a position, it is the last. One that the device computed costs a wait."""
    numbers = (last,) if position is None else frame.items_of(position)
    if len(numbers) != 1 or not isinstance(numbers[0], int):
        raise Error("its position must be one integer")
    return int(item_position(numbers[0], length, last))


def _lengths(size: int, given: np.ndarray) -> list[int]:
    lengths = given.ravel().tolist()
    check_lengths(size, lengths, given.ndim)
    return lengths if given.ndim else [min(lengths[0], size - start) for start in range(0, size, lengths[0])]


def _as_blocks(tensor: Any, axis: int) -> Any:
    shape = tensor.shape
    return reshaped(tensor, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
