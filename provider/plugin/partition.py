"""Running a group of nodes, when onnxruntime calls the node that stands for it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.frames import Frame
from anygpu.program import Program
from anygpu.transfers import Tensor

from . import abi
from .abi import api, get
from .memory import SMALL, Stored, Writer, read


class Partition:
    def __init__(self, program: Program, struct: Any) -> None:
        self.program, self._struct, self.address = program, struct, abi.address_of(struct)
        self._inputs, self._outputs = list(program.graph.inputs), list(program.graph.outputs)
        # Only later do we learn which outputs go to the host. The small ones that did last time come with the run.
        self._fetched: set[ir.Value] = set()

    def compute(self, context: int) -> None:
        frame, memory = Frame({}), self.program.engine.memory
        for number, value in enumerate(self._inputs):
            stored, _ = read(get(api.KernelContext_GetInput, context, number))
            if stored.was_read and stored.array is not None and not stored.tensor:  # It is bound, and here to stay.
                stored.tensor = memory.upload(stored.array)
            stored.was_read = True
            frame.values[value] = stored.tensor or stored.array
            if stored.array is not None:
                frame.copies[value] = stored.array
        downloads, self._fetched = self._fetched, set()
        self.program.run(frame, downloads)
        for outcome in frame.outcomes:
            outcome.check()
        writer, note_fetch = Writer(), self._fetched.add
        for number, value in enumerate(self._outputs):
            result = frame[value]
            if is_tensor := type(result) is Tensor:
                on_fetch = functools.partial(note_fetch, value) if result.nbytes < SMALL else None
                stored = Stored(result, frame.copies.get(value), on_fetch)
            else:
                stored = Stored(None, result := np.asarray(frame.on_host(value)))
            output = get(api.KernelContext_GetOutput, context, number, result.shape, len(result.shape))
            writer.write(get(api.GetTensorData, output), stored, not is_tensor)
        writer.finish()
