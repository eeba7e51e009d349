"""What PyTorch spells with several nodes: GroupNorm, roll, and masks."""

import numpy as np
import pytest
from claims import claim
from onnx import TensorProto, helper, numpy_helper
from support import assert_same, build, check, i64, kernels_of, node, normal, on_onnxruntime, plans_of

import anygpu
from anygpu.device.discovery import open_device

FAR = 2**63 - 1


@pytest.fixture
def many_units(device, monkeypatch):
    """A device so wide that long rows are shared among workgroups."""
    workgroup_size = min(open_device(device).capabilities.workgroup_size, 128)
    claim(monkeypatch, device, compute_units=132, workgroup_size=workgroup_size)


def group_norm(groups, dynamic=None):
    """Of an image whose channels lie last in memory, as after a convolution."""
    nodes = [
        node("Transpose", "x", "image", perm=[0, 3, 1, 2]),
        node("Reshape", "image grouped", "rows"),
        node("InstanceNormalization", "rows scale bias", "normal"),
        node("Shape", "image", "shape"),
        node("Reshape", "normal shape", "back"),
        node("Sigmoid", "back", "z"),
        node("Transpose", "z", perm=[0, 2, 3, 1]),
    ]
    weights = {"grouped": i64(0, groups, -1), "scale": normal(groups, seed=1), "bias": normal(groups, seed=2)}
    return lambda feeds: build(nodes, feeds, weights, dynamic=dynamic)


def test_group_norm_is_one_kernel(device):
    feeds = {"x": normal(2, 9, 7, 12)}
    assert kernels_of(check(device, group_norm(2)(feeds), feeds)) == ["reduce"]


def test_long_groups_are_read_once_for_their_moments(device, many_units):
    feeds = {"x": normal(1, 47, 43, 12)}
    assert kernels_of(check(device, group_norm(2)(feeds), feeds)) == ["reduce", "reduce", "pointwise"]


def test_long_groups_of_changing_sizes(device, many_units):
    model = group_norm(3, {"x": {1: "height", 2: "width"}})({"x": normal(2, 1, 1, 12)})
    session = anygpu.InferenceSession(model, device, fallback=False)
    for sides in (64, 64), (23, 23), (61, 37):  # The second leaves some chunks empty.
        feeds = {"x": normal(2, *sides, 12)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_a_large_mean_does_not_cancel_in_a_long_row(device, many_units):
    feeds = {"x": normal(2, 20_011) + np.float32(1000)}
    model = build([node("LayerNormalization", "x scale")], feeds, {"scale": np.ones(20_011, np.float32)})
    x = feeds["x"].astype(np.float64)
    exact = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    check(device, model, feeds, 1e-3, reference=lambda *_: [exact.astype(np.float32)])


@pytest.mark.parametrize(
    ("start", "end", "head_end"), [(3, FAR, 3), (-2, 7, -2), (9, FAR, 9), (0, 7, 0), (3, 6, 3), (3, 7, 2)]
)
def test_a_tail_and_then_a_head(device, start, end, head_end):
    feeds = {"x": normal(2, 7, 5)}
    nodes = [node("Slice", "x start end axis", "tail"), node("Slice", "x zero head_end axis", "head")]
    bounds = {"start": i64(start), "end": i64(end), "head_end": i64(head_end), "zero": i64(0), "axis": i64(-2)}
    check(device, build([*nodes, node("Concat", "tail head", axis=1)], feeds, bounds), feeds)


def test_a_roll_does_not_trust_a_declared_size(device):
    feeds = {"x": normal(5)}
    nodes = [node("Relu", "x", "r"), node("Slice", "r one end zero", "tail"), node("Slice", "r zero one zero", "head")]
    bounds = {"zero": i64(0), "one": i64(1), "end": i64(3)}
    model = build([*nodes, node("Concat", "tail head", axis=0)], feeds, bounds, dynamic={"x": {0: "n"}})
    model.graph.value_info.append(helper.make_tensor_value_info("r", TensorProto.FLOAT, [3]))
    check(device, model, feeds)


def test_rolls_need_no_copy(device):
    feeds, nodes = {"x0": normal(56, 56, 4)}, []
    for axis in range(2):
        nodes += [
            node("Slice", f"x{axis} by far a{axis}", f"t{axis}"),
            node("Slice", f"x{axis} a0 by a{axis}", f"h{axis}"),
        ]
        nodes.append(node("Concat", f"t{axis} h{axis}", f"x{axis + 1}", axis=axis))
    model = build(nodes, feeds, {"by": i64(3), "far": i64(FAR), "a0": i64(0), "a1": i64(1)})
    assert kernels_of(check(device, model, feeds)) == ["pointwise"]


def test_a_mask_that_is_scattered_into_a_fill_is_folded(device):
    feeds, fill = {"x": normal(56, 56)}, numpy_helper.from_array(np.float32([2]))
    nodes = [node("ConstantOfShape", "shape", "fill", value=fill), node("ScatterND", "fill rows new", "mask")]
    constants = {"shape": i64(56, 56), "rows": i64(3, 50)[:, None], "new": normal(2, 56, seed=1)}
    assert kernels_of(check(device, build([*nodes, node("Add", "x mask")], feeds, constants), feeds)) == ["pointwise"]


def test_a_padding_mask_is_not_stored_for_every_query(device):
    feeds = {name: normal(1, 2, 40, 16, seed=seed) for seed, name in enumerate("qkv")}
    feeds["keep"] = np.arange(40).reshape(1, 1, 1, 40) < 31
    nodes = [node("And", "every_query keep", "allowed"), node("Where", "allowed zero low", "mask")]
    nodes += [node("Transpose", "k", "t", perm=[0, 1, 3, 2]), node("MatMul", "q t", "s"), node("Add", "s mask", "m")]
    nodes += [node("Softmax", "m", "p"), node("MatMul", "p v")]
    constants = {"every_query": np.ones((1, 1, 40, 1), bool), "zero": np.float32(0), "low": np.float32(-1e30)}
    session = check(device, build(nodes, feeds, constants), feeds)
    assert "attention" in kernels_of(session)
    (plan,) = plans_of(session)
    assert 4 * 40 * 40 not in [plan.last_run[1].numbers[slot.bytes] for slot in plan.executable.slots]


@pytest.mark.parametrize("steps", range(5))
def test_expanded_codes_are_dequantised_whatever_they_cost(device, steps):
    """At some length of the chain, the floats are worth storing before they are broadcast."""
    feeds = {"x": normal(3, 1)}
    nodes = [node("Exp", "x", "c0"), *(node("Abs", f"c{n}", f"c{n + 1}") for n in range(steps))]
    nodes += [node("Cast", f"c{steps}", "codes", to=TensorProto.UINT8), node("Expand", "codes shape", "wide")]
    nodes.append(node("DequantizeLinear", "wide scale"))
    check(device, build(nodes, feeds, {"shape": i64(3, 5), "scale": np.float32(0.1)}), feeds)
