"""fp16 mode must not break a model that float16 suits, and `keep_fp32` takes any of the model's names."""

import numpy as np
import pytest
from conftest import DEVICES
from matrix_emulation import pretend
from plugin_support import plugin_session
from support import check, i64, kernels_of, normal
from text_models import check_both_ways, function, parsed

import anygpu
from anygpu.compile import partitioner
from anygpu_graph.importing.loading import load
from anygpu_graph.nodes import name_of
from anygpu_graph.passes.precision import float32_nodes
from anygpu_graph.passes.simplify import simplify

POSITIONS = np.float32([5, 700, 2051, 4099, 6001, 8191]).reshape(6, 1)
FREQUENCIES = np.float32(10000.0 ** -(np.arange(8) / 8)).reshape(1, 8)
LOOP = """a = Loop(two, yes, zeros) <body = b (int64 n, bool go, float[6,8] s) => (bool on, float[6,8] t) {
    on = Identity(go) step = MatMul(p, f) t = Add(s, step) }> y = Sin(a)"""
FROM_POSITIONS = {
    "rotary angles": "a = MatMul(p, f) twice = Concat<axis = 1>(a, a) c = Cos(twice) s = Sin(twice) y = Add(c, s)",
    "einsum": 'a = Einsum<equation = "ik,kj->ij">(p, f) y = Cos(a)',
    "two products": "a = Gemm(p, f) b = MatMul(a, eye) y = Sin(b)",
    "fraction": "a = MatMul(p, f) whole = Floor(a) y = Sub(a, whole)",
    "remainder": "a = MatMul(p, f) y = Mod<fmod = 1>(a, period)",
    "index": "a = MatMul(p, f) i = Cast<to = 7>(a) y = Gather(table, i)",
    "one-hot": "a = MatMul(p, f) same = Equal(a, p) y = Cast<to = 1>(same)",
    "loop": LOOP,
}


@pytest.mark.parametrize("name", FROM_POSITIONS)
def test_angles_and_indices_are_not_rounded(device, name):
    constants = {"f": FREQUENCIES, "eye": np.eye(8, dtype=np.float32), "period": np.float32(7), "table": normal(8192)}
    constants |= {"two": np.int64(2), "yes": True, "zeros": np.zeros((6, 8), np.float32)}
    model = parsed(f"g (float[6,1] p) => (float[6,?] y) {{ {FROM_POSITIONS[name]} }}", **constants)
    check_both_ways(device, model, {"p": POSITIONS}, 2e-3, precision="fp16")


def test_the_phase_of_a_quiet_signal(device):
    text = """g (float[1,64,1] x) => (float[1,7,7,1] y) { spectrum = STFT(x, step, , length)
        inner = Slice(spectrum, one, eight, two) re, im = Split<axis = 3, num_outputs = 2>(inner)
        ratio = Div(im, re) y = Atan(ratio) }"""
    model = parsed(text, step=np.int64(8), length=np.int64(16), one=i64(1), eight=i64(8), two=i64(2))
    check_both_ways(device, model, {"x": normal(1, 64, 1) * 1e-9}, 1e-3, precision="fp16")


def kept_in(text, keep_fp32=(), **constants):
    simplify(model := load(parsed(text, **constants)), lambda _: False)
    return {name_of(node) for node in float32_nodes(model.graph, keep_fp32)}


def test_float32_reaches_back_to_the_nearest_learned_layer_and_not_through_a_shape():
    text = """g (float[N,128] x) => (float[N,128] y, float[1] z) {
        [deep] a = MatMul(x, w) [active] b = Relu(a) [last] c = MatMul(b, w) [wave] y = Sin(c)
        [measure] s = Shape<end = 1>(a) [real] n = Cast<to = 1>(s) z = Cos(n) }"""
    assert kept_in(text, w=normal(128, 128)) == {"last", "real"}


@pytest.mark.parametrize(
    ("operand", "size"),
    [
        ("a = Mul(x, small)", 1e5),
        ("t = Transpose(x) a = Div(t, small)", 1e-7),
        ("h = MatMul(x, eye) square = Mul(h, h) t = Transpose(square) a = Mul(t, small)", 500),
    ],
    ids=["large input", "tiny input", "large intermediate"],
)
def test_a_scale_is_applied_before_its_operand_is_rounded(device, operand, size):
    text = f"g (float[8,8] x, float[8,8] w) => (float[8,8] y) {{ {operand} p = MatMul(a, w) y = Div(p, unit) }}"
    unit = {1e5: 1e3, 1e-7: 1e-3, 500: 3e3}[size]
    model = parsed(text, small=np.float32(1e-3), eye=np.eye(8, dtype=np.float32), unit=np.float32(unit))
    check_both_ways(device, model, {"x": normal(8, 8) * size, "w": normal(8, 8, seed=1)}, 2e-3, precision="fp16")


