"""Stacking the rows that a loop's body produces, on the device, without knowing how many will come."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from anygpu.device.transfers import Tensor
from anygpu_graph.errors import Error
from anygpu_graph.nodes import describe
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.shapes import axis_of

from .frames import Frame, Label

if TYPE_CHECKING:
    from .program import Program


class Stacker:
    """One scan output of a Loop or a Scan. Its program joins two blocks of shape (before, rows, after)."""

    def __init__(self, node: ir.Node, row: ir.Value, parent: Program) -> None:
        self.node, self.row, self.axis, self.backwards = node, row, 0, False
        blocks = [ir.Value(name=name, type=row.type) for name in ("first", "second")]
        join = ir.node("Concat", blocks, {"axis": 1}, version=node.version, metadata_props=dict(node.metadata_props))
        self.program = parent.nested(ir.Graph(blocks, join.outputs, nodes=[join]))

    def start(self) -> Stack:
        return Stack(self)


class Stack:
    """Blocks of equal length are joined at once, like the carries of a binary counter, so few buffers are alive."""

    def __init__(self, stacker: Stacker) -> None:
        self.stacker = stacker
        self.blocks: list[Any] = []
        self.shape: tuple[int, ...] = ()
        self.labels: tuple[Label, ...] = ()

    def push(self, frame: Frame) -> None:
        value, blocks = self.stacker.row, self.blocks
        row = frame[value].array if isinstance(frame[value], Known) else frame[value]
        if not blocks:
            self.shape = row.shape
            self.labels = frame.labels_of(value) if frame.values.get(value) is row else (None,) * len(row.shape)
        elif row.shape != self.shape:
            problem = f"its scan output {value.name!r} changes shape from {list(self.shape)} to {list(row.shape)}"
            raise Error(f"{describe(self.stacker.node)}: {problem}")
        axis = self._axis()
        blocks.append(_reshaped(row, (math.prod(row.shape[:axis]), 1, math.prod(row.shape[axis:]))))
        while len(blocks) > 1 and blocks[-1].shape == blocks[-2].shape:
            self._join(frame)

    def finish(self, frame: Frame, value: ir.Value) -> None:
        """Leave the whole stack in the frame."""
        while len(self.blocks) > 1:
            self._join(frame)
        whole = self.blocks[0] if self.blocks else self._no_rows()
        axis = self._axis()
        frame.values[value] = _reshaped(whole, (*self.shape[:axis], whole.shape[1], *self.shape[axis:]))
        frame.labels[value] = (*self.labels[:axis], (value, axis), *self.labels[axis:])

    def _no_rows(self) -> np.ndarray:
        """The body never ran, so all that is known of a row is what the model declares."""
        row = self.stacker.row
        if row.dtype is None:
            raise Error(f"{describe(self.stacker.node)}: it made no turn, and {row.name!r} has no declared type")
        self.shape = tuple(max(size, 0) if isinstance(size, int) else 0 for size in row.shape or ())
        self.labels = (None,) * len(self.shape)
        return np.zeros((0, 0, 0), row.dtype.numpy())

    def _axis(self) -> int:
        try:
            return axis_of(self.stacker.axis, len(self.shape) + 1)
        except Error as error:
            raise Error(f"{describe(self.stacker.node)}: {error}") from None

    def _join(self, frame: Frame) -> None:
        program, axis = self.stacker.program, self._axis()
        pair = self.blocks[-2:][:: -1 if self.stacker.backwards else 1]
        inner = Frame(dict(zip(program.graph.inputs, pair)), frame.deferred_errors)
        before, after = ("before" if any(self.labels[:axis]) else None), ("after" if any(self.labels[axis:]) else None)
        inner.labels = {value: (before, value.name, after) for value in program.graph.inputs}
        program.run(inner)
        self.blocks[-2:] = [inner[program.graph.outputs[0]]]


def _reshaped(given: Any, shape: tuple[int, ...]) -> Any:
    return given._viewed_as(shape, given.dtype) if isinstance(given, Tensor) else given.reshape(shape)
