"""Running a group of nodes, when onnxruntime calls the node that stands for it."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from anygpu.device.transfers import SMALLEST_LENT, Tensor
from anygpu.execute.model import LoadedModel

from . import abi, contents
from .abi import api, get


class Partition:
    """It only submits the work. The wait comes when onnxruntime copies an output, and hides the calls before that."""

    def __init__(self, model: LoadedModel, struct: Any) -> None:
        self.model, self._struct, self.address = model, struct, abi.address_of(struct)
        self._inputs, self._outputs = model.main.inputs, model.main.outputs
        # Only later do we learn which outputs go to the host. The small ones that did last time come with the run.
        self._fetched = [False] * len(self._outputs)

    def compute(self, context: int) -> None:
        frame, memory = self.model.frame([]), self.model.engine.memory
        for number, value in enumerate(self._inputs):
            tensor, array = contents.read(get(api.KernelContext_GetInput, context, number), memory)
            frame.values[value] = tensor or array
            if tensor and array is not None:
                frame.copies[value] = array
        fetched, self._fetched = self._fetched, [False] * len(self._outputs)
        self.model.main.run(frame, set(itertools.compress(self._outputs, fetched)))
        note_fetch = self._fetched.__setitem__
        fetches: list[contents.Fetch] = []
        for number, value in enumerate(self._outputs):
            result = frame[value]
            if type(result) is not Tensor:
                frame.check()
                result = np.asarray(frame.on_host(value))
                contents.write_bytes(abi.output_address(context, number, result.shape), result.tobytes())
                continue
            address, size = abi.output_address(context, number, result.shape), result.nbytes
            # A fault travels with the tensor to whoever reads it, unless that would be after the run has returned.
            if frame.deferred_errors and (
                result._deferred_errors is not frame.deferred_errors or contents.is_bound(address)
            ):
                frame.check()
            on_fetch = functools.partial(note_fetch, number, True) if size < SMALLEST_LENT else None
            contents.write(address, size, contents.Stored(size, result, None, on_fetch), fetches)
        if fetches:
            contents.fetch(fetches)