def test_scaled_queries_and_keys_stay_views_of_their_layer(device):
    text = """g (float[16,32] x) => (float[2,16,16] y) { h = MatMul(x, w) biased = Add(h, b)
        parts = Reshape(biased, shape) heads = Transpose<perm = [1, 0, 2]>(parts)
        q, k, v = Split<num_outputs = 3>(heads) keys = Transpose<perm = [0, 2, 1]>(k)
        left = Mul(q, c) right = Mul(keys, c) s = MatMul(left, right) p = Softmax(s) y = MatMul(p, v) }"""
    model = parsed(text, w=normal(32, 96) / 6, b=normal(96), shape=i64(16, 6, 16), c=np.float32(0.5))
    kernels = kernels_of(check(device, model, {"x": normal(16, 32)}, 1e-2, precision="fp16"))
    assert len(kernels) == 3, "one converts x, one is the layer, and one is attention"
    assert "attention" in kernels[-1]


NAMED = """g (float[8,8] x) => (float[8,8] y) { [constant] c = Constant<value_float = 0.5>() [folded] d = Neg(c)
    [unused] u = Abs(x) [root] s = Sqrt(x) [inverse] r = Reciprocal(s) [scale] a = Mul(r, d)
    [product] p = MatMul(a, x) [call] y = local.F(p) }""" + function("F (p) => (q) { [inner] q = MatMul(p, p) }")


def test_keep_fp32_takes_the_name_of_a_node_that_a_pass_removed(device):
    names = ["constant", "folded", "unused", "root", "inverse", "scale", "product", "call", "inner"]
    check(device, parsed(NAMED), {"x": np.abs(normal(8, 8)) + 1}, 1e-5, precision="fp16", keep_fp32=names)
    with pytest.raises(anygpu.Error, match="names no node that the model runs: 'other'"):
        anygpu.InferenceSession(parsed(NAMED), device, "fp16", keep_fp32=["root", "other"])


@pytest.mark.parametrize(("name", "kept"), [("root", "inverse"), ("scale", "product"), ("inner", "call")])
def test_a_name_keeps_the_node_that_does_its_work(name, kept):
    assert kept_in(NAMED, [name]) == {kept}


def test_keep_fp32_follows_a_matmul_that_onnxruntime_fuses_with_its_bias(device):
    text = "g (float[8,8] x) => (float[8,8] y) { [large] p = MatMul(x, w) y = Add(p, b) }"
    model = parsed(text, w=np.abs(normal(8, 8)) * 1e5, b=normal(8))
    check_both_ways(device, model, {"x": np.abs(normal(8, 8))}, precision="fp16", keep_fp32=["large"])


FUSED_BY_ONNXRUNTIME = """g (float[1,2,4,4] x) => (float[1,2,4,4] y) {
    [conv] a = Conv(x, k) [norm] b = BatchNormalization(a, ones, ones, ones, ones) [copy] c = Identity(b)
    [first] d = Abs(c) [twin] e = Abs(c) [one] f = Exp(d) [other] g = Tanh(e) [join] h = Sub(f, g)
    [folded] v = Neg(w) [product] p = MatMul(h, v) [bias] q = Add(p, shift) [call] y = local.f(q) }"""


@pytest.mark.parametrize(
    ("name", "needed", "spared"),
    [
        ("norm", "Conv", "Abs"),
        ("copy", "Abs", "Gemm"),
        ("first", "Abs", "Conv"),
        ("twin", "Abs", "Conv"),
        ("product", "Gemm", "Conv"),
        ("bias", "Gemm", "Conv"),
        ("folded", None, "Conv"),
        ("inner", "Sigmoid", "Gemm"),
    ],
)
def test_the_plugin_keeps_what_onnxruntime_makes_of_a_named_node(monkeypatch, name, needed, spared):
    def note(graph, keep_fp32):
        nodes = float32_nodes(graph, keep_fp32)
        kept.update(each.op_type for each in nodes)
        return nodes

    kept, weights = set(), {"k": normal(2, 2, 1, 1), "ones": np.ones(2, np.float32), "w": normal(4, 4)}
    monkeypatch.setattr(partitioner, "float32_nodes", note)
    text = FUSED_BY_ONNXRUNTIME + function("f (u) => (z) { [inner] z = Sigmoid(u) }")
    plugin_session(parsed(text, shift=normal(4), **weights), DEVICES[0], precision="fp16", keep_fp32=[name])
    assert spared not in kept
    assert needed is None or needed in kept


def test_fused_attention_does_not_round_the_operands_of_a_kept_node(monkeypatch):
    pretend(monkeypatch, DEVICES[0], "NVIDIA")
    text = """g (float[16,16] q, float[16,16] k, float[16,16] v) => (float[16,16] y) {
        [scores] s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
    feeds = {"q": normal(16, 16) * 1e5, "k": normal(16, 16, seed=1) / 4e5, "v": normal(16, 16, seed=2)}
    check(DEVICES[0], parsed(text), feeds, 1e-2, precision="fp16", keep_fp32=["scores"])
