"""Scans, sorting, and the operators whose output size depends on data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from spatial_support import FEW, check_one_plan_serves, f32, with_constants
from support import build, check, i64, node, normal, on_reference, single

import anygpu

pytestmark = pytest.mark.usefixtures("guarded_memory")


def integers(*shape, high=9, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


@FEW
@given(
    st.sampled_from([((3, 2100), 1), ((300, 5), 0), ((2, 19, 3), 1), ((7, 3), -1), ((1, 5), 0)]),
    st.sampled_from([np.int64, np.float32, np.int32]),
    st.integers(0, 1),
    st.integers(0, 1),
)
def test_running_sums(device, rows, dtype, exclusive, reverse):
    x = integers(*rows[0], dtype=dtype)
    check(device, *with_constants("CumSum", x, np.int64(rows[1]), exclusive=exclusive, reverse=reverse))


def test_running_sums_of_a_new_length_compile_nothing(device):
    feeds = [{"x": integers(2, length)} for length in (4097, 16_384, 9001)]
    model, _ = with_constants("CumSum", feeds[0]["x"], np.int64(1), reverse=1, dynamic={1: "length"})
    check_one_plan_serves(device, model, *feeds)


def test_running_sums_of_halves_do_not_stall(device):
    expected = np.arange(1, 5001).astype(np.float16)
    check(device, *with_constants("CumSum", np.ones(5000, np.float16), np.int64(0)), reference=lambda *_: [expected])


@FEW
@given(
    st.sampled_from([((3, 1500), 1, 1500), ((70, 5), 0, 9), ((40, 6), -1, 2), ((2, 1), 1, 1)]),
    st.sampled_from([np.float32, np.int64, np.float64, np.int8, np.uint32]),
    st.integers(0, 1),
)
def test_top_k_breaks_ties_by_index(device, rows, dtype, largest):
    shape, axis, k = rows
    x = (integers(*shape, high=40) - 20).astype(dtype)
    check(device, *with_constants("TopK", x, i64(k), outputs="y i", axis=axis, largest=largest), reference=on_reference)


def test_top_k_of_a_new_length_compiles_nothing(device):
    feeds = [{"x": normal(1, length, seed=length)} for length in (17_000, 20_481)]
    model, _ = with_constants("TopK", feeds[0]["x"], i64(300), outputs="y i", dynamic={1: "length"})
    check_one_plan_serves(device, model, *feeds)


def test_top_k_indices_feed_a_gather(device):
    """They are widened to int64 inside the kernel that checks their range."""
    feeds = {"x": normal(525), "data": normal(525, seed=1)}
    nodes = [node("TopK", "x k", "best i"), node("Gather", "data i")]
    check(device, build(nodes, feeds, {"k": i64(5)}), feeds)


def test_top_k_orders_special_values(device):
    x = f32(-0.0, -np.inf, np.nan, 0.0, np.inf, -1, -0.0)
    order = i64(2, 4, 0, 3, 6, 5, 1)
    check(device, *single("TopK", x, opset=9, k=7, outputs="y i"), reference=lambda *_: [x[order], order])


def test_non_zero_of_changing_data(device):
    feeds = [{"x": integers(3, length, high=3, seed=length) > 1} for length in (900, 1000)]
    model = build([node("NonZero", "x")], feeds[0], dynamic={"x": {1: "length"}})
    check_one_plan_serves(device, model, *feeds)


@pytest.mark.parametrize("x", [np.zeros((2, 3), np.float32), normal(2, 0), f32(np.nan, -0.0, 2)])
def test_non_zero(device, x):
    check(device, *single("NonZero", x))


def test_compress_with_a_short_condition(device):
    check(device, *single("Compress", normal(2, 5, 3), np.array([False, True, True]), axis=-2))


@pytest.mark.parametrize(("x", "attributes"), [(integers(40), {"sorted": 0}), (integers(2, 9, high=2), {"axis": 1})])
def test_unique(device, x, attributes):
    check(device, *single("Unique", x.astype(np.float32), outputs="y first inverse counts", **attributes))


@pytest.mark.parametrize(("centred", "most"), [(0, 20), (1, 2**63 - 1), (0, 1)])
def test_non_max_suppression(device, centred, most):
    def scene(count):
        boxes = np.random.default_rng(count).uniform(0, 10, (2, count, 4)).astype(np.float32)
        return {"boxes": boxes, "scores": integers(2, 3, count, high=50, dtype=np.float32)}

    limits = {"most": i64(most), "iou": f32(0.3), "floor": f32(10)}
    suppress = node("NonMaxSuppression", "boxes scores most iou floor", center_point_box=centred)
    model = build(
        [suppress], scene(300), limits, dynamic={"boxes": {1: "count"}, "scores": {2: "count"}} if centred else None
    )
    session = check(device, model, scene(300))
    assert session.run(None, scene(300) | {"scores": np.zeros((2, 3, 300), np.float32)})[0].shape == (0, 3)


@pytest.mark.parametrize("size", [4, 37])
def test_determinant(device, size):
    x = normal(2, 2, size, size) / np.float32(size / 2.7) ** 0.5
    x[0, 0, :, 0] = 0
    x[0, 1] = np.eye(size)[::-1]
    check(device, *single("Det", x), reference=lambda *_: [np.linalg.det(x.astype("f8")).astype("f4")])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (with_constants("TopK", normal(3), i64(4), outputs="y i"), "cannot take 4 of 3"),
        (single("Compress", normal(2), np.array([True, False, True])), "past the axis"),
        (single("Compress", normal(3, 0), np.array([False, True]), axis=-1), "^Compress node 'Compress_0': it sel"),
        (single("Det", normal(2, 3)), "square"),
    ],
)
def test_bad_input_is_named(device, case, message):
    with pytest.raises(anygpu.Error, match=message):
        anygpu.InferenceSession(case[0], device, fallback=False).run(None, case[1])
