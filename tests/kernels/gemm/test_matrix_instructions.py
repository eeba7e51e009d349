"""GEMM on each vendor's matrix instruction, whose hardware is emulated."""

import os

import numpy as np
import pytest
from conftest import DEVICES
from matrix_emulation import HARDWARE, pretend
from support import build, check, node, normal, scaled, single

from anygpu_kernels.gemm import main_loop
from anygpu_kernels.gemm.blocking import Blocking

TOLERANCE = 1e-2

pytestmark = pytest.mark.parametrize("device", DEVICES[:1])


@pytest.mark.parametrize("family", HARDWARE if os.environ.get("ANYGPU_TEST_ALL") else ["RDNA3", "RDNA4"])
@pytest.mark.parametrize(("turn_a", "turn_b"), [(0, 1), (1, 0)])
def test_gemm(device, monkeypatch, family, turn_a, turn_b):
    """With K along B, its columns are permuted. Otherwise it is transposed on its way, and lanes swap their sums."""
    pretend(monkeypatch, device, family)
    a, b = normal(40, 24, dtype=np.float16), scaled(24, 56, depth=24).astype(np.float16)
    arrays = a.T.copy() if turn_a else a, b.T.copy() if turn_b else b, normal(56, dtype=np.float16)
    check(device, *single("Gemm", *arrays, transA=turn_a, transB=turn_b), TOLERANCE)


def test_a_weight_in_the_fragments_of_tensor_cores(device, monkeypatch):
    pretend(monkeypatch, device, "NVIDIA")
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [Blocking(16, 64, 64, 1, 2)])
    feeds = {"a": normal(21, 100)}
    model = build([node("MatMul", "a b")], feeds, {"b": scaled(100, 70, depth=100)})
    check(device, model, feeds, TOLERANCE, precision="fp16")
