"""Models that bend ONNX's rules, and that onnxruntime runs. Each gives onnxruntime's answer, on the device."""

import numpy as np
import pytest
from conftest import DEVICES
from onnx import TensorProto, helper, numpy_helper
from plugin_support import plugin_session
from support import assert_same, check, i64, normal, on_onnxruntime
from text_models import check_both_ways, function, parsed

import anygpu

X = normal(3, 4)
BRANCHES = "then_branch = a () => (float[3,4] p) { p = Add(x, w) }, else_branch = b () => (float[3,4] q) { q = Abs(x) }"


def of(body, functions="", opset=18, **constants):
    return parsed(f"g (float[3,4] x) => (float[?,?] y) {{ {body} }}{functions}", opset, **constants)


def importing(model, *opsets):
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*each) for each in opsets)
    return model


def declaring(model, name, element, shape):
    model.graph.value_info.append(helper.make_tensor_value_info(name, element, shape))
    return model


def input_typed_elsewhere():
    model = declaring(of("y = Neg(x)"), "x", TensorProto.FLOAT, [3, 4])
    model.graph.input[0].ClearField("type")
    return model


def unused_weight_cut_short():
    model = of("y = Neg(x)", w=X)
    model.graph.initializer[0].raw_data = bytes(4)
    return model


def branch_with_its_weight_as_an_input():
    model = of(f"y = If(c) <{BRANCHES}>", opset=9, c=True)
    branch = model.graph.node[0].attribute[0].g
    branch.initializer.append(numpy_helper.from_array(2 * X, "w"))
    branch.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3, 4]))
    return model


STATELESS_LOOP = """y = Loop(n, c) <body = b (int64 i, bool go) => (bool on, float[4] row) {
    on = Identity(go) row = Gather(x, i) }>"""
