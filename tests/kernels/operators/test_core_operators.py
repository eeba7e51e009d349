"""Seeded properties of the core operators, against onnxruntime, and the values that onnxruntime gets wrong."""

import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    IS_SHRUNK,
    assert_same,
    build,
    check,
    i64,
    kernels_of,
    node,
    normal,
    on_onnxruntime,
    on_reference,
    single,
)

import anygpu

pytestmark = pytest.mark.usefixtures("guarded_memory")

INF, NAN = np.inf, np.nan
BFLOAT16 = ml_dtypes.bfloat16
FLOATS = [np.float32, np.float16, np.float64, BFLOAT16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]

seeds = st.integers(0, 1000)
costly = settings(max_examples=40 if os.environ.get("ANYGPU_TEST_ALL") else 7)  # Each example compiles kernels.


def shapes(least_rank=0):
    return st.lists(st.sampled_from([1, 2, 3, 4, 7, 16, 33]), min_size=least_rank, max_size=4).map(tuple)


def run(device, model, feeds):
    return anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)


def check_in_type(device, make, dtype, arrays):
    """onnxruntime lacks many 16-bit kernels, so it gets the same values as float32, and its results are rounded."""
    arrays = [array.astype(dtype) for array in arrays]
    wide = np.float32 if dtype in (np.float16, BFLOAT16) else dtype
    with np.errstate(over="ignore"):
        expected = [y.astype(dtype) for y in on_onnxruntime(*make(*(array.astype(wide) for array in arrays)))]
    return check(device, *make(*arrays), reference=lambda *_: expected)


# Range


def range_of(dtype, bounds, opset=11):
    return single("Range", *(np.array(bound, dtype) for bound in bounds), opset=opset)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32, np.float64])
@given(bounds=st.tuples(st.integers(-300, 300), st.integers(-300, 300), st.integers(-9, 9).filter(bool)))
def test_range(device, dtype, bounds):
    step = 0.125 if np.dtype(dtype).kind == "f" else 1  # Exact in floats, since onnxruntime adds up its rounding.
    check(device, *range_of(dtype, [bound * step for bound in bounds]))


def test_float_range_does_not_add_up_its_rounding(device):
    (y,) = run(device, *range_of(np.float32, (0, 10000, 0.1)))
    assert y[-1] == pytest.approx(9999.9, abs=1e-3)
    assert_same([y], [np.arange(100_000, dtype=np.float32) * np.float32(0.1)], 2e-7)


# Unary operators


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op_type", ["Abs", "Exp", "Sqrt", "Tanh", "Reciprocal"])
@given(shape=shapes(), seed=seeds, scale=st.sampled_from([1e-3, 1, 3]), opset=st.sampled_from([7, 12, 13, 21]))
def test_unary(device, op_type, dtype, shape, seed, scale, opset):
    opset = max(opset, 13) if dtype is BFLOAT16 else opset

    def make(x):  # Every example shares one kernel, since the length is symbolic.
        return build([node(op_type, "x")], {"x": x}, opset=opset, dynamic={"x": {0: "n"}}), {"x": x}

    check_in_type(device, make, dtype, [normal(*shape, seed=seed, dtype=np.float64).reshape(-1) * scale])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_abs_of_integers(device, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min + 1, limits.max, (5, 7), dtype, endpoint=True)
    check(device, *single("Abs", x))


RSQRT = {
    "reciprocal": ([node("Sqrt", "x", "root"), node("Reciprocal", "root")], {}),
    "divide": ([node("Sqrt", "x", "root"), node("Div", "one root")], {"one": 1}),
    "power": ([node("Pow", "x exponent")], {"exponent": -0.5}),
}


def rsqrt_of(spelling, x, opset=21):
    nodes, constants = RSQRT[spelling]
    constants = {name: np.array(value, x.dtype) for name, value in constants.items()}
    return build(nodes, {"x": x}, constants, opset, {"x": {0: "n"}}), {"x": x}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("spelling", RSQRT)
@given(count=st.integers(1, 300), seed=seeds, opset=st.sampled_from([7, 13, 15, 21]))
def test_rsqrt_is_one_kernel(device, spelling, dtype, count, seed, opset):
    opset = max(opset, 15) if dtype is BFLOAT16 else opset
    x = np.exp(2 * normal(count, seed=seed, dtype=np.float64))
    session = check_in_type(device, lambda x: rsqrt_of(spelling, x, opset), dtype, [x])
    assert len(kernels_of(session)) == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("spelling", RSQRT)
