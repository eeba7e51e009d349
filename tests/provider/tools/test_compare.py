import math

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from faults import at_one_element, chain, named, plant
from support import build, normal, on_onnxruntime, single
from text_models import parsed

import anygpu
from anygpu.testing import assert_matches_onnxruntime
from anygpu.tools.comparison import references
from anygpu.tools.comparison.tolerances import TOLERANCES, Tolerance, distance, tolerances_of
from anygpu_graph.importing.loading import load
from anygpu_kernels.tensor.movement import narrow
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_models import warp

ONE_DEVICE = DEVICES[0]  # The search is the same on each.
FP32 = Tolerance(TOLERANCES["float32"], "float32")


def test_warp_matches_at_any_size(device):
    for shape in [(2, 5, 9, 7), (1, 5, 1, 7)]:
        feeds = {"features": normal(*shape), "flow": normal(shape[0], 2, *shape[2:], seed=1)}
        report = assert_matches_onnxruntime(warp.build(), feeds, device=device)
        assert report.first_difference is None and not report.cpu_nodes
        assert [output.shape for output in report.outputs] == [list(shape), [shape[0], 1, *shape[2:]]]


@pytest.mark.parametrize(
    ("found", "expected", "problem"),
    [
        ([0.5, 1.002], [0.5, 1.0], "1 of 2 elements differ; at [1]"),
        ([1e-9, 3e-9], [1e-9, 2e-9], "at [1]"),
        ([-1e9, -1e9, -1e9, 0.5, 0.26], [-1e9, -1e9, -1e9, 0.5, 0.25], "at [4]"),
        ([np.nan, 1.0], [1.0, 1.0], "it is nan"),
        ([1.0, 1.0], [np.nan, 1.0], "should be nan"),
        ([-np.inf, 1.0], [np.inf, 1.0], "it is -inf"),
        ([np.inf, 2.0], [np.inf, 1.0], "at [1]"),
        ([0.01], [0.0], "at [0]"),
        ([2**62], [2**62 + 1], "at [0]"),
        ([[1.0]], [1.0], "its shape is [1, 1]"),
        ([1], [1.0], "its type is int64"),
    ],
)
def test_what_counts_as_different(found, expected, problem):
    result = distance(np.array(found), np.array(expected), FP32)
    assert result.error > FP32.bound and problem in result.problem


def test_what_counts_as_equal():
    for array in [np.array([np.nan, np.inf, 0]), np.zeros((0, 3)), np.array(["a"], object), np.array(True)]:
        assert distance(array, array.copy(), FP32).error == 0
    assert distance([np.ones(2)], [np.ones(2), np.ones(2)], FP32).error == math.inf


def test_a_given_tolerance_is_relative_to_the_largest_value():
    found, expected = np.array([1000, 0.1, 0.2, 1.3]), np.array([1000, 0.1, 0.2, 0.3])
    assert distance(found, expected, Tolerance(1e-2, "given")).error == pytest.approx(1e-3)


def test_each_output_gets_the_tolerance_of_the_coarsest_step_on_its_way():
    nodes = [
        named("Cast", "x", "half", to=10),
        named("Cast", "half", "through_half", to=1),
        named("Cast", "half_weight", "weight", to=1),
        named("Mul", "x weight", "plain"),
        named("QuantizeLinear", "x scale", "bytes"),
        named("DequantizeLinear", "bytes scale", "rounded"),
    ]
    constants = {"half_weight": np.float16(2), "scale": np.float32(0.1)}
    model = load(build(nodes, {"x": normal(3)}, constants))
    found = tolerances_of(model, "fp32", None)
    assert [found[name].basis for name in ("through_half", "plain", "rounded")] == ["float16", "float32", "quantised"]
    assert tolerances_of(model, "fp16", None)["plain"].basis == "float16"


@pytest.mark.parametrize("change", [lambda y: y + 0.01, lambda y: y * math.nan], ids=["slightly", "nan"])
def test_one_wrong_element_is_traced_to_its_node(device, monkeypatch, change):
    plant(monkeypatch, "Tanh", at_one_element(change))
    model, feeds = chain()
    feeds["x"][0, 0, 0, 0] = 1
    report = anygpu.compare(model, feeds, device)
    first = report.first_difference
    assert not report.ok and not report
    assert (first.name, first.op_type, first.cause) == ("squash", "Tanh", "made here")
    assert "1 of 128 elements differ" in str(report) and "agrees with onnxruntime" in str(report)
    gate = next(each for each in report.node_errors if each.name == "gate")
    assert gate.own_error < 1e-6 and gate.error > 1e-3


