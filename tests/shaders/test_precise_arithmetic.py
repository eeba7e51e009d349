"""Arithmetic that must be exact whatever the driver does with multiply-adds."""

import numpy as np
import pytest
from claims import claim
from support import build, node

import anygpu
from anygpu_shaders import maths
from anygpu_shaders.ir.architectures import GCN
from anygpu_shaders.ir.tree import Builder, Region, building
from anygpu_shaders.language import F16, F32, I32, Capabilities, Memory
from anygpu_shaders.maths import elementary
from anygpu_shaders.targets import spirv
from anygpu_shaders.targets.spirv.module import Code, Decoration


@pytest.fixture
def unfused(device, monkeypatch):
    """A GPU's formulas, with an fma that rounds twice on any device."""
    claim(monkeypatch, device, is_gpu=True, architecture=GCN)
    monkeypatch.setattr(elementary, "fma", lambda a, b, c: a * b + c)


def test_whole_quotients_and_roots_without_a_fused_fma(device, unfused):
    random = np.random.default_rng(0)
    whole, divisor = random.integers(1, 4096, (2, 1 << 16)).astype(np.float32)
    whole[0], divisor[0] = 7, 167
    divisor[1:] *= random.choice([-1, 1], len(whole) - 1) * 2.0 ** random.integers(-126, 100, len(whole) - 1)
    feeds = {"a": whole * divisor, "b": divisor, "square": whole * whole}
    model = build([node("Div", "a b", "quotient"), node("Sqrt", "square", "root")], feeds)
    for found in anygpu.InferenceSession(model, device, fallback=False).run(None, feeds):
        np.testing.assert_array_equal(found, whole)


def uncontracted(compute, stored=F32, slow_precise_maths=True):
    """How many of a kernel's instructions are decorated with NoContraction."""
    with building(Builder("test", 1, Capabilities(float16=True, slow_precise_maths=slow_precise_maths))) as builder:
        x = Memory(F32, [Region("buffer")])
        Memory(stored, [Region("buffer")])[0] = compute(x[0] * x[1] + x[2])
    words = np.frombuffer(spirv.emit(builder.finish()), np.uint32)
    return int(((words[:-2] == 3 << 16 | Code.Decorate) & (words[2:] == Decoration.NoContraction)).sum())


def test_moltenvk_forbids_contraction_only_where_a_result_depends_on_it():
    assert uncontracted(lambda x: x, slow_precise_maths=False) == 2
    assert uncontracted(lambda x: x) == uncontracted(lambda x: x, F16) == uncontracted(maths.tanh) == 0
    assert uncontracted(maths.floor) == uncontracted(lambda x: x.to(I32), I32) == 2
    assert uncontracted(lambda x: maths.floor(x) * 3 + 1) == 2
    assert uncontracted(maths.log1p) == uncontracted(maths.log1p, slow_precise_maths=False) - 2
