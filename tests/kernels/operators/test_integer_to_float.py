"""The operators of dynamically quantised models."""

import numpy as np
import pytest
from quantized_support import contrib, integers, small_weights
from support import check, normal, on_onnxruntime

f32 = np.float32


def by_column(*shape):
    return 0.002 + abs(normal(*shape, seed=7)) / 200


@pytest.mark.parametrize(
    "b, rest",
    [
        (small_weights(20, 6), (f32(0.01),)),
        (integers(20, 6), (by_column(6), integers(6, seed=2), normal(6))),
        (small_weights(2, 20, 6), (by_column(2, 1, 6), small_weights(2, 1, 6) // 8)),
    ],
)
def test_dynamic_quantize_matmul(device, b, rest):
    check(device, *contrib("DynamicQuantizeMatMul", normal(2, 5, 20), b, *rest))


@pytest.mark.parametrize(
    "rest, fed",
    [((f32(0.02), by_column(6), np.uint8(99), None, normal(6)), "all"), ((by_column(6), f32(0.02)), (0,))],
    ids=["every input", "scales swapped"],
)
def test_matmul_integer_to_float(device, rest, fed):
    check(device, *contrib("MatMulIntegerToFloat", integers(2, 5, 20), small_weights(20, 6), *rest, fed=fed))


@pytest.mark.parametrize("has_past", [False, True])
def test_attention(device, has_past):
    inputs = [integers(2, 3, 16), small_weights(16, 48), normal(48), f32(0.01)]
    if has_past:
        inputs += [f32(0.005), None, np.uint8(128), np.int8(2), normal(2, 2, 2, 4, 8)]
        model = contrib("QAttention", *inputs, fed=(0, 8), outputs="y present", num_heads=2, unidirectional=1)
    else:
        inputs += [by_column(48), np.int32([3, 2]), np.uint8(128), np.zeros(48, np.int8)]
        model = contrib("QAttention", *inputs, fed=(0, 5), num_heads=2, scale=0.2)
    check(device, *model)


@pytest.mark.parametrize("has_segments", [False, True])
def test_embeddings(device, has_segments):
    ids = np.int32([[4, 0, 9], [1, 1, 7]])
    tensors = [integers(*shape, seed=n) for n, shape in enumerate([(10, 8), (6, 8), (2, 8), (8,), (8,)])]
    scales, zeros = list(by_column(5)), list(integers(5))
    segment_ids, mask = ids % 2, np.int32([[1, 1, 1], [1, 0, 0]])
    if not has_segments:
        segment_ids = mask = tensors[2] = scales[2] = zeros[2] = None
    inputs = ids, segment_ids, *tensors, mask, *scales, *zeros
    check(device, *contrib("QEmbedLayerNormalization", *inputs, fed=(0, 1, 7), outputs="y lengths", epsilon=1e-3))


def lstm(x, units, directions=1, per_column=False, optional=(None,) * 5, **attributes):
    weights = small_weights(directions, x.shape[2], 4 * units), small_weights(directions, units, 4 * units, seed=2)
    shape = (directions, 4 * units) if per_column else (directions,)
    parameters = by_column(*shape), np.zeros(shape, np.int8) if per_column else np.full(shape, 3, np.int8)
    inputs = x, *weights, *optional, *parameters, *parameters
    return contrib("DynamicQuantizeLSTM", *inputs, outputs="y hidden memory", hidden_size=units, **attributes)


@pytest.mark.parametrize("steps, units", [(1, 5), (4, 5), (3, 40)])
def test_lstm_rounds_its_state_at_every_step(device, steps, units):
    states = normal(2, 1, units, seed=3), normal(2, 1, units, seed=4)
    optional = normal(2, 8 * units) / 4, np.int32([steps]), *states, normal(2, 3 * units, seed=5) / 4
    check(device, *lstm(normal(steps, 1, 8), units, 2, units > 5, optional, direction="bidirectional"))


def test_lstm_rounds_each_sequence_on_its_own(device):
    """Both sequences hold the extremes of the input, so that its scale is the same alone and together."""
    x = normal(4, 2, 8)
    x[0, :, :2] = -4, 4

    def one_by_one(*_):
        runs = [on_onnxruntime(*lstm(x[:, [row]], 6)) for row in range(2)]
        return [np.concatenate(parts, -2) for parts in zip(*runs)]

    check(device, *lstm(x, 6), reference=one_by_one)
