"""3 x 3 convolutions from a shared tile that holds a block of pixels and its halo."""

import os

import numpy as np
import pytest
from conftest import DEVICES
from matrix_emulation import pretend
from support import assert_same, build, check, kernels_of, node, normal, on_onnxruntime, scaled

import anygpu
from anygpu.device.discovery import open_device
from anygpu_kernels.gemm import fragment_blocking, main_loop
from anygpu_kernels.gemm.arithmetic import Arithmetic
from anygpu_kernels.gemm.blocking import Blocking, Extent, Problem
from anygpu_shaders.ir.architectures import NVIDIA, TENSOR_CORE
from anygpu_shaders.language import F16, F32, Capabilities

pytestmark = pytest.mark.usefixtures("guarded_memory")

TOLERANCE = 1e-2
SMALL = Blocking(32, 32, 16, 2, 1, has_halo=True)
H100 = Capabilities(architecture=NVIDIA, compute_units=132, workgroup_size=1024, shared_bytes=48 << 10)


@pytest.fixture
def blocked(device, monkeypatch):
    """Give every GEMM one blocking, on tensor cores that are emulated if the device has none."""
    if open_device(device).capabilities.matrix != TENSOR_CORE:
        if device != DEVICES[0]:
            pytest.skip("emulated tensor cores take seconds over each kernel")
        pretend(monkeypatch, device, "NVIDIA")
    return lambda blocking: monkeypatch.setattr(main_loop, "candidates", lambda *_: [blocking])


def convolution(shape, filters, dynamic=None, **attributes):
    feeds, channels = {"x": normal(*shape)}, shape[1]
    weights = {"w": scaled(filters, channels, 3, 3, depth=9 * channels), "b": normal(filters, seed=2)}
    return build([node("Conv", "x w b", "c", **attributes), node("Relu", "c")], feeds, weights, dynamic=dynamic), feeds


@pytest.mark.parametrize(
    ("blocking", "attributes"),
    [
        (SMALL, {"pads": [1, 1, 1, 1]}),
        (Blocking(32, 32, 32, 1, 1, slices=2, has_halo=True), {"pads": [0, 2, 3, 1], "dilations": [2, 2]}),
        (Blocking(32, 32, 16, 1, 1, loads_first=True, has_halo=True), {"pads": [1, 1, 1, 1]}),
    ],
)
def test_blocks_that_overhang_every_edge(device, blocked, blocking, attributes):
    blocked(blocking)
    session = check(device, *convolution((2, 32, 5, 19), 36, **attributes), TOLERANCE, precision="fp16")
    assert "halo_conv" in kernels_of(session)


@pytest.mark.skipif(not os.environ.get("ANYGPU_TEST_ALL"), reason="slow")
def test_one_plan_serves_other_images(device, blocked):
    blocked(Blocking(32, 32, 32, 2, 1, has_halo=True))
    model, _ = convolution((1, 32, 5, 5), 32, {"x": {0: "images", 2: "height", 3: "width"}}, pads=[1] * 4)
    session = anygpu.InferenceSession(model, device, "fp16", fallback=False)
    for shape in (2, 32, 3, 17), (3, 32, 7, 6):
        feeds = {"x": normal(*shape)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), TOLERANCE)


@pytest.mark.parametrize("blocking", [each for each in fragment_blocking.BLOCKS if each.has_halo])
def test_every_halo_blocking_on_real_tensor_cores(device, monkeypatch, blocking):
    if open_device(device).capabilities.matrix != TENSOR_CORE:
        pytest.skip("the device takes no fragments")
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [blocking])
    model, feeds = convolution((2, 128, 17, 35), 170, {"x": {0: "images", 2: "height", 3: "width"}}, pads=[1] * 4)
    assert "halo_conv" in kernels_of(check(device, model, feeds, TOLERANCE, precision="fp16"))


@pytest.mark.parametrize(
    ("image", "channels", "has_halo"),
    [
        (Extent(160, 160, 1), 128, True),
        (Extent(160, 160, 1), 24, False),  # No whole block of channels.
        (Extent(64, 64, 12), 128, False),  # The halo would not fit in shared memory.
        (Extent(2, 2, 1), 128, False),  # Most of each block would lie outside the image.
    ],
)
def test_when_the_halo_is_chosen(image, channels, has_halo):
    rows = int(np.lcm(image.height * image.width, 4096))
    problem = Problem(1, rows, 64, 9 * channels, Arithmetic(F16, F32, TENSOR_CORE), True, True, image)
    assert fragment_blocking.candidates(problem, H100)[0].has_halo == has_halo
