"""Fused activations, channels-last and blocked images, and Stable Diffusion's operators.

Where onnxruntime's CPU provider has no kernel, the answer comes from standard operators or from numpy.
"""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
from quantized_support import contrib
from support import build, check, kernels_of, node, normal, on_onnxruntime, single

import anygpu


def channels_last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def gives(*arrays):
    return lambda *_: list(arrays)


@pytest.mark.parametrize(
    "activation, parameters",
    [("Relu", None), ("Tanh", None), ("LeakyRelu", [0.3]), ("Clip", [-1.0, 0.5]), ("HardSigmoid", [0.1, 0.4])],
)
def test_fused_conv(device, activation, parameters):
    residual = None if parameters else normal(1, 4, 3, 3, seed=2)
    inputs = normal(1, 4, 5, 5), normal(4, 2, 3, 3, seed=1), normal(4), residual
    options = {"activation": activation, "activation_params": parameters, "group": 2}
    check(device, *contrib("FusedConv", *inputs, fed=(0, 3), **options))


@pytest.mark.parametrize(
    "activation, parameters",
    [
        ("Softsign", {}),
        ("Selu", {"activation_alpha": 1.5, "activation_gamma": 0.7}),
        ("ScaledTanh", {"activation_alpha": 1.5, "activation_beta": 0.7}),
        ("ParametricSoftplus", {"activation_alpha": 1.5, "activation_beta": 0.7}),
    ],
)
def test_fused_gemm(device, activation, parameters):
    inputs = normal(3, 5), normal(4, 5, seed=1), normal(4, seed=2)
    check(device, *contrib("FusedGemm", *inputs, activation=activation, transB=1, alpha=0.5, beta=2.0, **parameters))


def test_an_unknown_activation_or_attribute_is_refused(device):
    for attributes, message in ({"activation": "Mystery"}, "activation='Mystery'"), ({"mystery": 1}, "'mystery'"):
        model, _ = contrib("FusedConv", normal(1, 1, 3), normal(1, 1, 1), **attributes)
        with pytest.raises(anygpu.Error, match=f"{message} is not supported"):
            anygpu.InferenceSession(model, device, fallback=False)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_products_that_only_gpu_providers_have(device):
    a, b, bias = normal(2, 3, 5), normal(5, 4, seed=1), normal(4)
    model = contrib("FusedMatMulActivation", a, b, alpha=0.5, activation="Softmax", activation_axis=-1)
    check(device, *model, reference=gives(softmax(a @ b / 2)))
    expected = on_onnxruntime(*contrib("FastGelu", a @ b, bias))
    check(device, *contrib("GemmFastGelu", a, b, bias), reference=gives(*expected))


@pytest.mark.parametrize("shape, is_inner", [((2, 1, 1, 5), 1), ((1, 1, 4, 5), 0)])
def test_bias_softmax(device, shape, is_inner):
    x, bias = normal(2, 3, 4, 5), normal(*shape, seed=1)
    model = contrib("BiasSoftmax", x, bias, axis=3, is_inner_broadcast=is_inner)
    check(device, *model, reference=gives(softmax(x + bias)))


def test_channels_last(device):
    x, weights, bias = normal(2, 4, 6, 5), normal(6, 2, 3, 2, seed=1), normal(6)
    options = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}
    expected = channels_last(on_onnxruntime(*single("Conv", x, weights, bias, **options))[0])
    model = contrib("NhwcConv", channels_last(x), channels_last(weights), bias, **options)
    check(device, *model, reference=gives(expected))
    model = contrib("NhwcFusedConv", channels_last(x), weights, bias, expected, activation="Relu", **options)
    check(device, *model, reference=gives(np.maximum(2 * expected, 0)))
    window = {"kernel_shape": [3, 2]}
    for op_type, attributes in ("MaxPool", window), ("AveragePool", window), ("GlobalAveragePool", {}):
        expected = channels_last(on_onnxruntime(*single(op_type, x, **attributes))[0])
        model = contrib(op_type, channels_last(x), domain="com.ms.internal.nhwc", **attributes)
        check(device, *model, reference=gives(expected))


def group_norm(x, gamma, beta, activation):
    (y,) = on_onnxruntime(*single("GroupNormalization", np.float32(x), gamma, beta, num_groups=2, epsilon=0.1))
    return (y / (1 + np.exp(-y)) if activation else y).astype(x.dtype)


