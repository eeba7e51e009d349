"""The equations of LSTM, GRU and RNN, for one hidden unit. `recurrent.py` runs them over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu_graph.errors import Error
from anygpu_shaders import maths
from anygpu_shaders.language import Index, Value, fma, where
from anygpu_shaders.maths import special

# By name: the function of x and its parameters, and their defaults, alpha first.
ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda x: maths.maximum(x, 0), ()),
    "tanh": (maths.tanh, ()),
    "sigmoid": (special.sigmoid, ()),
    "affine": (fma, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: where(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: where(x >= alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * maths.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: maths.clamp(fma(x, alpha, beta), 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: where(x < 0, alpha * maths.expm1(x), x), (1.0,)),
    "softsign": (lambda x: maths.divide(x, 1 + abs(x)), ()),
    "softplus": (special.softplus, ()),
}


class Activations:
    """A node's functions f, g and h, for each direction."""

    def __init__(
        self, names: Sequence[str], each: int, alphas: Sequence[float], betas: Sequence[float], clip: float | None
    ) -> None:
        self.each, self.clip, self.chosen = each, clip, []
        supplies = (iter(alphas), iter(betas))
        for name in names:
            if name.lower() not in ACTIVATIONS:
                raise Error(f"it has no activation {name!r}")
            function, defaults = ACTIVATIONS[name.lower()]
            self.chosen.append((function, [next(supply, default) for supply, default in zip(supplies, defaults)]))

    def __call__(self, number: int, direction: Index, x: Value) -> Value:
        x = x if self.clip is None else maths.clamp(x, -self.clip, self.clip)
        # Where both directions have one function, the language merges the two into one value.
        results = [function(x, *parameters) for function, parameters in self.chosen[number :: self.each]]
        return where(direction < 1, results[0], results[-1])


@dataclass
class Unit:
    """What a cell sees of one hidden unit at one step."""

    direction: Index
    inputs: Sequence[Value]  # By gate: the input's projection, with the biases.
    sums: Sequence[Value]  # By gate, for the products done so far: the recurrent part.
    state: Sequence[Value]  # The hidden value comes first.
    extras: Sequence[Value]  # Weights that belong to this unit alone.


@dataclass
class Cell:
    """A step multiplies the hidden state by the recurrent weights, then `advance` gives the next state.

    With `gated`, the last gate multiplies that function's result instead, after the others are known.
    """

    gates: int
    advance: Callable[[Unit], Sequence[Value]]
    gated: Callable[[Unit], Value] | None = None

    @property
    def early_gates(self) -> int:
        return self.gates - (self.gated is not None)


def simple_cell(activate: Activations) -> Cell:
    return Cell(1, lambda unit: [activate(0, unit.direction, unit.inputs[0] + unit.sums[0])])


def gated_cell(activate: Activations, linear_before_reset: int) -> Cell:
    """A GRU's cell. With `linear_before_reset`, the one extra is the last gate's recurrent bias."""

    def gate(unit: Unit, number: int) -> Value:
        return activate(0, unit.direction, unit.inputs[number] + unit.sums[number])

    def advance(unit: Unit) -> list[Value]:
        recurrent = gate(unit, 1) * sum(unit.extras, unit.sums[2]) if linear_before_reset else unit.sums[2]
        candidate, update = activate(1, unit.direction, unit.inputs[2] + recurrent), gate(unit, 0)
        return [fma(update, unit.state[0], (1 - update) * candidate)]

    return Cell(3, advance, None if linear_before_reset else lambda unit: gate(unit, 1) * unit.state[0])


def memory_cell(activate: Activations, input_forget: int) -> Cell:
    """An LSTM's cell.

    The gates are input, output, forget and cell. The extras, if any, are the first three's peepholes.
    """

    def gate(unit: Unit, number: int, memory: Value) -> Value:
        total = unit.inputs[number] + unit.sums[number]
        return activate(0, unit.direction, fma(unit.extras[number], memory, total) if unit.extras else total)

    def advance(unit: Unit) -> list[Value]:
        old = unit.state[1]
        admitted = gate(unit, 0, old)
        kept = 1 - admitted if input_forget else gate(unit, 2, old)
        new = fma(kept, old, admitted * activate(1, unit.direction, unit.inputs[3] + unit.sums[3]))
        return [gate(unit, 1, new) * activate(2, unit.direction, new), new]

    return Cell(4, advance)
