"""Reductions and normalisations: their values, and that each is one kernel."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, build, check, i64, kernels_of, node, normal, on_reference, single

import anygpu
from anygpu_kernels.operators import reducing
from anygpu_shaders.language import Capabilities

REDUCTIONS = ["ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSum", "ReduceLogSumExp"]


def run(device, model, feeds):
    return anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)


@pytest.mark.parametrize(("dtype", "axes"), [(np.float16, [0, 2]), (np.float64, [1]), (np.int64, [-1])])
def test_reductions(device, dtype, axes):
    feeds = {"x": (np.abs(normal(2, 5, 3)) * 2 + 1).astype(dtype)}
    nodes = [node(name, "x", name, axes=axes, keepdims=0) for name in REDUCTIONS]
    x, over = feeds["x"].astype(np.float64), tuple(axes)
    expected = [x.max(over), x.min(over), x.prod(over), np.log(x.sum(over)), np.log(np.exp(x).sum(over))]
    assert_same(run(device, build(nodes, feeds, opset=13), feeds), [each.astype(dtype) for each in expected])


def test_log_sum_exp_of_extremes(device):
    x = np.float32([[1000, 1000], [-1000, -1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [-np.inf, 3]])
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp(x[:, :1], x[:, 1:])
    assert_same(run(device, *single("ReduceLogSumExp", x, i64(1))), [expected])


@pytest.mark.parametrize(
    ("dtype", "length", "passes"),
    [
        (np.float32, 50_000, 1),
        (ml_dtypes.bfloat16, 37, 1),
        (np.int8, 300, 1),
        (np.uint32, 37, 1),
        (np.float32, 300, 2),
        (np.float64, 37, 2),
        (np.int64, 37, 2),
    ],
)
def test_positions_of_extremes_with_ties_and_nan(device, dtype, length, passes, monkeypatch):
    if passes == 2:
        monkeypatch.setattr(reducing, "capabilities", Capabilities)
    x = np.random.default_rng(0).integers(-5, 5, (4, length)).astype(dtype)
    if "float" in x.dtype.name:
        x[0, [5, 20]], x[1], x[2], x[2, 3] = np.nan, -np.inf, 0.0, -0.0
    nodes = [node("ArgMax", "x", "first", axis=1), node("ArgMin", "x", "last", axis=1, select_last_index=1)]
    expected = [x.argmax(1)[:, None], length - 1 - x[:, ::-1].argmin(1)[:, None]]
    assert_same(run(device, build(nodes, {"x": x}), {"x": x}), expected)


@pytest.mark.parametrize("op_type", ["LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_kin(device, op_type, opset):
    x = normal(2, 6, 5) * 50
    x[0, 0] = -np.inf
    assert len(kernels_of(check(device, *single(op_type, x, opset=opset, axis=1)))) == 1


def test_a_near_certain_class_keeps_its_log_probability(device):
    x = np.float32([[0, -18, -18], [7, 7, -np.inf], [0, -np.inf, -np.inf]])
    (found,) = run(device, *single("LogSoftmax", x))
    np.testing.assert_allclose(found[:, 0], [-2 * np.exp(-18), -np.log(2), 0], rtol=1e-5)


NORMALISATIONS = {
    "LayerNormalization": ([(7,), (7,)], {}),
    "RMSNormalization": ([(5, 7)], {"axis": 2}),
    "InstanceNormalization": ([(8,), (8,)], {}),
    "GroupNormalization": ([(8,), (8,)], {"num_groups": 2}),
    "MeanVarianceNormalization": ([], {}),
    "BatchNormalization": ([(8,)] * 4, {}),
}


@pytest.mark.parametrize("op_type", NORMALISATIONS)
def test_a_normalisation_of_channels_last_data_and_its_activation_are_one_kernel(device, op_type):
    sizes, attributes = NORMALISATIONS[op_type]
    constants = {f"p{n}": np.abs(normal(*size, seed=n)) for n, size in enumerate(sizes)}
    nodes = [
        node("Transpose", "x", "planes", perm=[0, 3, 1, 2]),
        node(op_type, ["planes", *constants], "normal", **attributes),
        node("Relu", "normal", "active"),
        node("Transpose", "active", perm=[0, 2, 3, 1]),
    ]
    feeds = {"x": normal(2, 5, 7, 8)}
    model = build(nodes, feeds, constants, opset=23, dynamic={"x": {0: "batch"}})
    assert len(kernels_of(check(device, model, feeds))) == 1


@pytest.mark.parametrize(("dtype", "offset", "spread"), [(np.float32, 1000, 1), (np.float16, 0, 10_000)])
def test_a_variance_neither_cancels_nor_overflows(device, dtype, offset, spread):
    x = (normal(3, 1000) * spread + offset).astype(dtype)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    assert_same(run(device, *single("LayerNormalization", x, np.ones(1000, dtype))), [expected.astype(dtype)], 1e-3)


def test_batch_normalisations_that_share_a_scale_keep_their_own_statistics(device):
    constants = {name: np.abs(normal(4, seed=n)) for n, name in enumerate(["scale", "bias", "p", "q"])}
    nodes = [node("BatchNormalization", f"x scale bias {rest}", rest[0] * 2) for rest in ("p q", "q p")]
    feeds = {"x": normal(2, 4, 3)}
    check(device, build(nodes, feeds, constants), feeds)


def test_batch_normalisation_in_training(device):
    feeds = {"x": normal(3, 4, 5, dtype=np.float64)} | {name: np.abs(normal(4, dtype=np.float64)) for name in "sbmv"}
    nodes = [node("BatchNormalization", "x s b m v", "y mean variance", training_mode=1, momentum=0.75)]
    check(device, build(nodes, feeds), feeds, 1e-7, on_reference)


def test_parameters_of_the_wrong_size_are_an_error(device):
    with pytest.raises(anygpu.Error, match=r"InstanceNormalization node .* needs 4 values"):
        run(device, *single("InstanceNormalization", normal(1, 4, 3), normal(3), normal(3)))
