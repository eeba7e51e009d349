"""Matrix products, convolutions and attention, on registers and, where the device has them, on matrix units."""

import dataclasses
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_same,
    build,
    check,
    i64,
    kernels_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    scaled,
    single,
)

import anygpu
from anygpu.compile.matrix_probe import probe
from anygpu.device.discovery import open_device
from anygpu_kernels.gemm import blocking, fragment_blocking, fragments, main_loop
from anygpu_kernels.gemm.arithmetic import Arithmetic
from anygpu_shaders.ir.architectures import TENSOR_CORE
from anygpu_shaders.language import F16, F32

pytestmark = pytest.mark.usefixtures("guarded_memory")

precisions = pytest.mark.parametrize("precision", ["fp32", "fp16"])
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}


def test_the_device_has_matrix_units_when_the_run_is_meant_to_test_them(device):
    opened = open_device(device)
    if os.environ.get("ANYGPU_TEST_TILES"):
        assert opened.capabilities.matrix and probe(opened) == opened.capabilities.matrix


@precisions
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((70, 45), (45, 33)),
        ((2, 1, 40, 64), (3, 64, 48)),
        ((3, 20, 32), (32, 72)),
        ((24, 2000), (2000, 24)),
        ((1, 300), (300, 130)),
        ((50,), (2, 50, 9)),
        ((2, 9, 50), (50,)),
        ((5, 0), (0, 7)),
        ((12, 2), (2, 6)),  # A lane keeps six of its eight sums.
    ],
)
def test_matmul(device, precision, left, right):
    feeds, weights = {"a": normal(*left)}, {"b": scaled(*right, depth=left[-1] or 1)}
    nodes = [node("MatMul", "a b")]
    check(device, build(nodes, feeds, weights), feeds, TOLERANCE[precision], precision=precision)


@precisions
@pytest.mark.parametrize(("turn_a", "turn_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm_with_both_factors_fed(device, precision, turn_a, turn_b):
    a, b = normal(40, 72), scaled(72, 56, depth=72)
    arrays = a.T.copy() if turn_a else a, b.T.copy() if turn_b else b, normal(56)
    model, feeds = single("Gemm", *arrays, transA=turn_a, transB=turn_b, alpha=0.5, beta=-2.0)
    check(device, model, feeds, TOLERANCE[precision], precision=precision)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.int64, np.uint32])
def test_matmul_types(device, dtype):
    a, b = (np.abs(normal(*shape) * 3).astype(dtype) for shape in ((19, 21), (21, 23)))
    check(device, *single("MatMul", a, b))


@pytest.mark.parametrize(("precision", "has_fragments"), [("fp32", False), ("fp16", False), ("fp16", True)])
def test_every_blocking_that_the_device_may_get(device, monkeypatch, precision, has_fragments):
    capabilities = open_device(device).capabilities
    if has_fragments and capabilities.matrix != TENSOR_CORE:
        pytest.skip("the device takes no fragments")
    monkeypatch.setattr(fragments, "can_take_fragments", lambda: has_fragments)
    for module in (blocking, fragment_blocking):
        monkeypatch.setattr(module, "MOST_CANDIDATES", None)
    matrix = capabilities.matrix if precision == "fp16" else None
    problem = blocking.Problem(1, 270, 264, 360, Arithmetic(F16 if matrix else F32, F32, matrix), has_fragments)
    options = main_loop.candidates(problem, dataclasses.replace(capabilities, is_gpu=True))
    options = [each for each in options if each.split_k == 1]
    feeds = {"a": normal(270, 360)}
    model = build(
        [node("MatMul", "a b", "c"), node("Add", "c bias")],
        feeds,
        {"b": scaled(360, 264, depth=360), "bias": normal(264)},
    )
    assert options
    for option in options if capabilities.is_gpu else options[::4]:
        monkeypatch.setattr(main_loop, "candidates", lambda *_, option=option: [option])
        check(device, model, feeds, TOLERANCE[precision], precision=precision)


def test_bias_activation_and_residual_join_the_product(device):
    feeds = {"x": normal(2, 40, 32)}
    nodes = [node("MatMul", "x w", "a"), node("Add", "a bias", "b"), node("Tanh", "b", "c"), node("Add", "c x", "d")]
    nodes.append(node("Transpose", "d", perm=[0, 2, 1]))
    session = check(device, build(nodes, feeds, {"w": scaled(32, 32, depth=32), "bias": normal(32)}), feeds)
    assert kernels_of(session) == ["matrix"]


