"""Extensions that only GPUs are given, on the software drivers that have them too."""

import numpy as np
import pytest
from claims import claim
from support import build, check, node, normal

import anygpu
from anygpu.device.discovery import open_device
from anygpu_shaders.ir.opcodes import Opcode


@np.errstate(all="ignore")
def test_native_float16_rounds_to_nearest_even(device, monkeypatch):
    opened = open_device(device)
    if device.startswith("opencl"):
        is_there = "cl_khr_fp16" in opened._device.extensions
    else:
        is_there = opened.capabilities.float16 or opened.capabilities.matrix  # Matrices turn float16 on.
    if not is_there:
        pytest.skip("the driver has no float16")
    claim(monkeypatch, device, float16=True)
    feeds = {"a": np.arange(2**16, dtype=np.uint16).view(np.float16), "b": np.full(2**16, 1.5, np.float16)}
    (found,) = anygpu.InferenceSession(build([node("Mul", "a b")], feeds), device, fallback=False).run(None, feeds)
    np.testing.assert_array_equal(found, feeds["a"] * feeds["b"])


@pytest.mark.parametrize("size", [8, 16])
def test_intels_subgroups(device, monkeypatch, written_kernels, size):
    from anygpu.device.opencl.runtime import intel_subgroup_sizes

    opened = open_device(device)
    if not device.startswith("opencl") or size not in intel_subgroup_sizes(opened._device):
        pytest.skip("the driver has no such subgroups")
    claim(monkeypatch, device, subgroup_size=size)
    feeds = {"x": normal(9, 700)}
    check(device, build([node("Softmax", "x")], feeds), feeds)
    assert any(Opcode.SHUFFLE in kernel.codes for kernel in written_kernels)
