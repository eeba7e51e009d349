"""Sizes that depend on data, and not on each other, cost one wait between them."""

import os

import numpy as np
import pytest
from support import assert_same, check, normal, on_onnxruntime
from text_models import parsed

import anygpu
from anygpu.compile.fallback import cpu_session
from anygpu_models import zoo


@pytest.fixture
def downloads(monkeypatch, unguarded_memory):
    """The shapes of the tensors that the host has waited for."""
    shapes, download = [], anygpu.Tensor.numpy
    monkeypatch.setattr(anygpu.Tensor, "numpy", lambda tensor: shapes.append(tensor.shape) or download(tensor))
    return shapes


# As PyTorch exports: y = zeros_like(x); y[~inside] = x[~inside]; y[inside] = x[inside] * w[inside]
MASKED = """
masked (float[2, 5] x, float[2, 5] w, float limit) => (float[2, 5] y) {
    inside = Less(x, limit)
    outside = Not(inside)
    shape = Shape(x)
    zeros = ConstantOfShape(shape)
    a = NonZero(outside)
    at_a = Transpose(a)
    kept = GatherND(x, at_a)
    partial = ScatterND(zeros, at_a, kept)
    b = NonZero(inside)
    at_b = Transpose(b)
    picked = GatherND(x, at_b)
    c = NonZero(inside)
    at_c = Transpose(c)
    factors = GatherND(w, at_c)
    products = Mul(picked, factors)
    partial_shape = Shape(partial)
    expanded = Expand(inside, partial_shape)
    d = NonZero(expanded)
    at_d = Transpose(d)
    y = ScatterND(partial, at_d, products)
}"""


def test_masked_assignments_wait_once(device, downloads):
    model, feeds = parsed(MASKED), {"x": normal(2, 5), "w": normal(2, 5, seed=1), "limit": np.array(0.2, np.float32)}
    session = check(device, model, feeds)
    assert downloads == [(3,), (2, 5)]  # The sizes of the three masks that differ, and the output.
    feeds["limit"] = np.array(9, np.float32)
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_sizes_that_depend_on_each_other_wait_in_turn(device, downloads):
    model = parsed("""
    chained (int64[6] x, bool[6] keep) => (int64[2, ?] places, int64[?] sorted, int64[1, ?] flags, int64[1, ?] again) {
        kept = NonZero(x)
        places = NonZero(kept)
        sorted = Unique(x)
        flags = NonZero(keep)
        again = NonZero(keep)
    }""")
    feeds = {"x": np.int64([3, 0, 3, 0, 7, 1]), "keep": np.bool_([1, 1, 0, 0, 1, 1])}
    check(device, model, feeds)
    assert downloads[:-4] == [(4,), (1,)]


def test_inside_a_branch_that_reads_from_around_it(device):
    model = parsed("""
    nested (float[5] x, float[0] none, bool on) => (int64[1, ?] y) {
        positive = Relu(x)
        y = If(on) <
            then_branch = yes () => (int64[1, ?] all) {
                some = NonZero(positive)
                difference = Sub(positive, x)
                others = NonZero(difference)
                nothing = NonZero(none)
                all = Concat<axis = 1>(some, nothing, others)
            },
            else_branch = no () => (int64[1, ?] plain) { plain = NonZero(x) }
        >
    }""")
    check(device, model, {"x": normal(5), "none": normal(0), "on": np.array(True)})


def test_piper_waits_five_times_for_a_sentence(device, downloads):
    if os.environ.get("ANYGPU_TEST_ALL") != "1" or not device.startswith("vulkan"):
        pytest.skip("slow: set ANYGPU_TEST_ALL=1. The count is the same on both APIs")
    path, feeds = zoo.fetch("piper")
    feeds |= {"input": feeds["input"][:, :8], "input_lengths": np.int64([8])}
    session = anygpu.InferenceSession(path, device, fallback=False)
    assert_same(session.run(None, feeds), cpu_session(path).run(None, feeds), 2e-4)
    assert len(downloads) == 5
