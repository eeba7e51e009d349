"""The checkers that watch every test (see conftest.py) are really at work: each catches a planted fault."""

import os
import shutil

import numpy as np
import pytest
from conftest import DEVICES
from support import build, check, kernels_of, node, normal, plans_of

import anygpu
from anygpu.device.discovery import open_device
from anygpu.execute import scratch

HEADER_WORDS, OP_CAPABILITY = 5, 17

pytestmark = pytest.mark.parametrize("device", [name for name in DEVICES if name.startswith("vulkan")])


def require(is_there, checker):
    if not is_there:
        (pytest.fail if os.environ.get("ANYGPU_TEST_CHECKERS") else pytest.skip)(f"{checker} is not installed")


@pytest.fixture
def layer():
    import vulkan

    if not os.environ["VK_INSTANCE_LAYERS"]:
        pytest.skip("VK_INSTANCE_LAYERS turns the layer off")
    names = [each.layerName for each in vulkan.vkEnumerateInstanceLayerProperties()]
    require("VK_LAYER_KHRONOS_validation" in names, "Vulkan's validation layer")


def two_kernels():
    """The second reads what the first wrote."""
    feeds = {"x": normal(37, 301)}
    nodes = [node("ReduceSum", "x rows", "sums"), node("Mul", "x sums", "z"), node("ReduceMax", "z columns")]
    return build(nodes, feeds, {"rows": [0], "columns": [1]}), feeds


def valid_and_broken_module(device):
    (first, *_) = plans_of(check(device, *two_kernels()))[0].executable.kernels
    words = np.frombuffer(valid := first.code, np.uint32)
    start = HEADER_WORDS
    while words[start] & 0xFFFF == OP_CAPABILITY:
        start += 2
    return valid, words[:HEADER_WORDS].tobytes() + words[start:].tobytes()


def test_spirv_val_sees_each_module_and_refuses_a_broken_one(device, checkers):
    require(shutil.which("spirv-val"), "spirv-val")
    valid, broken = valid_and_broken_module(device)
    assert hash(valid) in checkers.seen
    assert not checkers.spirv_complaints()
    checkers.note(broken)
    assert "capabilit" in checkers.spirv_complaints()


def test_the_layer_refuses_a_broken_module(device, checkers, layer):
    import vulkan

    _, broken = valid_and_broken_module(device)
    handle = open_device(device).handle
    request = vulkan.VkShaderModuleCreateInfo(codeSize=len(broken), pCode=broken)
    vulkan.vkDestroyShaderModule(handle, vulkan.vkCreateShaderModule(handle, request, None), None)
    assert "SPIR-V module not valid" in (log := checkers.layer_complaints()) or "spirv-val" in log


def test_the_layer_sees_a_missing_barrier(device, checkers, layer, monkeypatch):
    monkeypatch.setattr(scratch, "find_barriers", lambda accesses: [False] * len(accesses))
    model, feeds = two_kernels()
    session = anygpu.InferenceSession(model, device, fallback=False)
    session.run(None, feeds)
    assert len(kernels_of(session)) > 1
    assert "SYNC-HAZARD" in checkers.layer_complaints()