def test_a_wrong_shape_is_traced_to_its_node(monkeypatch):
    plant(monkeypatch, "Tanh", lambda y, _: narrow(y, 1, 0, 1))
    report = anygpu.compare(*chain(), ONE_DEVICE)
    assert report.first_difference.name == "squash" and "its shape is [1, 1, 8, 8]" in str(report)


def test_a_small_error_that_grows_is_called_inherited(monkeypatch):
    plant(monkeypatch, "Abs", lambda y, _: pointwise(lambda v: v * 1.00005, y))
    feeds = {"x": np.linspace(1, 2, 16, dtype=np.float32)}
    nodes = [named("Abs", "x", "drift"), named("Sub", "drift near", "cancel"), named("Neg", "cancel", "y")]
    first = anygpu.compare(build(nodes, feeds, {"near": feeds["x"] - 0.001}), feeds, ONE_DEVICE).first_difference
    assert (first.name, first.cause, first.nodes) == ("cancel", "inherited", ["drift", "cancel"])
    assert "Abs node 'drift'" in first.explanation


def test_a_fault_that_needs_fusion_is_found_and_saved(device, monkeypatch, tmp_path):
    model, feeds = chain()
    plant(monkeypatch, "Tanh", lambda y, x: y if x.storage else pointwise(lambda v: v + 0.1, y))
    report = anygpu.compare(model, feeds, device)
    first = report.first_difference
    assert (first.name, first.cause, first.nodes) == ("squash", "fused", ["root", "squash"])

    report.save_repro(tmp_path)
    piece = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(piece, full_check=True)
    given, right = (
        onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "test_data_set_0" / f"{kind}_0.pb"))
        for kind in ("input", "output")
    )
    np.testing.assert_array_equal(on_onnxruntime(piece, {"magnitude": given})[0], right)
    assert not anygpu.compare(piece, {"magnitude": given}, device).ok
    with pytest.raises(anygpu.Error, match="already holds a model"):
        report.save_repro(tmp_path)


def test_an_overflow_is_named_and_keep_fp32_mends_it(device):
    feeds = {"x": np.abs(normal(8, 16)) * 10}
    constants = {"large": np.abs(normal(16, 16)) * 1000, "small": normal(16, 8) / 1000}
    nodes = [named("Abs", "x", "harmless"), named("MatMul", "harmless large", "up"), named("MatMul", "up small", "y")]
    model = build(nodes, feeds, constants)
    first = anygpu.compare(model, feeds, device, "fp16").first_difference
    assert (first.name, first.cause) == ("up", "overflow")
    assert anygpu.compare(model, feeds, device, "fp16", keep_fp32=first.keep_fp32).ok


def test_random_numbers_are_not_blamed_on_a_kernel():
    feeds = {"x": normal(32)}
    model = build([named("RandomNormalLike", "x", "noise"), named("Add", "x noise", "y")], feeds)
    first = anygpu.compare(model, feeds, ONE_DEVICE).first_difference
    assert (first.name, first.cause) == ("noise", "random")


def test_the_reference_overrules_onnxruntime_where_that_is_wrong():
    model, feeds = single("Range", *map(np.array, np.float32([0, 10000, 0.1])))
    report = anygpu.compare(model, feeds, ONE_DEVICE, tolerance=1e-6)
    assert report.ok and report.reference == "onnx.reference" and report.first_difference is None
    assert "onnxruntime differs, first at Range" in str(report)


def test_the_reference_stands_in_where_onnxruntime_refuses(monkeypatch):
    model, feeds = single("GridSample", normal(1, 1, 2, 2, 2), normal(1, 1, 2, 2, 3) / 2, mode="cubic")
    report = anygpu.compare(model, feeds, ONE_DEVICE)
    assert report.ok and "onnx.reference was asked" in str(report)
    monkeypatch.setattr(references, "PATIENCE", 0)
    with pytest.raises(anygpu.Error, match=r"nothing to compare .* takes more than 0 s"):
        anygpu.compare(model, feeds, ONE_DEVICE)