def test_each_spelling_of_rsqrt_keeps_its_own_special_values(device, spelling, dtype):
    x = np.array([-0.0, -INF, 0, INF, -4, NAN, 4], dtype)
    special = [INF, 0] if spelling == "power" else [-INF, NAN]
    assert_same(run(device, *rsqrt_of(spelling, x)), [np.array([*special, INF, 0, NAN, NAN, 0.5], dtype)])


# LpNormalization


@given(st.data(), shapes(1), seeds, st.sampled_from([1, 2]), st.sampled_from(FLOATS), st.sampled_from([7, 13, 22]))
def test_lp_normalization_is_one_kernel(device, data, shape, seed, p, dtype, opset):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    opset = 22 if dtype is BFLOAT16 else opset
    x = normal(*shape, seed=seed)
    x *= normal(*x.sum(axis, keepdims=True).shape, seed=seed) > -0.5  # Some vectors are zero.
    session = check_in_type(device, lambda x: single("LpNormalization", x, axis=axis, p=p, opset=opset), dtype, [x])
    assert len(kernels_of(session)) == 1


def reduction(op_type, source, axis, axes_are_an_input):
    if axes_are_an_input:
        return node(op_type, [source, "axes"], "reduced")
    return node(op_type, source, "reduced", axes=[axis])


def clipped_norm(x, axis, opset):
    nodes = [reduction("ReduceL2", "x", axis, opset >= 18), node("Clip", "reduced least", "clipped")]
    nodes += [node("Shape", "x", "shape"), node("Expand", "clipped shape", "norm"), node("Div", "x norm")]
    return nodes, {"least": np.array(1e-4, x.dtype)}


def scaled_norm(x, axis, opset):
    nodes = [node("Pow", "x two", "squares"), reduction("ReduceSum", "squares", axis, opset >= 13)]
    nodes += [node("Add", "reduced epsilon", "padded"), node("Sqrt", "padded", "norm")]
    nodes += [node("Div", "x norm", "unit"), node("Mul", "unit scale")]
    scale = np.arange(1, x.shape[axis] + 1).reshape(-1, *[1] * (x.ndim - axis - 1)) / 8
    return nodes, {"two": np.array(2, x.dtype), "epsilon": np.array(2**-10, x.dtype), "scale": scale.astype(x.dtype)}


@pytest.mark.parametrize("form", [clipped_norm, scaled_norm])
@costly
@given(st.data(), shapes(2), seeds, st.sampled_from(FLOATS[:3]), st.sampled_from([12, 13, 18]), st.booleans())
def test_exported_normalization_is_one_kernel(device, form, data, shape, seed, dtype, opset, is_dynamic):
    axis = data.draw(st.integers(0, len(shape) - 1))

    def make(x):
        nodes, constants = form(x, axis, opset)
        dynamic = {"x": {n: f"size{n}" for n in range(x.ndim) if n != axis and is_dynamic}}
        return build(nodes, {"x": x}, constants | {"axes": i64(axis)}, opset, dynamic), {"x": x}

    session = check_in_type(device, make, dtype, [normal(*shape, seed=seed)])
    assert len(kernels_of(session)) == 1


# Split


@pytest.mark.parametrize("way", ["attribute", "constant", "input", "equal", "num_outputs"])
@costly
@given(st.data(), shapes(1), st.sampled_from([*FLOATS[:3], *INTEGERS, np.bool_]))
def test_split(device, way, data, shape, dtype):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    sizes = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any))
    if way in ("equal", "num_outputs"):
        sizes = [max(sizes)] * (len(sizes) - 1) + [max(sizes) - (way == "num_outputs" and max(sizes) > 1)]
    shape = [sum(sizes) if n == axis % len(shape) else min(size, 7) for n, size in enumerate(shape)]
    x = np.random.default_rng(0).integers(0, 2 if dtype is np.bool_ else 128, shape).astype(dtype)
    opset, feeds, constants, attributes = {
        "attribute": (11, {}, {}, {"split": sizes}),
        "constant": (13, {}, {"sizes": i64(*sizes)}, {}),
        "input": (18, {"sizes": i64(*sizes)}, {}, {}),
        "equal": (7, {}, {}, {}),
        "num_outputs": (18, {}, {}, {"num_outputs": len(sizes)}),
    }[way]
    outputs, feeds = [f"y{n}" for n in range(len(sizes))], {"x": x, **feeds}
    split = node("Split", [*feeds, *constants], outputs, axis=axis if opset >= 11 else axis % x.ndim, **attributes)
    # onnxruntime has no Split for some of the types, so it splits the same numbers as floats.
    floats = feeds | {"x": x.astype(np.float32)}
    expected = [y.astype(dtype) for y in on_onnxruntime(build([split], floats, constants, opset), floats)]
    check(device, build([split], feeds, constants, opset), feeds, reference=lambda *_: expected)


