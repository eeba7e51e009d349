"""Pooling, padding, and the operators that move blocks of pixels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from spatial_support import FEW, check_one_plan_serves, with_constants
from support import build, check, i64, kernels_of, node, normal, single

import anygpu

pytestmark = pytest.mark.usefixtures("guarded_memory")

IMAGE = {2: "height", 3: "width"}


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    kernel, dilations = each(1, 4), each(1, 2)
    attributes = {
        "kernel_shape": kernel,
        "strides": each(1, 3),
        "dilations": dilations,
        "ceil_mode": draw(st.integers(0, 1)),
    }
    attributes["pads"] = [draw(st.integers(0, taps // 2)) for taps in kernel * 2]
    sizes = [taps * dilation + more for taps, dilation, more in zip(kernel, dilations, each(0, 4))]
    op_type, extra = draw(
        st.sampled_from(
            [
                ("MaxPool", {"outputs": "y i", "storage_order": 0}),
                ("MaxPool", {"outputs": "y i", "storage_order": 1}),
                ("AveragePool", {"count_include_pad": 0}),
                ("AveragePool", {"count_include_pad": 1}),
                ("LpPool", {"p": 3}),
            ]
        )
    )
    x = normal(*(draw(st.sampled_from([(2, 3), (1, 4)]))), *sizes)
    return with_constants(op_type, x, channels_last=draw(st.booleans()), **attributes, **extra)


@FEW
@given(pools())
def test_pools(device, case):
    check(device, *case)


def test_max_pool_gives_the_first_of_equal_values(device):
    x = np.random.default_rng(0).integers(-128, -126, (2, 2, 6, 7)).astype(np.int8) + np.int8(1)
    check(device, *with_constants("MaxPool", x, outputs="y i", kernel_shape=[3, 3], pads=[1] * 4))


def test_a_large_window_of_halves_is_summed_in_float32(device):
    x = np.full((1, 2, 40, 41), 1000, np.float16)
    model, feeds = single("AveragePool", x, kernel_shape=[40, 40])
    check(device, model, feeds, reference=lambda *_: [np.full((1, 2, 1, 2), 1000, np.float16)])


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(device, op_type):
    check(device, *with_constants(op_type, normal(2, 8, 5, 7), channels_last=True))


@pytest.mark.parametrize("size", [3, 4])
def test_local_response_normalization(device, size):
    x = normal(2, 6, 3, 3) * 10
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    expected = x / (2 + 0.1 / size * sum(squares[:, start : start + 6] for start in range(size))) ** 0.75
    check(device, *single("LRN", x, size=size, alpha=0.1, bias=2.0), reference=lambda *_: [expected])


@st.composite
def paddings(draw):
    x = (normal(2, 4, 5) * 50).astype(draw(st.sampled_from([np.float32, np.int64, np.int8])))
    axes = draw(st.sampled_from([[1, 2], [-1, 1], [2]]))
    pads = [draw(st.integers(-1, 2 if axis == 2 else 1)) for axis in axes * 2]
    mode = draw(st.sampled_from(["constant", "edge", "reflect", "wrap"]))
    fill = np.array(7, x.dtype)
    expected = x
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):  # onnx.reference 1.23 takes no negative pads.
        kept = np.take(expected, range(max(-before, 0), x.shape[axis] + min(after, 0)), axis)
        widths = [(max(before, 0), max(after, 0)) if each == axis % 3 else (0, 0) for each in range(3)]
        expected = np.pad(kept, widths, mode, **({"constant_values": fill} if mode == "constant" else {}))
    case = with_constants("Pad", x, i64(*pads), fill, i64(*axes), mode=mode, channels_last=draw(st.booleans()))
    return *case, None, lambda *_: [expected]


@FEW
@given(paddings())
def test_pad(device, case):
    check(device, *case)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_pads_longer_than_the_axis_repeat(device, mode):
    x = normal(3)
    check(device, *with_constants("Pad", x, i64(7, 8), mode=mode), reference=lambda *_: [np.pad(x, (7, 8), mode)])


def test_pad_with_attributes(device):
    check(device, *single("Pad", normal(2, 3), opset=7, pads=[1, 0, 0, 2], value=1.5))


def test_an_empty_tensor_is_padded_and_pooled(device):
    check(device, *with_constants("Pad", normal(2, 0), i64(0, 1, 0, 2), np.float32(3)))
    check(device, *single("MaxPool", normal(0, 2, 4, 4), kernel_shape=[2, 2]))


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_and_space(device, mode):
    check(device, *with_constants("DepthToSpace", normal(2, 18, 2, 3), blocksize=3, mode=mode, channels_last=True))


def test_space_to_depth(device):
    check(device, *single("SpaceToDepth", normal(2, 3, 4, 6), blocksize=2))


@pytest.mark.parametrize(("dilations", "blocks"), [([1, 1], 5 * 3), ([2, 1], 4 * 3)])
def test_columns_to_image(device, dilations, blocks):
    attributes = {"strides": [2, 3], "pads": [1, 0, 2, 1], "dilations": dilations}
    check(device, *with_constants("Col2Im", normal(2, 3 * 6, blocks), i64(9, 8), i64(3, 2), **attributes))


def test_max_unpool_keeps_the_last_of_repeated_indices(device):
    indices = np.random.default_rng(0).integers(0, 20, (1, 2, 4, 4))
    check(device, *single("MaxUnpool", normal(1, 2, 4, 4), indices, kernel_shape=[2, 2], strides=[2, 2]))


def test_a_new_image_size_compiles_nothing(device):
    nodes = [
        node("Pad", "x pads", "padded", mode="reflect"),
        node("MaxPool", "padded", "largest", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("AveragePool", "largest", "mean", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        node("DepthToSpace", "mean", blocksize=2),
    ]
    feeds = [{"x": normal(1, 4, *size)} for size in [(20, 31), (33, 18), (41, 64)]]
    model = build(nodes, feeds[0], {"pads": i64(0, 0, 1, 2, 0, 0, 2, 1)}, dynamic={"x": IMAGE})
    check_one_plan_serves(device, model, *feeds)


def test_padding_is_done_by_the_pool_that_reads_it(device):
    nodes = [node("Pad", "x pads", "padded"), node("MaxPool", "padded", kernel_shape=[3, 3])]
    feeds = {"x": normal(1, 2, 6, 6)}
    session = check(device, build(nodes, feeds, {"pads": i64(0, 0, 1, 1, 0, 0, 1, 1)}), feeds)
    assert len(kernels_of(session)) == 1


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (with_constants("Pad", normal(2), i64(-2, -1)), "take more"),
        (with_constants("Pad", normal(0), i64(1, 1), mode="edge"), "nothing to copy"),
        (single("DepthToSpace", normal(1, 3, 2, 2), blocksize=2), "whole blocks"),
        (single("MaxUnpool", normal(1, 1, 1), i64([[2]]), kernel_shape=[2]), "out of range"),
    ],
)
def test_bad_input_is_named(device, case, message):
    with pytest.raises(anygpu.Error, match=message):
        anygpu.InferenceSession(case[0], device, fallback=False).run(None, case[1])
