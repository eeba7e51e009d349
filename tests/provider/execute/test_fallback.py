"""With fallback on, whatever onnxruntime runs gives the right answer, and the rest of the model stays on the device."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_same, build, check, i64, node, normal, on_onnxruntime, on_reference

import anygpu
from anygpu.execute.fallbacks import FallbackWarning


def parse(text, opset=21):
    imports = f'"": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")


def opened(model, device, *on_cpu):
    with pytest.warns(FallbackWarning):
        session = anygpu.InferenceSession(model, device)
    assert sorted(each.op_type for each in session.cpu_nodes) == sorted(on_cpu)
    return session


def test_strings(device):
    model = parse("""
    texts (string[2] words, int64[2] n) => (string[2] joined, float[2] y, string[1] fixed) <string[1] dash = {"é-"}> {
        twice = Add(n, n)
        digits = Cast<to = 8>(twice)
        fixed = StringConcat(dash, dash)
        dashed = StringConcat(words, dash)
        joined = StringConcat(dashed, digits)
        parsed = Cast<to = 1>(digits)
        y = Neg(parsed)
    }""")
    feeds = {"words": np.array(["a", "βγ"], object), "n": i64(2, 30)}
    session = opened(model, device, "Cast", "Cast", *["StringConcat"] * 3)
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_a_constant_string_is_an_output_of_text(device):
    model = parse('fixed () => (string[2] y) { y = Constant<value = string[2] {"é", "bc"}>() }')
    assert_same(anygpu.InferenceSession(model, device).run(None, {}), on_onnxruntime(model, {}))


def test_sequences_pass_to_the_cpu_and_back(device):
    model = parse("""
    lists (seq(float[?]) given, float[3] x) => (seq(float[?]) longer, float[?] y) {
        negated = Neg(x)
        inserted = SequenceInsert(given, negated)
        wrapped = Optional(inserted)
        first = OptionalGetElement(wrapped)
        flat = ConcatFromSequence<axis = 0>(first)
        y = Abs(flat)
        longer = SequenceInsert(first, y)
    }""")
    session = opened(model, device, "Optional", "OptionalGetElement")
    for given in ([normal(2), normal(5)], []):
        feeds = {"given": given, "x": normal(3)}
        (longer, y), (their_longer, their_y) = session.run(None, feeds), on_onnxruntime(model, feeds)
        assert_same([*longer, y], [*their_longer, their_y])


def test_optionals(device):
    model = parse("""
    maybe (optional(float[3]) given, float[3] x) => (float[3] y) {
        present = OptionalHasElement(given)
        chosen = If(present) <
            then_branch = some () => (float[3] sum) { inside = OptionalGetElement(given) sum = Add(inside, x) },
            else_branch = none () => (float[3] same) { same = Identity(x) }>
        y = Neg(chosen)
    }""")
    session, x = opened(model, device, "OptionalHasElement", "OptionalGetElement"), normal(3)
    for feeds, expected in (({}, -x), ({"given": x}, -2 * x), ({"given": None}, -x)):
        assert_same(session.run(None, {"x": x, **feeds}), [expected])


def test_maps_and_classical_models(device):
    model = parse("""
    classifying (map(string, float) features) => (int64[?] label, seq(map(int64, float)) scores) {
        vector = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(features)
        squared = Mul(vector, vector)
        label, raw = ai.onnx.ml.LinearClassifier<
            classlabels_ints = [3, 5], coefficients = [1.0, -1.0, -1.0, 2.0], intercepts = [0.0, 0.5]>(squared)
        negated = Neg(raw)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(negated)
    }""")
    feeds = {"features": {"b": 2.0, "a": 0.5}}
    label, scores = opened(model, device, "DictVectorizer", "LinearClassifier", "ZipMap").run(None, feeds)
    assert (label.tolist(), scores) == ([5], [{3: 3.75, 5: -8.25}])


@pytest.mark.parametrize("narrow", ["float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_narrow_types_cross_in_both_directions(device, narrow):
    dtype = np.dtype(getattr(ml_dtypes, narrow))
    nodes = [
        node("DequantizeLinear", "x scale", "wide"),
        node("Add", "wide wide", "twice"),
        node("QuantizeLinear", "twice scale zero", "y"),
    ]
    feeds = {"x": np.array([0, 1, 2, 3, 7], np.float32).astype(dtype)}
    model = build(nodes, feeds, {"scale": np.float32(0.5), "zero": np.zeros((), dtype)})
    (found,) = opened(model, device, "DequantizeLinear", "QuantizeLinear").run(None, feeds)
    assert found.dtype == dtype
    assert_same([found.astype(np.float32)], [on_reference(model, feeds)[0].astype(np.float32)])


def test_bfloat16_crosses_between_the_device_and_the_cpu(device):
    model = parse("""
    halves (bfloat16[4] x) => (bfloat16[4] y) {
        twice = Add(x, x)
        narrow = Cast<to = 19, saturate = 0>(twice)
        back = Cast<to = 16>(narrow)
        y = Neg(back)
    }""")
    x = np.array([1, -2.5, np.inf, 0.25], ml_dtypes.bfloat16)
    assert_same(opened(model, device, "Cast", "Cast").run(None, {"x": x}), [-(x + x)])


@pytest.mark.parametrize("indices", [i64(1, 5), i64(0, 1, 1, 2).reshape(2, 2)])
def test_sparse_constants_need_no_fallback(device, indices):
    def sparse(name):
        values = numpy_helper.from_array(np.float32([2, -3]), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3])

    nodes = [node("Constant", [], "c", sparse_value=sparse("c")), node("Mul", "x c", "t"), node("Add", "t w")]
    feeds, dense = {"x": normal(2, 3)}, np.float32([[0, 2, 0], [0, 0, -3]])
    model = build(nodes, feeds)
    model.graph.sparse_initializer.append(sparse("w"))
    check(device, model, feeds, reference=lambda *_: [feeds["x"] * dense + dense])
    assert len(model.graph.sparse_initializer) == 1


def test_a_cpu_loop_keeps_its_patterns_and_its_external_weights(device, tmp_path):
    model = parse("""
    collecting (float[3] x) => (float[?, 3] y) <int64 two = {2}> {
        text = Cast<to = 8>(x)
        shifted = Add(x, outer)
        last, y = Loop(two, "", text) <body = body (int64 i, bool go, string[3] s) => (bool on, string[3] t, inverse) {
            on = Identity(go)
            product = Mul(shifted, inner)
            sum = Add(product, outer)
            root = Sqrt(sum)
            inverse = Reciprocal(root)
            t = Identity(s)
        }>
    }""")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 2, 3]), "outer"))
    model.graph.node[2].attribute[0].g.initializer.append(numpy_helper.from_array(np.float32([4, 5, 6]), "inner"))
    feeds = {"x": np.float32([1, 2, 4])}
    expected = on_onnxruntime(model, feeds)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    session = opened(tmp_path / "model.onnx", device, "Cast", "Loop")
    assert_same(session.run(None, feeds), expected)


def test_a_cpu_node_inside_a_function_that_is_called_twice(device):
    model = parse("""
    calling (float[3] x) => (float[3] y) { t = local.Through(x) y = local.Through(t) }
    <domain: "local", opset_import: ["": 21]>
    Through (a) => (b) { twice = Add(a, a) text = Cast<to = 8>(twice) b = Cast<to = 1>(text) }""")
    x = np.float32([1, -2, 3])
    assert_same(opened(model, device, *["Cast"] * 4).run(None, {"x": x}), [4 * x])


def test_types_are_known_after_onnxruntimes_own_operators(device):
    """Without types, the last Cast would be found to need the CPU only during a run."""
    nodes = [
        node("Gelu", "x", "a", domain="com.microsoft"),
        node("Neg", "a", "b"),
        node("Inverse", "b", "c", domain="com.microsoft"),
        node("Cast", "c", "d", to=TensorProto.STRING),
        node("Identity", "d", "e"),
        node("Cast", "e", to=TensorProto.FLOAT),
    ]
    feeds = {"x": np.float32([[1, 2], [3, 0.5]])}
    model = build(nodes, feeds)
    session = opened(model, device, "Inverse", "Cast", "Identity", "Cast")
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_an_operator_that_nothing_runs_is_named_when_the_session_is_made(device):
    model = parse("unknown (float[3] x) => (float[3] y) { y = local.Mystery(x) }")
    with pytest.raises(anygpu.Error, match=r"onnxruntime cannot run local\.Mystery node"):
        anygpu.InferenceSession(model, device)
