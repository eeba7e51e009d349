"""ANYGPU_CHECK_MEMORY is really at work: it passes sound kernels, and catches planted faults."""

import numpy as np
import pytest
from support import build, check, node, normal

import anygpu
from anygpu_kernels.operators import registry
from anygpu_kernels.tensor import templates
from anygpu_kernels.tensor.lazy import computed


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("ANYGPU_CHECK_MEMORY", "1")


def with_planted_neg(monkeypatch, device, function, then=()):
    monkeypatch.setitem(registry.OPERATORS, ("", "Neg"), None)
    registry.operator("Neg")(function)
    feeds = {"x": normal(37)}
    model = build([node("Neg", "x", "negated", name="planted"), *then], feeds)
    return anygpu.InferenceSession(model, device, fallback=False), feeds


def negating(count):
    """A Neg that writes `count` elements, whatever the size of its result."""

    def neg(x):
        y = templates.blank(x.shape, x.dtype)
        templates.for_each("planted", [x], [y], [count], lambda at, write: write([(at, -x[at[0] % 37])]))
        return y

    return neg


@pytest.mark.parametrize("mode", ["1", "exact"])
def test_sound_kernels_pass(device, mode, monkeypatch):
    monkeypatch.setenv("ANYGPU_CHECK_MEMORY", mode)
    feeds = {"x": normal(5, 37), "i": np.array([4, 0, 2])}
    nodes = [node("ReduceSum", "x rows", "s"), node("Mul", "w s", "z"), node("Gather", "z i")]
    check(device, build(nodes, feeds, {"rows": [0], "w": normal(5, 37)}, dynamic={"x": {0: "n"}}), feeds)


@pytest.mark.parametrize("then", [[], [node("ReduceMax", "negated")]], ids=["output", "scratch"])
def test_an_overrun_is_caught(device, monkeypatch, then):
    session, feeds = with_planted_neg(monkeypatch, device, negating(38), then)
    with pytest.raises(anygpu.Error, match=r"'planted': a kernel wrote .* at byte 148 of a tensor of 148 bytes"):
        session.run(None, feeds)


@pytest.mark.parametrize("then", [[], [node("ReduceSum", "negated")]], ids=["output", "scratch"])
def test_unwritten_memory_is_caught(device, monkeypatch, then):
    session, feeds = with_planted_neg(monkeypatch, device, negating(36), then)
    with pytest.raises(anygpu.Error, match="depends on memory that no kernel wrote"):
        session.run(None, feeds)


def test_a_read_past_an_input_is_caught(device, monkeypatch):
    session, feeds = with_planted_neg(monkeypatch, device, lambda x: computed([37], x.dtype, lambda i: x[i + 1], [x]))
    with pytest.raises(anygpu.Error, match="depends on memory that no kernel wrote"):
        session.run(None, feeds)
