"""An input and an output that are bound to one OrtValue, as a past and its present are. The input is then donated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from anygpu.device.transfers import Tensor
from anygpu.execute.frames import Frame
from anygpu.execute.program import Program

from . import abi, contents

Port = tuple[int, int]  # A position of onnxruntime's, and the model's value.


class SharedBindings:
    """onnxruntime tells an output's address only when given its shape. So a run learns the pairs for the next one."""

    def __init__(self, program: Program, inputs: Sequence[Port]) -> None:
        self._program, self._inputs = program, inputs
        self._pairs: dict[Port, Port] = {}  # By output.

    def donate(self, context: int, frame: Frame) -> None:
        """Before a run, donate the inputs whose memory its outputs replace, unless anything else holds that memory."""
        if not self._pairs:
            return
        uses = Counter(each._allocation for each in frame.values.values() if type(each) is Tensor)

        def is_free(given: object) -> bool:
            return type(given) is Tensor and uses[given._allocation] == 1 and not contents.is_shared(given)

        pairs = {output: port for output, port in self._pairs.items() if is_free(frame.values[port[1]])}
        frame.donated = tuple(sorted(value for _, value in pairs.values()))
        found = self._program.plan_for(frame) if pairs else None
        shapes = {}
        if found:
            _, plan, sizes = found
            shapes = {each.value: shape for each, (shape, _, _) in zip(plan.executable.outputs, sizes.outputs)}
        donated = []
        for (output, result), (position, value) in pairs.items():
            shape = frame.values[value].shape
            if shapes.get(result) == shape and abi.output_address(context, output, shape) == _address(
                context, position
            ):
                donated.append(value)
        frame.donated = tuple(sorted(donated))

    def learn(self, context: int, bound: dict[int, Port]) -> None:
        """After a run, note which of the outputs at these addresses had an input's."""
        if bound or self._pairs:
            addresses = {_address(context, port[0]): port for port in self._inputs}
            self._pairs = {output: addresses[address] for address, output in bound.items() if address in addresses}


def _address(context: int, position: int) -> int:
    return abi.describe_input(context, position)[2]
