"""Loading takes work in proportion to the model, holds little, and reads only the weights that it folds."""

import sys
import tracemalloc

import numpy as np
import pytest
from support import normal
from text_models import function, parsed

from anygpu_graph.importing.loading import load
from anygpu_graph.passes import folding
from anygpu_graph.passes.simplify import simplify
from anygpu_graph.weights.buffers import Buffers
from anygpu_graph.weights.model_file import ModelFile


def simplified(source):
    simplify(model := load(source), lambda node: node.op_type == "Mish")
    return model


def lines_run(call):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("operator", ["local.F", "Mish"])
def test_inlining_is_linear_in_the_calls(operator):
    def work(count):
        calls = " ".join(f"v{n + 1} = {operator}(v{n})" for n in range(count))
        text = f"g (float[4] v0) => (float[4] v{count}) {{ {calls} }}"
        model = parsed(text + function("F (p) => (q) { a = Tanh(p) q = Mul(p, a) }"))
        return lines_run(lambda: simplified(model))

    work(1)
    assert work(200) < 10.2 * work(20)


def test_folding_a_chain_holds_few_of_its_links():
    chain = " ".join(f"v{n + 1} = Mul(v{n}, c)" for n in range(40))
    text = f"g (float[1] x) => (float[512,512] y) {{ v0 = Add(a, b) {chain} y = Add(v40, x) }}"
    model = parsed(text, a=normal(512, 1), b=normal(1, 512), c=np.float32(1.01))
    tracemalloc.start()
    try:
        assert len(simplified(model).graph) == 1
        assert tracemalloc.get_traced_memory()[1] < 6 * 512 * 512 * 4
    finally:
        tracemalloc.stop()


def test_a_weight_is_read_only_if_it_is_folded(monkeypatch):
    monkeypatch.setattr(folding, "HUGE_WEIGHT", 1024)
    text = """g (float[32,32] x, bool c) => (float[32,32] y, int64[2] shape) {
        t = Transpose(w) scaled = Mul(x, w) p = MatMul(scaled, t) soft = Softmax(w) shape = Shape(w)
        y = If(c) <then_branch = a () => (float[32,32] q) { q = Add(p, soft) },
            else_branch = b () => (float[32,32] r) <float[256] own = {%s}> {
                most = ReduceMax(x) r = Add(most, own) }> }"""
    model = parsed(text % ", ".join(["1"] * 256), w=normal(32, 32))
    simplified(file := ModelFile(model.SerializeToString()))
    assert not file.buffers.inspected
    model.graph.node[0].op_type = "Neg"
    simplified(file := ModelFile(model.SerializeToString()))
    assert len(file.buffers.inspected) == 1


def test_a_transpose_of_short_axes_gives_what_numpy_does():
    array, axes = np.arange(9 * 4 * 2 * 3 * 2, dtype=np.uint32).reshape(9, 4, 2, 3, 2), (0, 3, 1, 4, 2)
    buffers = Buffers()
    np.testing.assert_array_equal(buffers.build(buffers.weight_of(array).transpose(axes)), array.transpose(axes))