# GridSample


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@costly
@given(
    st.data(),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.integers(0, 1),
    st.sampled_from([np.float32, np.float16]),
    st.sampled_from([16, 20, 22]),
    seeds,
)
def test_grid_sample(device, mode, data, padding, align, dtype, opset, seed):
    rank = 2 if mode == "cubic" or opset < 20 else data.draw(st.integers(2, 3))
    sizes = st.lists(st.integers(2, 9), min_size=rank, max_size=rank)
    batch, channels = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 3, 8, 9]))
    x = normal(batch, channels, *data.draw(sizes), seed=seed)
    grid = normal(batch, *data.draw(sizes), rank, seed=seed + 1)
    name = f"bi{mode}" if opset < 20 and mode != "nearest" else mode
    attributes = {"mode": name, "padding_mode": padding, "align_corners": align, "opset": opset}
    check_in_type(device, lambda *arrays: single("GridSample", *arrays, **attributes), dtype, [x, grid])


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_grid_sample_far_outside(device, mode, padding):
    x = np.arange(1, 6 * 64 + 1, dtype=np.float32).reshape(1, 1, 6, 64)
    grid = np.array([[[(u * far, v * far) for u in (-1, 1) for v in (-1, 1)] for far in (7e7, 1e30)]], np.float32)
    corners = [x[0, 0, row, column] if padding == "border" else 0 for column in (0, -1) for row in (0, -1)]
    found = run(device, *single("GridSample", x, grid, mode=mode, padding_mode=padding))
    assert_same(found, [np.array([[[corners, corners]]], np.float32)])


@pytest.mark.parametrize(("mode", "align"), [("linear", 0), ("nearest", 1), ("cubic", 0)])
def test_grid_sample_reflects_exactly_from_any_distance(device, mode, align):
    """The reflections repeat every 4 units of the grid."""
    x, far = normal(1, 1, 7, 5), np.float32([3e38, -3e38, 1e30, 2**24 + 2, -(2**23) - 1, 2**21 + 2.75, -1e6 - 1.25])
    grids = [np.stack([each, each[::-1]], -1)[None, None] for each in (far, np.fmod(far, 4))]
    attributes = {"mode": mode, "padding_mode": "reflection", "align_corners": align}
    expected = on_reference(*single("GridSample", x, grids[1], **attributes))
    assert_same(run(device, *single("GridSample", x, grids[0], **attributes)), expected)


@pytest.mark.parametrize(
    ("mode", "dtype", "base"), [("nearest", "i8", 2**62), ("nearest", "i4", 2**30), ("linear", "i4", 2**30)]
)
def test_grid_sample_of_large_integers(device, mode, dtype, base):
    if mode == "linear" and IS_SHRUNK:
        pytest.skip("a device with no float64 blends integers in float32")
    x, grid = np.array([[[1, 5, 9]]], dtype) + base, np.float32([[[-1], [0], [0.75], [1]]])
    expected = np.array([[[1, 5, 8 if mode == "linear" else 9, 9]]], dtype) + base
    assert_same(run(device, *single("GridSample", x, grid, mode=mode, align_corners=1)), [expected])


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_cubic_grid_sample_of_a_volume(device, padding):
    x, grid = normal(1, 2, 3, 4, 5), np.tanh(normal(1, 2, 2, 3, 3, seed=1))
    check(device, *single("GridSample", x, grid, mode="cubic", padding_mode=padding), reference=on_reference)
