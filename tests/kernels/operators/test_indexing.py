"""Gathers, scatters, and the other operators whose positions are data."""

import numpy as np
import onnx
import pytest
from support import assert_same, build, check, i64, node, normal, on_onnxruntime, on_reference, single

import anygpu

pytestmark = pytest.mark.usefixtures("guarded_memory")


def run(device, model, feeds):
    return anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)


def integers(low, high, *shape, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape)


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [
        ("none", np.float32),
        ("none", np.int8),
        ("add", np.float32),
        ("add", np.int64),
        ("add", bool),
        ("mul", np.uint8),
        ("max", np.float64),
        ("min", np.int16),
    ],
)
def test_scatter_elements_with_many_updates_to_each_target(device, reduction, dtype):
    x, updates = integers(0, 3, 5, 7).astype(dtype), (integers(-9, 9, 300, 6, seed=1) | 1).astype(dtype)
    check(device, *single("ScatterElements", x, integers(-2, 3, 300, 6), updates, reduction=reduction))


def test_scatter_nd_of_slices_at_changing_sizes(device):
    def feeds(rows, count):
        return {"x": normal(rows, 3, 8), "i": integers(-3, 3, count, 2, 2), "u": normal(count, 2, 8, seed=1)}

    dynamic = {"x": {0: "rows"}, "i": {0: "count"}, "u": {0: "count"}}
    model = build([node("ScatterND", "x i u", reduction="add")], feeds(4, 5), dynamic=dynamic)
    session = check(device, model, feeds(4, 5))
    for given in (feeds(9, 14), feeds(3, 0)):
        assert_same(session.run(None, given), on_onnxruntime(model, given))


@pytest.mark.parametrize(("reduction", "expected"), [("add", 2**14), ("none", 2**-4)])
def test_every_update_may_meet_in_one_element(device, reduction, expected):
    arrays = np.zeros(2, np.float16), np.ones(2**18, np.int32), np.full(2**18, 2**-4, np.float16)
    assert_same(run(device, *single("ScatterElements", *arrays, reduction=reduction)), [np.float16([0, expected])])


def test_a_chain_that_the_driver_cuts_short_is_never_a_wrong_sum(device):
    ones = np.ones(70_000, np.int32)
    try:
        (found,) = run(device, *single("ScatterElements", ones, ones, ones, reduction="add"))
    except anygpu.Error as error:
        assert device.startswith("vulkan") and "ends a thread's loops" in str(error)
    else:
        assert found[:3].tolist() == [1, 70_001, 1]


@pytest.mark.parametrize(
    ("x", "updates", "expected"),
    [
        (i64(2**63 - 1, -1, 5), i64(2**63 - 1, 2**63 - 4, -2), i64(2**63 - 2, -2, 5)),
        (np.float32([3e38, 1, 5]), np.float32([3e38, 3e38, 2]), np.float32([3e38, 1.5, 5])),
    ],
)
def test_a_scattered_mean_survives_overflow(device, x, updates, expected):
    if onnx.defs.onnx_opset_version() < 29:
        pytest.skip("this onnx has no mean reduction")
    assert_same(
        run(device, *single("ScatterElements", x, i64(0, 0, 1), updates, opset=29, reduction="mean")), [expected]
    )


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter(device, mode):
    starts = i64(0, 4, 2) if mode == "linear" else i64(5, 13, 0)
    model, feeds = single("TensorScatter", normal(3, 2, 7, 4), normal(3, 2, 3, 4, seed=1), starts, opset=24, mode=mode)
    expected = feeds["x0"].copy()
    for batch, start in enumerate(starts):
        expected[batch][:, (start + np.arange(3)) % 7] = feeds["x1"][batch]
    assert_same(run(device, model, feeds), [expected])


@pytest.mark.parametrize(
    ("op_type", "arrays", "attributes"),
    [
        ("GatherND", [integers(0, 99, 2, 3, 4, 5).astype(np.uint8), integers(-3, 3, 2, 6, 2)], {"batch_dims": 1}),
        ("GatherElements", [normal(4, 5, 3, dtype=np.float16), integers(-5, 5, 3, 9, 2)], {"axis": 1}),
        ("ReverseSequence", [integers(0, 99, 3, 5, 2), i64(0, 5, 3)], {"batch_axis": 0, "time_axis": 1}),
        ("Tile", [normal(2, 1, 3) > 0, i64(2, 3, 2)], {}),
        ("Tile", [normal(2, 3), i64(0, 2)], {}),
        ("Trilu", [normal(2, 3, 5), np.array(-(2**40))], {}),
        ("OneHot", [i64(0, -1, 4, -5, 2**32), np.array(4), np.float32([-1, 7])], {"axis": 0}),
    ],
)
def test_against_onnxruntime(device, op_type, arrays, attributes):
    check(device, *single(op_type, *arrays, **attributes))


def test_one_hot_takes_floats(device):
    arrays = np.float32([1.9, 2, -1]), np.array(3.5, np.float32), i64(2, 5)
    assert_same(run(device, *single("OneHot", *arrays)), [np.array([[2, 5, 2], [2, 2, 5], [2, 2, 5]])])


@pytest.mark.parametrize(
    ("op_type", "arrays"),
    [
        ("GatherElements", lambda bad: [normal(4), i64(0, bad)]),
        ("GatherND", lambda bad: [normal(4), i64(0, bad)[:, None]]),
        ("ScatterElements", lambda bad: [normal(4), i64(0, bad), normal(2)]),
        ("ScatterND", lambda bad: [normal(4), i64(0, bad)[:, None], normal(2)]),
        ("TensorScatter", lambda bad: [normal(2, 4, 1), normal(2, 1, 1), i64(0, bad)]),
        ("ReverseSequence", lambda bad: [normal(3, 2), i64(0, bad)]),
    ],
)
def test_an_index_out_of_range_fails_the_run_and_only_that_run(device, op_type, arrays):
    model, good = single(op_type, *arrays(3), opset=24, name="culprit")
    session = anygpu.InferenceSession(model, device, fallback=False)
    for bad in (4, -5, 2**32, -(2**63)):
        with pytest.raises(anygpu.Error, match=f"{op_type} node 'culprit': .* out of range"):
            session.run(None, dict(zip(good, arrays(bad))))
    assert_same(session.run(None, good), on_reference(model, good))
