"""Running a group of nodes, when onnxruntime calls the node that stands for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.device.transfers import SMALLEST_LENT, Tensor
from anygpu.execute.frames import Frame
from anygpu.execute.model import LoadedModel

from . import abi, contents
from .in_place import Port, SharedBindings


class Partition:
    """It only submits the work. The wait comes when onnxruntime copies an output, and hides the calls before that."""

    def __init__(self, model: LoadedModel, inputs: Sequence[str], outputs: Sequence[str], struct: Any) -> None:
        """The names are in onnxruntime's order. The model has them sorted."""
        self.model, self._struct, self.address = model, struct, abi.address_of(struct)
        self._memory = model.engine.memory
        self.input_names = sorted(inputs)
        self._inputs = _numbered(inputs, model.main.inputs)
        self._outputs = _numbered(outputs, model.main.outputs)
        # Only later do we learn which outputs go to the host. The small ones that did last time come with the run.
        self._fetched: set[int] = set()
        self._shared = SharedBindings(model.main, self._inputs)

    def compute(self, context: int) -> None:
        frame = self.model.frame([])
        values = frame.values
        for position, value in self._inputs:
            tensor, array = contents.read(context, position, self._memory)
            values[value] = tensor or array
            if tensor and array is not None:
                frame.copies[value] = array
        fetched: set[int] = set()
        downloads, self._fetched = self._fetched, fetched
        self._shared.donate(context, frame)
        given = list(values.values()) if self.model.has_steps else ()
        outputs = self._run(context, frame, downloads)
        taken = {each._allocation for each in given if type(each) is Tensor}  # Not those that were updated in place.
        bound: dict[int, Port] = {}
        fetches: list[contents.Fetch] = []
        for position, value in outputs:
            result = values.get(value)
            if type(result) is not Tensor:
                frame.check()
                array = np.asarray(frame.on_host(value))
                contents.write_bytes(abi.output_address(context, position, array.shape), array.tobytes())
                continue
            address, size = abi.output_address(context, position, result.shape), result.nbytes
            if contents.is_bound_on_device(address):
                bound[address] = position, value
            if result._allocation in taken:  # A host step has handed on an input, or another output.
                contents.share(result)
            taken.add(result._allocation)
            # A fault travels with the tensor to whoever reads it, unless that would be after the run has returned.
            if frame.deferred_errors and (
                result._deferred_errors is not frame.deferred_errors or contents.is_bound(address)
            ):
                frame.check()
            stored = contents.Stored(size, result, None, (fetched, value) if size < SMALLEST_LENT else None)
            contents.write(address, size, stored, fetches)
        self._shared.learn(context, bound)
        if fetches:
            contents.fetch(fetches)

    def _run(self, context: int, frame: Frame, downloads: set[int]) -> Sequence[Port]:
        """Return the outputs that are yet to be handed to onnxruntime."""
        self.model.main.run(frame, downloads)
        return self._outputs


def _numbered(names: Sequence[str], values: Sequence[int]) -> list[tuple[int, int]]:
    """Each position of onnxruntime's, with the model's value."""
    by_name = dict(zip(sorted(names), values, strict=True))
    return [(position, by_name[name]) for position, name in enumerate(names)]