def test_nodes_on_the_cpu_are_reported_and_fail_the_assertion():
    feeds = {"x": normal(4)}
    nodes = [named("Abs", "x", "a"), named("Cast", "a", "text", to=8), named("Cast", "text", "y", to=1)]
    report = anygpu.compare(build(nodes, feeds), feeds, ONE_DEVICE)
    assert report.ok and "1 of 3 nodes ran on the device; 2 ran on the CPU (Cast)" in str(report)
    with pytest.raises(anygpu.Error, match="fallback is off"):
        assert_matches_onnxruntime(build(nodes, feeds), feeds, device=ONE_DEVICE)


def test_a_failed_run_says_whether_onnxruntime_fails_too(monkeypatch):
    feeds = {"x": np.array([1, 2])}
    model = build([named("Abs", "x", "index"), named("Gather", "table index", "y")], feeds, {"table": normal(4)})
    with pytest.raises(anygpu.Error, match=r"out of range$"):
        anygpu.compare(model, {"x": np.array([1, 9])}, ONE_DEVICE)
    plant(monkeypatch, "Abs", lambda y, _: pointwise(lambda v: v + 9, y))
    with pytest.raises(anygpu.Error, match="out of range; onnxruntime runs the same inputs"):
        anygpu.compare(model, feeds, ONE_DEVICE)


@pytest.mark.parametrize("tolerance", [-1, math.nan, math.inf, "tight"])
def test_a_tolerance_that_cannot_judge_is_refused(tolerance):
    with pytest.raises(anygpu.Error, match="tolerance"):
        anygpu.compare(*chain(), ONE_DEVICE, tolerance=tolerance)


def test_the_assertion_fails_with_the_report(monkeypatch):
    plant(monkeypatch, "Tanh", lambda y, _: pointwise(lambda v: v + 0.01, y))
    with pytest.raises(AssertionError, match="First difference: Tanh node 'squash'"):
        assert_matches_onnxruntime(*chain(), device=ONE_DEVICE)
    assert_matches_onnxruntime(*chain(), device=ONE_DEVICE, tolerance=0.1)


def test_an_overflow_is_named_though_a_rewrite_merges_its_reader():
    text = """g (float[8,16] x, float[16,8] w) => (float[8,8] y) {
        [first] h = MatMul(x, big) [scale] a = Mul(h, c) [second] y = MatMul(a, w) }"""
    model = parsed(text, big=normal(16, 16) * 1e3, c=np.float32(1e-3))
    feeds = {"x": normal(8, 16) * 1e2, "w": normal(16, 8)}
    first = anygpu.compare(model, feeds, ONE_DEVICE, "fp16").first_difference
    assert (first.name, first.cause) == ("first", "overflow")
    assert anygpu.compare(model, feeds, ONE_DEVICE, "fp16", keep_fp32=first.keep_fp32).ok


def test_the_report_says_when_the_quantised_tolerance_applies():
    feeds = {"x": normal(8)}
    nodes = [named("QuantizeLinear", "x scale", "bytes"), named("DequantizeLinear", "bytes scale", "y")]
    report = anygpu.compare(build(nodes, feeds, {"scale": np.float32(0.1)}), feeds, ONE_DEVICE)
    assert report.ok and "'y' may differ by 15%" in " ".join(report.findings())


def test_four_bit_weights_are_held_to_float_tolerance_at_any_accuracy_level(monkeypatch):
    monkeypatch.setenv("ANYGPU_LIMITS", "integer_dot")  # With those we round too, to 16 bits.
    text = """g (float[3,64] x) => (float[3,16] y) {
        y = com.microsoft.MatMulNBits<K = 64, N = 16, bits = 4, block_size = 32, accuracy_level = 4>(x, w, scales) }"""
    model = parsed(text, w=np.random.default_rng(0).integers(0, 256, (16, 2, 16), np.uint8), scales=normal(32))
    report = anygpu.compare(model, {"x": normal(3, 64)}, ONE_DEVICE)
    assert report.outputs[0].basis == "float32" and report.outputs[0].error < 1e-5
    assert report.reference == "onnxruntime" and not report.notes
