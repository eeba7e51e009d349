"""Stacking the rows that a loop's body produces, on the device, without knowing how many will come."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any, Protocol

import numpy as np

from anygpu.device.transfers import Tensor
from anygpu.executable.module import ScanOutput
from anygpu_graph.errors import Error
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.shapes import axis_of

from .frames import Frame, Label


class Runnable(Protocol):
    """A subgraph's program, as a host step sees it."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def run(self, frame: Frame, downloads: Container[int] = ()) -> None: ...


class Stack:
    """One scan output. Blocks of equal length are joined at once, like a counter's carries, so few buffers live."""

    def __init__(self, output: ScanOutput, join: Runnable, node: str) -> None:
        self._output, self._join_program, self._node = output, join, node
        self._blocks: list[Any] = []
        self._shape: tuple[int, ...] = ()
        self._labels: tuple[Label, ...] = ()

    def push(self, frame: Frame) -> None:
        (value, dims), blocks = self._output.row, self._blocks
        row = frame[value].array if isinstance(frame[value], Known) else frame[value]
        if not blocks:
            self._shape = row.shape
            self._labels = frame.labels_of(value, dims) if frame.values.get(value) is row else (None,) * len(row.shape)
        elif row.shape != self._shape:
            change = f"changes shape from {list(self._shape)} to {list(row.shape)}"
            raise Error(f"{self._node}: its scan output {self._output.name!r} {change}")
        axis = self._axis()
        blocks.append(reshaped(row, (math.prod(row.shape[:axis]), 1, math.prod(row.shape[axis:]))))
        while len(blocks) > 1 and blocks[-1].shape == blocks[-2].shape:
            self._join(frame)

    def finish(self, frame: Frame, value: int) -> None:
        """Leave the whole stack in the frame."""
        while len(self._blocks) > 1:
            self._join(frame)
        whole = self._blocks[0] if self._blocks else self._no_rows()
        axis = self._axis()
        frame.values[value] = reshaped(whole, (*self._shape[:axis], whole.shape[1], *self._shape[axis:]))
        frame.labels[value] = (*self._labels[:axis], (value, axis), *self._labels[axis:])

    def _no_rows(self) -> np.ndarray:
        """The body never ran, so all that is known of a row is what the model declares."""
        output = self._output
        if output.dtype is None:
            raise Error(f"{self._node}: it made no iteration, and {output.name!r} has no declared type")
        self._shape = tuple(size if isinstance(size, int) else 0 for size in output.row.dims or ())
        self._labels = (None,) * len(self._shape)
        return np.zeros((0, 0, 0), output.dtype)

    def _axis(self) -> int:
        try:
            return axis_of(self._output.axis, len(self._shape) + 1)
        except Error as error:
            raise Error(f"{self._node}: {error}") from None

    def _join(self, frame: Frame) -> None:
        program, axis = self._join_program, self._axis()
        pair = self._blocks[-2:][:: -1 if self._output.backwards else 1]
        inner = frame.nested(dict(zip(program.inputs, pair)))
        before = "before" if any(self._labels[:axis]) else None
        after = "after" if any(self._labels[axis:]) else None
        inner.labels = {value: (before, (value, 1), after) for value in program.inputs}
        program.run(inner)
        self._blocks[-2:] = [inner[program.outputs[0]]]


def reshaped(given: Any, shape: tuple[Any, ...]) -> Any:
    return given._viewed_as(shape, given.dtype) if isinstance(given, Tensor) else given.reshape(shape)
