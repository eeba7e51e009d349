"""onnxruntime's QOperator format. The integers must be the same as onnxruntime's, ties included."""

import ml_dtypes
import numpy as np
import pytest
from quantized_support import contrib, integers, small_weights
from support import build, check, node, normal, on_onnxruntime

import anygpu

f32 = np.float32
TYPES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def scaled(scale, zero, dtype=np.uint8):
    """A scale and a zero point, which is given as if for uint8."""
    return f32(scale), dtype(zero + np.iinfo(dtype).min)


@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize(
    "dtype, scales, fed", [(np.uint8, (0.25, 0.25, 0.5), (0, 3)), (np.int8, (0.031, 0.017, 0.043), "all")]
)
def test_every_pair_of_bytes(device, op_type, dtype, scales, fed):
    """The first scales make many ties, which an odd zero point rounds the other way."""
    a, b = np.indices((256, 256)).astype(dtype)
    first, second, result = (scaled(scale, zero, dtype) for scale, zero in zip(scales, (120, 131, 127)))
    check(device, *contrib(op_type, a, *first, b, *second, *result, fed=fed))


@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_broadcasting_without_zero_points(device, op_type):
    a, b = integers(2, 1, 5), integers(3, 1, seed=1)

    def model(zero):
        return contrib(op_type, a, f32(0.031), zero, b, f32(0.017), zero, f32(0.11), zero)

    check(device, *model(None), reference=lambda *_: on_onnxruntime(*model(np.uint8(0))))


@TYPES
@pytest.mark.parametrize("op_type, attributes", [("QLinearSigmoid", {}), ("QLinearLeakyRelu", {"alpha": 0.25})])
def test_activations_of_every_byte(device, op_type, attributes, dtype):
    result = scaled(1 / 256, 0, dtype) if op_type == "QLinearSigmoid" else scaled(0.125, 31, dtype)
    x = np.arange(256).astype(dtype)
    check(device, *contrib(op_type, x, *scaled(0.0625, 100, dtype), *result, **attributes))


@pytest.mark.parametrize("dtype, opset, axis, scale", [(np.uint8, 11, 1, 1 / 256), (np.int8, 13, 1, 0.0043)])
def test_softmax(device, dtype, opset, axis, scale):
    inputs = integers(4, 5, 6, dtype=dtype), *scaled(0.02, 100, dtype), *scaled(scale, 0, dtype)
    check(device, *contrib("QLinearSoftmax", *inputs, opset=opset, axis=axis))


def test_a_certain_class_saturates(device):
    inputs = np.int8([[127, -128]]), f32(1), np.int8(0), f32(1 / 256), np.int8(-128)
    check(device, *contrib("QLinearSoftmax", *inputs, opset=13), reference=lambda *_: [np.int8([[127, -128]])])


def test_where_and_concat(device):
    a, b = (integers(3, 8), *scaled(0.25, 120)), (integers(1, 8, seed=1), *scaled(0.5, 7))
    check(device, *contrib("QLinearWhere", normal(3, 1) > 0, *a, *b, *scaled(0.5, 7), fed=(0, 1, 4)))
    check(device, *contrib("QLinearConcat", *scaled(0.5, 7), *a, *b, *a, fed=(2, 5), axis=-2))


