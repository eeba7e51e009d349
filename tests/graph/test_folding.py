"""A node gives the same answer whether the host folds it or a kernel computes it."""

import numpy as np
import pytest
from onnx import TensorProto
from support import assert_same, build, check, kernels_of, node, normal, plans_of

import anygpu
from anygpu_graph.passes import folding
from anygpu_kernels.gemm import operands

EXTREMES = np.float32([0, -0.0, 0.9, -0.9, 2.5, 300, -300, 3e9, -3e9, 1e30, np.inf, -np.inf, np.nan])
DIVIDENDS, DIVISORS = [7, -7, 7, -7, 5, -(2**31), 0], [2, 2, -2, -2, 0, -1, 3]
INTEGERS = [TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.UINT32, TensorProto.INT64]

CASES = {
    "division": ([node("Div", "a b")], np.int32(DIVIDENDS), np.int32(DIVISORS)),
    "remainders": ([node("Mod", "a b"), node("Mod", "a b", "z", fmod=1)], np.int32(DIVIDENDS), np.int32(DIVISORS)),
    "wrapping": ([node("Mul", "a b"), node("Add", "a b", "z")], np.int8([100, -128]), np.int8([100, -1])),
    "casts": ([node("Cast", "a", f"y{to}", to=to) for to in INTEGERS], EXTREMES, None),
    "integer powers": ([node("Pow", "a b")], np.int64([3, 2, -1, -2, 5, 7]), np.int64([39, -1, -3, 3, 0, 30])),
    "mixed powers": ([node("Pow", "a b")], np.int64([3, 10, 2, -2]), np.float32([39, 0.5, -1, 3])),
    "roots": ([node("Pow", "a b")], np.float32([-np.inf, 4, -4, 0]), np.array(0.5, np.float32)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_host_agrees_with_the_kernels(device, name):
    nodes, a, b = CASES[name]
    arrays = {"a": a} if b is None else {"a": a, "b": b}
    folded = anygpu.InferenceSession(build(nodes, {}, arrays), device, fallback=False)
    on_host = folded.run(None, {})
    assert not kernels_of(folded)
    assert_same(on_host, anygpu.InferenceSession(build(nodes, arrays), device, fallback=False).run(None, arrays))


def test_sizes_wrap_like_any_other_integer(device):
    nodes = [
        node("Size", "x", "size"),
        node("Cast", "size", "narrow", to=TensorProto.INT32),
        node("Mul", "narrow large", "product"),
        node("Div", "product three"),
    ]
    feeds = {"x": np.zeros(5, np.float32)}
    model = build(nodes, feeds, {"large": np.int32(300_000_000), "three": np.int32(3)}, dynamic={"x": {0: "n"}})
    session = check(device, model, feeds)
    assert session.run(None, {"x": np.zeros(8, np.float32)})[0] == -631_655_765


def test_quantised_weights_of_any_opset_are_folded(device):
    constants = {"w": np.int8([[1, -2], [3, 4]]), "scale": np.float32([0.5, 2]), "zero": np.int8([1, 0])}
    model = build([node("DequantizeLinear", "w scale zero", axis=0)], {}, constants, opset=13)
    assert not kernels_of(check(device, model, {}))


def test_a_huge_weight_is_transposed_by_a_view_and_so_uploaded_once(device, monkeypatch):
    for module in (folding, operands):
        monkeypatch.setattr(module, "HUGE_WEIGHT", 4096)
    nodes = [node("Gather", "table ids", "x"), node("Transpose", "table", "last"), node("MatMul", "x last")]
    feeds = {"ids": np.int64([7])}
    (plan,) = plans_of(check(device, build(nodes, feeds, {"table": normal(100, 32)}), feeds))
    assert len(plan.executable.weights) == 1
