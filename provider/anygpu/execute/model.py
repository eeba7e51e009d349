"""A loaded model: a program for each of its graphs, and its constants."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygpu.executable.module import Constant
from anygpu_graph.errors import reported_as
from anygpu_graph.weights.buffers import Buffers

from .frames import Frame
from .loader import Loader
from .plan import Plan
from .program import Program


class LoadedModel:
    def __init__(self, loader: Loader) -> None:
        self.loader, self.engine, self.module = loader, loader.engine, loader.module
        self.programs: list[Program] = []
        for number in range(len(self.module.graphs)):
            self.programs.append(Program(number, loader, self.programs))
        self.main = self.programs[-1]
        self.has_steps = any(graph.host_steps for graph in self.module.graphs)
        self.passed_through = frozenset(self.main.inputs).intersection(self.main.outputs)  # Inputs that are outputs.
        with reported_as(lambda: "the model's constants cannot be read"):
            self._constants = {value: _array(each, loader.buffers) for value, each in self.module.constants.items()}

    def frame(self, inputs: list[Any]) -> Frame:
        """A frame for one run of `main`."""
        return Frame(dict(zip(self.main.inputs, inputs)), self._constants)

    @property
    def plans(self) -> list[Plan]:
        """Those that are loaded, each once."""
        variants = [each for program in self.programs for segment in program.variants.values() for each in segment]
        return list(dict.fromkeys(each.target for each in variants if isinstance(each.target, Plan)))


def _array(constant: Constant, buffers: Buffers) -> np.ndarray:
    array = buffers.build(constant.weight) if constant.weight else np.array(constant.texts, object)
    array = array.reshape(constant.shape)
    array.flags.writeable = False
    return array
