"""LSTM, GRU and RNN: ONNX's conventions, and the projection of the whole input by one GEMM."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import add
from typing import Any

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import context
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_kernels.tensor.movement import broadcast_to, concat, move_axis, narrow, permute, reshape
from anygpu_kernels.tensor.pointwise import convert, pointwise, widened
from anygpu_shaders.language import F32, Index, Value, as_index, where

from .cells import Activations, Cell, gated_cell, memory_cell, simple_cell
from .forwarding import with_attributes_of
from .quantizing import dequantize, dynamic_quantize
from .recurrence import Recurrence
from .recurrent_steps import launch_each_step, pays_to_launch
from .registry import operator
from .unsupported import MICROSOFT

DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _check_shapes(**wanted: tuple[LazyTensor | None, tuple[Dim, ...]]) -> None:
    for name, (tensor, shape) in wanted.items():
        if tensor and tensor.shape != shape:
            raise Error(f"its input {name} must have the shape {list(shape)}, not {list(tensor.shape)}")


def _projected(
    x: LazyTensor, weights: LazyTensor, bias: LazyTensor | None, cell: Cell, summed_gates: int
) -> LazyTensor:
    """Every gate's input, for all time steps at once.

    The recurrent biases of the first `summed_gates` gates are added here, once.
    """
    (steps, batches, depth), (directions, width, _) = x.shape, weights.shape
    units = width // cell.gates
    result = matmul(widened(x), permute(reshape(widened(weights), (directions * width, depth)), (1, 0)))
    result = reshape(result, (steps, batches, directions, cell.gates, units))
    if bias is None:
        return result.stored()

    def both(direction: Index, gate: Index, unit: Index) -> Value:
        own, recurrent = (bias[direction, half * width + gate * units + unit] for half in (0, 1))
        return own + where(gate < summed_gates, recurrent, 0)

    return pointwise(add, result, computed(result.shape[2:], result.dtype, both, [bias])).stored()


def _checked_lengths(lengths: LazyTensor, like: LazyTensor) -> LazyTensor:
    origin, steps = context().origin, like.shape[0]

    def element(batch: Index, _: Index) -> Value:
        length = lengths[batch]
        check((length >= 0) & (length <= as_index(steps)), origin, "a sequence's length is out of range")
        return length.to(like.dtype)

    return computed((lengths.shape[0], 1), like.dtype.register, element, [lengths], checks=True)


def _cell(
    op_type: str,
    directions: int,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> Cell:
    defaults = DEFAULT_ACTIVATIONS[op_type]
    names = (activations or defaults * 2)[: len(defaults) * directions]
    if len(names) < len(defaults) * directions:
        raise Error(f"it needs {len(defaults) * directions} activations, but has {len(names)}")
    activate = Activations(names, len(defaults), activation_alpha, activation_beta, clip)
    if op_type == "LSTM":
        return memory_cell(activate, input_forget)
    return gated_cell(activate, linear_before_reset) if op_type == "GRU" else simple_cell(activate)


def _slots(slots: Sequence[LazyTensor], shape: tuple[Dim, ...]) -> LazyTensor:
    """Stack the initial states and each unit's own weights, which fp16 mode must keep whole."""
    joined = concat([broadcast_to(widened(slot), (1, *shape)) for slot in slots], 0)
    return computed(joined.shape, joined.dtype, lambda *i: joined[i], [joined], width=Width.WHOLE)