@st.composite
def convolutions(draw, transposed):
    rank, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 5]))
    channels, filters = draw(st.sampled_from([1, 3, 8])), draw(st.sampled_from([1, 2, 12]))

    def each(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, attributes = each(1, 3), {"group": group, "strides": each(1, 3)}
    if auto_pad := draw(st.sampled_from([None, None, "SAME_UPPER", "SAME_LOWER", "VALID"])):
        attributes["auto_pad"] = auto_pad
        kernel = list(map(max, kernel, attributes["strides"]))
    else:
        attributes |= {"pads": each(0, 2, 2 * rank), "dilations": each(1, 2)}
        if transposed:
            attributes["output_padding"] = [min(n, s - 1) for n, s in zip(each(0, 2), attributes["strides"])]
    shape = (group * channels, filters) if transposed else (group * filters, channels)
    arrays = {"w": scaled(*shape, *kernel, depth=channels * np.prod(kernel)), "b": normal(group * filters)}
    feeds = {"x": normal(2, group * channels, *each(5, 9))}
    constants = arrays if draw(st.booleans()) else {}
    feeds |= {} if constants else arrays
    return build([node("ConvTranspose" if transposed else "Conv", "x w b", **attributes)], feeds, constants), feeds


@settings(max_examples=14)
@given(convolutions(transposed=False), st.sampled_from(["fp32", "fp16"]))
def test_conv(device, case, precision):
    check(device, *case, TOLERANCE[precision], precision=precision)


@settings(max_examples=10)
@given(convolutions(transposed=True))
def test_conv_transpose(device, case):
    check(device, *case, TOLERANCE["fp32"])


@pytest.mark.parametrize(
    ("size", "kernel", "copies", "options"),
    [
        ((31, 33), (7, 7), 1, {"pads": [3] * 4}),
        ((40, 43), (3, 3), 2, {"strides": [2, 2]}),
        ((1101,), (31,), 1, {"dilations": [2]}),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_depthwise(device, size, kernel, copies, options, channels_last):
    feeds = {"x": normal(2, *size, 8) if channels_last else normal(2, 8, *size)}
    order = [0, len(size) + 1, *range(1, len(size) + 1)] if channels_last else range(len(size) + 2)
    nodes = [node("Transpose", "x", "t", perm=list(order)), node("Conv", "t w b", group=8, **options)]
    weights = {"w": scaled(8 * copies, 1, *kernel, depth=np.prod(kernel)), "b": normal(8 * copies)}
    assert kernels_of(check(device, build(nodes, feeds, weights), feeds)) == ["depthwise"]


@precisions
def test_a_convolutional_block_serves_every_image_size_of_a_class(device, precision):
    weights = {
        "w1": scaled(16, 3, 3, 3, depth=27),
        "w2": scaled(16, 1, 3, 3, depth=9),
        "w3": scaled(16, 8, 2, 2, depth=16),
    }
    nodes = [
        node("Conv", "x w1", "a", pads=[1] * 4, strides=[2, 2]),
        node("Relu", "a", "b"),
        node("Conv", "b w2", "c", pads=[1] * 4, group=16),
        node("ConvTranspose", "c w3", strides=[2, 2]),
    ]
    model = build(nodes, {"x": normal(1, 3, 20, 30)}, weights, dynamic={"x": {2: "h", 3: "w"}})
    session = check(device, model, {"x": normal(1, 3, 20, 30)}, TOLERANCE[precision], precision=precision)
    kernels = kernels_of(session)
    for size in ((17, 64), (63, 33), (41, 18)):
        feeds = {"x": normal(1, 3, *size)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), TOLERANCE[precision])
    assert kernels_of(session) == kernels


def attention(feeds, safe=False, dynamic=None):
    nodes = [node("Transpose", name, f"{name}h", perm=[0, 2, 3, 1] if name == "k" else [0, 2, 1, 3]) for name in "qkv"]
    nodes += [
        node("MatMul", "qh kh", "s"),
        node("Mul", "s scale", "t"),
        node("Add", "t mask", "u"),
        node("Softmax", "u", "p"),
    ]
    nodes += [node("IsNaN", "p", "n"), node("Where", "n zero p", "w")] if safe else [node("Identity", "p", "w")]
    nodes += [node("MatMul", "w vh", "o"), node("Transpose", "o", "j", perm=[0, 2, 1, 3]), node("Reshape", "j joined")]
    constants = {"scale": np.float32(0.2), "zero": np.float32(0), "joined": i64(0, 0, -1)}
    return build(nodes, feeds, constants, dynamic=dynamic)


def attention_feeds(length, depth, masked=-np.inf):
    mask = np.triu(np.full((length, length), masked, np.float32), 1)
    mask[3] = masked
    return {name: normal(2, length, 3, depth, seed=seed) for seed, name in enumerate("qkv")} | {"mask": mask}


@precisions
@pytest.mark.parametrize(("depth", "masked", "safe"), [(32, -np.inf, True), (20, -np.inf, False), (64, -3.4e38, False)])
def test_attention_is_one_kernel_whatever_its_mask(device, precision, depth, masked, safe):
    feeds = attention_feeds(77, depth, masked)
    with np.errstate(invalid="ignore"):
        session = check(device, attention(feeds, safe), feeds, TOLERANCE[precision], on_reference, precision=precision)
    assert [name for name in kernels_of(session) if name != "pointwise"] == ["attention"]


def test_attention_serves_every_length_of_a_class(device):
    dynamic = {name: {1: "length"} for name in "qkv"} | {"mask": {0: "length", 1: "length"}}
    model = attention(attention_feeds(20, 16), safe=True, dynamic=dynamic)
    session = anygpu.InferenceSession(model, device, fallback=False)
    for length in (20, 64, 17, 33):
        feeds = attention_feeds(length, 16)
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), TOLERANCE["fp32"])
    assert kernels_of(session) == ["attention"]