GRAPH_ARGUMENT = "k = local.F<g = b () => (float[1] o) { o = Constant<value = float[1] {2}>() }>(c) y = Mul(x, k)"
MODELS = {
    "vendor domain not imported": importing(of("y = com.microsoft.FastGelu(x)"), ("", 18)),
    "standard domain not imported": importing(of("y = Softmax<axis = 0>(x)"), ("com.microsoft", 1)),
    "domain imported twice": importing(of("y = Softmax<axis = 0>(x)"), ("ai.onnx", 11), ("", 18)),
    "input typed among the other values": input_typed_elsewhere(),
    "stale type of a weight": declaring(of("y = Add(x, w)", w=X), "w", TensorProto.FLOAT16, [2]),
    "unused weight cut short": unused_weight_cut_short(),
    "constant newer than its opset": of("w = Constant<value_float = 2.0>() y = Add(x, w)", opset=9),
    "branch with its weight as an input": branch_with_its_weight_as_an_input(),
    "nodes out of order": of(f"y = If(c) <{BRANCHES}> w = Neg(x)", c=True),
    "loop with no state": of(STATELESS_LOOP, n=np.int64(3), c=True),
    "function of another opset": of("y = local.F(x)", function("F (p) => (q) { q = Softmax<axis = 0>(p) }", 11)),
    "function given a graph": of(
        GRAPH_ARGUMENT,
        function("F<g> (c) => (q) { q = If(c) <then_branch: graph = @g, else_branch: graph = @g> }"),
        c=True,
    ),
    "function with a default, and an input left out": of(
        "y = local.F(x)",
        function("F<a: float = 3.0> (p, low) => (q) { e = Elu<alpha: float = @a>(p) q = Clip(e, low) }"),
    ),
    "function named like an operator": of(
        "y = Relu(x)", '\n<domain: "", opset_import: ["": 18]> Relu (p) => (q) { q = Neg(p) }'
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_odd_model(name):
    """Loading is the same for every device."""
    check_both_ways(DEVICES[0], MODELS[name], {"x": X})


def test_a_private_attribute_is_ignored():
    check(DEVICES[0], of("y = Neg<__note = 1>(x)"), {"x": X})


def test_a_function_that_returns_its_input_or_one_value_twice():
    model = of("a, b, c = local.F(x) y = Sum(a, b, c)", function("F (p) => (p, q, q) { q = Abs(p) }"))
    check(DEVICES[0], model, {"x": X}, reference=lambda *_: [X + 2 * np.abs(X)])


def test_a_default_graph_that_calls_its_own_function_is_refused():
    default = "g: graph = b () => (float[3,4] o) { o = local.F(c) }"
    model = of(
        "y = local.F(c)",
        function(f"F<{default}> (c) => (q) {{ q = If(c) <then_branch: graph = @g, else_branch: graph = @g> }}"),
        c=True,
    )
    with pytest.raises(anygpu.Error, match="more than 30 deep"):
        anygpu.InferenceSession(model, DEVICES[0])


def test_text_constants_take_any_utf8():
    text = """g () => (string[2] y, string z) {
        y = Constant<value_strings = ["é", "名"]>() z = Constant<value_string = "ü">() }"""
    y, z = anygpu.InferenceSession(parsed(text), DEVICES[0]).run(None, {})
    assert (y.tolist(), z.tolist()) == (["é", "名"], "ü")


def test_a_sparse_constant_with_external_data(tmp_path):
    model, values = of("y = Add(x, w)"), TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2])
    values.data_location = TensorProto.EXTERNAL
    values.external_data.add(key="location", value="w.bin")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, numpy_helper.from_array(i64(0, 3)), [4]))
    (tmp_path / "w.bin").write_bytes(np.float32([1, 2]).tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    check(DEVICES[0], tmp_path / "model.onnx", {"x": X}, reference=lambda *_: [X + np.float32([1, 0, 0, 2])])


def test_stft_of_a_signal_with_no_last_axis(device):
    text = "g (float[2,40] x) => (float[?,?,?,?] y) { y = STFT(x, step, window, length) }"
    model = parsed(text, step=i64(5), window=np.float32(np.hanning(16)), length=np.int64(16))
    check_both_ways(device, model, {"x": normal(2, 40)}, 1e-4)


def test_concat_passes_over_the_other_sizes_of_an_empty_part(device):
    text = """g (float[?,?] x, float[?,?] e) => (float[?,?] y, float[?,?] z) {
        y = Concat<axis = 0>(e, x, e) z = Concat<axis = 0>(e, e) }"""
    for shape in (0, 0), (0, 7):
        check_both_ways(device, parsed(text), {"x": X, "e": np.zeros(shape, np.float32)})


def test_concat_ends_in_zeros_for_an_empty_part_that_has_a_length(device):
    """onnxruntime gives this shape, and never writes the last rows."""
    model = parsed("g (float[?,?] x, float[?,?] e) => (float[?,?] y) { y = Concat<axis = 0>(x, e, x) }")
    feeds = {"x": X, "e": np.zeros((4, 0), np.float32)}
    (expected,) = on_onnxruntime(model, feeds)
    expected[-4:] = 0
    for session in anygpu.InferenceSession(model, device, fallback=False), plugin_session(model, device):
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected)


@pytest.mark.parametrize(("given", "scale"), [("float16", "float"), ("float", "float16")])
def test_layer_normalization_before_opset_17_gives_the_type_of_its_scale(device, given, scale):
    types = {"float16": np.float16, "float": np.float32}
    text = f"g ({given}[3,4] x) => ({scale}[3,4] y) {{ n = LayerNormalization(x, s, s) y = Add(n, s) }}"
    check_both_ways(device, parsed(text, 14, s=normal(4, dtype=types[scale])), {"x": X.astype(types[given])})


@pytest.mark.parametrize("opset", [11, 19])
def test_a_pooling_window_may_overhang_by_less_than_its_stride(device, opset):
    window = "kernel_shape = [3, 2], strides = [3, 2]"
    text = f"""g (float[1,2,H,4] x) => (float[?,?,?,?] y, float[?,?,?,?] none) {{
        a = MaxPool<{window}>(x) b = AveragePool<{window}>(x) c = LpPool<{window}>(x)
        d = AveragePool<{window}, count_include_pad = 1>(x) y = Concat<axis = 1>(a, b, c, d)
        none = MaxPool<kernel_shape = [5, 2], strides = [2, 1]>(x) }}"""
    model, taller = parsed(text, opset), {"x": normal(1, 2, 7, 4)}
    session = check_both_ways(device, model, {"x": normal(1, 2, 2, 4)})
    assert_same(session.run(None, taller), on_onnxruntime(model, taller))