@with_attributes_of(_cell)
def _layer(
    op_type: str,
    quantizes_state: bool,
    x: LazyTensor,
    weights: LazyTensor,
    recurrent: LazyTensor,
    bias: LazyTensor | None = None,
    lengths: LazyTensor | None = None,
    hidden: LazyTensor | None = None,
    memory: LazyTensor | None = None,
    peepholes: LazyTensor | None = None,
    *,
    outputs: Sequence[bool],
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[LazyTensor | None]:
    def by_time(tensor: LazyTensor) -> LazyTensor:
        return permute(tensor, (1, 0, 2)) if layout else tensor

    if direction not in DIRECTIONS:
        raise Error(f"it has no direction {direction!r}")
    if any(tensor and tensor.rank != 3 for tensor in (x, recurrent, hidden, memory)):
        raise Error("its input, weights and initial state must each have three axes")
    directions, units = DIRECTIONS[direction], int(hidden_size or recurrent.shape[2])
    cell = _cell(op_type, directions, linear_before_reset=linear_before_reset, **attributes)
    x, states = by_time(x), [each and by_time(each) for each in (hidden, memory)]
    width, state_shape = cell.gates * units, (directions, x.shape[1], units)
    _check_shapes(
        W=(weights, (directions, width, x.shape[2])),
        R=(recurrent, (directions, width, units)),
        B=(bias, (directions, 2 * width)),
        sequence_lens=(lengths, x.shape[1:2]),
        initial_h=(states[0], state_shape),
        initial_c=(states[1], state_shape),
        P=(peepholes, (directions, 3 * units)),
    )
    slots = [each or from_array(0, x.dtype) for each in states[: 2 if op_type == "LSTM" else 1]]
    count = len(slots)
    extras = [narrow(peepholes, 1, gate * units, units) for gate in range(3)] if peepholes else []
    extras += [narrow(bias, 1, 2 * width - units, units)] if bias and linear_before_reset else []
    slots += [reshape(extra, (directions, 1, units)) for extra in extras]
    slots += [_checked_lengths(lengths, x)] if lengths else []
    start = _slots(slots, state_shape)
    inputs = _projected(x, weights, bias, cell, cell.gates - bool(linear_before_reset))
    is_reverse = direction == "reverse"
    recurrence = Recurrence(cell, inputs, widened(recurrent), start, count, bool(lengths), is_reverse, quantizes_state)
    run = launch_each_step if pays_to_launch(recurrence) else Recurrence.run
    history, finals = run(recurrence, outputs[0])
    history = history and convert(move_axis(history, 2, 0) if layout else history, x.dtype)
    return [history, *(convert(by_time(final), x.dtype) for final in finals)]


for _op_type in DEFAULT_ACTIVATIONS:
    operator(_op_type)(functools.partial(_layer, _op_type, False))


def _dequantized_weights(weights: LazyTensor, scale: LazyTensor, zero: LazyTensor) -> LazyTensor:
    """From (direction, input, gate and unit) to LSTM's order. Each direction has one scale, or one for each column."""
    if weights.rank != 3 or scale.shape != zero.shape or scale.shape not in (weights.shape[:1], weights.shape[::2]):
        raise Error(f"scales of shape {list(scale.shape)} do not fit weights of shape {list(weights.shape)}")

    def element(value: Value, step: Value, shift: Value) -> Value:
        return (value.to(F32) - shift.to(F32)) * step

    by_column = (reshape(each, [weights.shape[0], 1, *(each.shape[1:] or [1])]) for each in (scale, zero))
    return permute(pointwise(element, weights, *by_column, dtype=F32, cost=2), (0, 2, 1))


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
@with_attributes_of(_layer)
def dynamic_quantize_lstm(
    x: LazyTensor, weights: LazyTensor, recurrent: LazyTensor, *inputs: Any, **attributes: Any
) -> list[LazyTensor | None]:
    """`inputs` are LSTM's five optional ones, then a scale and a zero point for each of the two weights.

    Each sequence's state gets a scale of its own, as in onnxruntime when it has a thread for each sequence.
    """
    if len(inputs) != 9 or not all(inputs[5:]):
        raise Error("each of its weights needs a scale and a zero point")
    weights = _dequantized_weights(weights, *inputs[5:7])
    recurrent = _dequantized_weights(recurrent, *inputs[7:])
    return _layer("LSTM", True, dequantize(*dynamic_quantize(x)), weights, recurrent, *inputs[:5], **attributes)
