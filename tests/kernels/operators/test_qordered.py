"""Operators of the transformer optimiser that only onnxruntime's CUDA provider runs, beside what they stand for."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnxruntime.transformers.fusion_utils import FusionUtils
from quantized_support import contrib, integers
from support import check, normal, on_onnxruntime, single

f32 = np.float32


def rounded(x, scale):
    return np.clip(np.rint(x / scale), -128, 127).astype(np.int8)


def by_column(weights):
    """As the optimiser stores them."""
    return numpy_helper.to_array(FusionUtils.transpose_2d_int8_tensor(numpy_helper.from_array(weights)))


def signed(*shape, seed=0):
    return integers(*shape, dtype=np.int8, seed=seed)


def test_gelu_and_layer_normalization(device):
    x, gamma, beta = signed(2, 3, 16), normal(16), normal(16, seed=1)
    (real,) = on_onnxruntime(*single("Gelu", x * f32(0.03)))
    check(device, *contrib("QOrderedGelu", x, f32(0.03), f32(0.017)), reference=lambda *_: [rounded(real, 0.017)])
    (real,) = on_onnxruntime(*single("LayerNormalization", x * f32(0.03), gamma, beta))
    model = contrib("QOrderedLayerNormalization", x, f32(0.03), gamma, beta, f32(0.02))
    check(device, *model, reference=lambda *_: [rounded(real, 0.02)])


def test_matmul(device):
    a, b, residual = signed(2, 3, 16), signed(16, 5, seed=1), signed(2, 3, 5, seed=2)
    scales, bias = 0.01 + abs(normal(5)) / 100, normal(5)
    expected = rounded((a * 0.02) @ (b * scales) + bias + residual * 0.03, 0.2)
    inputs = a, f32(0.02), by_column(b), scales, f32(0.2), bias, residual, f32(0.03)
    model = contrib("QOrderedMatMul", *inputs, fed=(0, 6), order_A=1, order_B=0, order_Y=1)
    check(device, *model, reference=lambda *_: [expected])


def test_attention(device):
    x, mask = signed(2, 5, 8), np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    weights, biases, scales = signed(3, 8, 12, seed=1), normal(3, 12), f32([0.031, 0.027, 0.043])
    q, k, v = (
        rounded((x * 0.011) @ (w * 0.007) + bias, scale).reshape(2, 5, 3, 4).transpose(0, 2, 1, 3) * np.float64(scale)
        for w, bias, scale in zip(weights, biases, scales)
    )
    powers = np.exp(rounded(q @ k.swapaxes(2, 3), 0.13) * 0.13 / 2) * mask[:, None, None]
    shares = rounded(powers / powers.sum(-1, keepdims=True), 0.0079) * 0.0079
    expected = rounded(shares @ v, 0.037).transpose(0, 2, 1, 3).reshape(2, 5, 12)
    inputs = x, f32(0.011), *scales, *map(by_column, weights), *f32([0.007] * 3), *biases, *f32([0.13, 0.0079, 0.037])
    orders = {"order_input": 1, "order_weight": 0, "order_output": 1}
    model = contrib("QOrderedAttention", *inputs, mask, fed=(0, 17), num_heads=3, **orders)
    check(device, *model, reference=lambda *_: [expected])


@pytest.mark.parametrize(
    "is_bidirectional, starts", [(1, [1, 2, 4]), (0, [1, 2, 3, 4, 5, 6, 7])], ids=["encoder", "decoder"]
)
def test_relative_position_bias(device, is_bidirectional, starts):
    """`starts` are the distances at which a bucket begins, for 8 buckets that reach to a distance of 8."""
    table, behind = normal(8, 3), np.arange(12)[:, None] - np.arange(12)
    buckets = np.searchsorted(starts, abs(behind) if is_bidirectional else behind, "right")
    expected = table[buckets + 4 * (behind < 0) * is_bidirectional].transpose(2, 0, 1)[None]
    inputs = table.T.reshape(8, 3), np.int64(12), np.int64(12)
    model = contrib("RelativePositionBias", *inputs, fed=(1, 2), max_distance=8, is_bidirectional=is_bidirectional)
    check(device, *model, reference=lambda *_: [expected])