@pytest.mark.parametrize("dtype, is_last, activation", [(np.float32, 1, 1), (np.float16, 1, 0), (np.float32, 0, 1)])
def test_group_norm(device, dtype, is_last, activation):
    x, gamma, beta = normal(2, 8, 3, 5, dtype=dtype), normal(8, seed=1), normal(8, seed=2)
    arranged = channels_last if is_last else np.asarray
    options = {"groups": 2, "epsilon": 0.1, "activation": activation, "channels_last": is_last}
    expected = arranged(group_norm(x, gamma, beta, activation))
    session = check(device, *contrib("GroupNorm", arranged(x), gamma, beta, **options), reference=gives(expected))
    assert kernels_of(session) == ["reduce"]


@pytest.mark.parametrize("shape", [(2, 8), (2, 1, 1, 8), (2, 3, 5, 8)])
def test_skip_group_norm(device, shape):
    x, skip, (gamma, beta, bias) = normal(2, 3, 5, 8), normal(*shape, seed=1), normal(3, 8, seed=2)
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    expected = channels_last(group_norm(np.moveaxis(total, -1, 1), gamma, beta, 1))
    options = {"groups": 2, "epsilon": 0.1, "activation": 1}
    model = contrib("SkipGroupNorm", x, gamma, beta, skip, bias, fed=(0, 3), outputs="y sum", **options)
    check(device, *model, reference=gives(expected, total))


def test_bias_add_and_split_gelu(device):
    x, bias, skip = normal(2, 3, 16), normal(16, seed=1), normal(2, 3, 16, seed=2)
    check(device, *contrib("BiasAdd", x, bias, skip), reference=gives(x + bias + skip))
    value, gate = np.split(x + bias, 2, -1)
    expected = np.float32(value * gate * (1 + np.vectorize(math.erf)(gate / 2**0.5)) / 2)
    check(device, *contrib("BiasSplitGelu", x, bias), reference=gives(expected))


def saved_in_blocks(nodes, feeds, constants, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.onnx"), 3
    onnxruntime.InferenceSession(build(nodes, feeds, constants).SerializeToString(), options, ["CPUExecutionProvider"])
    model = onnx.load(options.optimized_model_filepath)
    kinds = {each.op_type for each in model.graph.node if each.domain == "com.microsoft.nchwc"}
    if not kinds:
        pytest.skip("onnxruntime has no blocked layout for this processor")
    return model, kinds


def test_channels_in_blocks(device, tmp_path):
    nodes = [
        node("Conv", "x photo bias", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b depthwise", "c", group=32, pads=[1] * 4),
        node("Add", "c b", "d"),
        node("MaxPool", "d", "e", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "e grouped", "f", group=2),
        node("GlobalAveragePool", "f", "gate"),
        node("Mul", "f gate", "g"),
        node("Resize", "g _ twice", "h", mode="linear"),
        node("Resize", "e _ twice", "i", coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
        node("Concat", "h i", "j", axis=1),
        node("AveragePool", "j", "k", kernel_shape=[3, 3]),
        node("Conv", "k last", "y"),
        node("Conv", "other first", "z"),
    ]
    shapes = {"photo": (32, 3, 3, 3), "bias": (32,), "depthwise": (32, 1, 3, 3), "grouped": (32, 16, 1, 1)}
    shapes |= {"last": (5, 64, 2, 1), "first": (7, 20, 1, 2)}
    constants = {name: normal(*shape, seed=n) / 4 for n, (name, shape) in enumerate(shapes.items())}
    feeds = {"x": normal(2, 3, 6, 8), "other": normal(1, 20, 2, 3)}
    model, kinds = saved_in_blocks(nodes, feeds, constants | {"twice": np.float32([1, 1, 2, 2])}, tmp_path)
    assert kinds >= {"Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "Upsample", "ReorderInput", "ReorderOutput"}
    check(device, model, feeds)


def test_blocked_convolutions_need_no_more_kernels_than_plain_ones(device, tmp_path):
    nodes = [node("Conv", "x w", "a", pads=[1] * 4), node("Relu", "a", "b"), node("Conv", "b w", "c", pads=[1] * 4)]
    nodes += [node("Add", "c b", "d"), node("Conv", "d w", "y")]
    feeds, constants = {"x": normal(1, 32, 4, 5)}, {"w": normal(32, 32, 3, 3) / 16}
    blocked = check(device, saved_in_blocks(nodes, feeds, constants, tmp_path)[0], feeds)
    assert len(kernels_of(blocked)) <= len(kernels_of(check(device, build(nodes, feeds, constants), feeds)))