@pytest.mark.parametrize(
    "shape, attributes",
    [
        ((2, 3, 6, 7), {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ((2, 6, 7, 3), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1, "channels_last": 1}),
        ((1, 3, 8), {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}),
        ((1, 3, 9), {"kernel_shape": [4], "auto_pad": "SAME_LOWER"}),
        ((4, 16, 2, 2), {"kernel_shape": [2, 2]}),
    ],
)
def test_average_pool(device, shape, attributes):
    check(device, *contrib("QLinearAveragePool", integers(*shape), *scaled(0.5, 9), *scaled(0.5, 3), **attributes))


@pytest.mark.parametrize("dtype, channels_last", [(np.uint8, 0), (np.int8, 1)])
def test_global_average_pool(device, dtype, channels_last):
    inputs = integers(3, 7, 2, 7, dtype=dtype), *scaled(0.03, 90, dtype), *scaled(0.02, 31, dtype)
    check(device, *contrib("QLinearGlobalAveragePool", *inputs, channels_last=channels_last))


def test_reduce_mean(device):
    """onnxruntime has its schema, and no kernel."""
    x = integers(3, 5, 7)
    expected = np.rint((x - 90.0).mean((0, 2)) * 2 + 31).astype(np.uint8)
    model, feeds = contrib("QLinearReduceMean", x, *scaled(0.5, 90), *scaled(0.25, 31), axes=[0, -1], keepdims=0)
    check(device, model, feeds, reference=lambda *_: [expected])


@pytest.mark.parametrize(
    "by_column, bias, result, attributes",
    [
        (True, (6,), scaled(0.2, 101), {"transB": 1}),
        (False, (5, 1), (), {"transA": 1, "alpha": 0.5}),
        (True, None, (), {}),
    ],
)
def test_gemm(device, by_column, bias, result, attributes):
    a, b = integers(5, 20), small_weights(20, 6)
    a, b = a.T.copy() if "transA" in attributes else a, b.T.copy() if "transB" in attributes else b
    weights = (0.01 + abs(normal(6)) / 100, small_weights(6) // 8) if by_column else (f32(0.02), np.int8(3))
    bias = bias and (normal(*bias) * 1000).astype(np.int32)
    check(device, *contrib("QGemm", a, *scaled(0.02, 120), b, *weights, bias, *result, **attributes))


def test_convolution_and_max_pool_with_channels_last(device):
    x, weights = integers(2, 7, 5, 4), (small_weights(6, 2, 3, 2), 0.01 + abs(normal(6)) / 100, np.zeros(6, np.int8))
    inputs = x, *scaled(0.02, 99), *weights, *scaled(0.1, 101), np.int32([5, -700, 0, 9000, 1, 2])
    check(device, *contrib("QLinearConv", *inputs, channels_last=1, group=2, pads=[1, 0, 2, 1], strides=[2, 1]))
    check(device, *contrib("NhwcMaxPool", x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1))


def test_the_domains_own_quantize_and_dequantize(device):
    scales, zeros = f32([0.001, 0.5, 0.02]), np.uint16([30_000, 1, 65_000])
    check(device, *contrib("QuantizeLinear", normal(3, 4) * 20, scales, zeros, axis=0))
    check(device, *contrib("DequantizeLinear", integers(2, 3, dtype=np.uint16), scales, zeros))


def test_the_domains_own_dequantize_of_4_bit_weights(device):
    """The quantiser writes it for a model whose opset is too old for them."""
    constants = {"codes": (small_weights(8, 6) // 8).astype(ml_dtypes.int4), "scales": abs(normal(6))}
    nodes = [node("DequantizeLinear", "codes scales", "w", domain="com.microsoft", axis=1), node("MatMul", "x w")]
    feeds = {"x": normal(3, 8)}
    check(device, build(nodes, feeds, constants, opset=17), feeds)


@pytest.mark.parametrize(
    "op_type, inputs, attributes, message",
    [
        ("QLinearSigmoid", (integers(2), f32([1, 2]), None, f32(1)), {}, "scale must be one number"),
        ("QLinearSigmoid", (integers(2), f32(1), np.int8(0), f32(1)), {}, "must have one type"),
        ("QLinearConcat", (*scaled(1, 0), integers(2), f32(1)), {"axis": 0}, "needs a tensor, a scale and a zero"),
        ("QGemm", (integers(2), *scaled(1, 0), integers(2, 2), *scaled(1, 0)), {}, "multiplies matrices"),
        ("QLinearAveragePool", (integers(1, 1, 4), *scaled(1, 0), f32(1)), {}, "kernel_shape"),
    ],
)
def test_bad_inputs_are_named(device, op_type, inputs, attributes, message):
    model, feeds = contrib(op_type, *inputs, **attributes)
    with pytest.raises(anygpu.Error, match=message):
        anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)
