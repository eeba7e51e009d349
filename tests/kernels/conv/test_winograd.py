"""Winograd convolution against onnxruntime, and where it is chosen."""

import dataclasses
import os

import numpy as np
import pytest
from conftest import DEVICES
from plain_gpu import plain_gpu
from support import assert_same, build, check, kernels_of, node, normal, on_onnxruntime, plans_of, scaled

import anygpu
from anygpu.device.discovery import open_device
from anygpu_kernels.conv.winograd import blocks
from anygpu_kernels.conv.winograd.blocks import Layer
from anygpu_kernels.conv.winograd.transforms import F2, F4
from anygpu_kernels.gemm.arithmetic import Arithmetic
from anygpu_shaders.ir import architectures
from anygpu_shaders.language import F16X2, F32, Capabilities

pytestmark = pytest.mark.usefixtures("guarded_memory")
on_one_device = pytest.mark.parametrize("device", DEVICES[:1])
slow = pytest.mark.skipif(not os.environ.get("ANYGPU_TEST_ALL"), reason="a software driver compiles it slowly")
FLOATS, PAIRS = Arithmetic(F32, F32), Arithmetic(F16X2, F32)
H100 = Capabilities(architecture=architectures.NVIDIA, compute_units=132, workgroup_size=1024, shared_bytes=48 << 10)


@pytest.fixture
def forced(device, written_kernels):
    with plain_gpu(device):
        yield
    assert "winograd" in [kernel.name for kernel in written_kernels]


def layer(x, filters, weights=None, dynamic=None, **attributes):
    feeds = {"x": x}
    weights = scaled(filters, x.shape[1], 3, 3, depth=9 * x.shape[1]) if weights is None else weights
    nodes = [node("Conv", "x w b", "c", **{"pads": [1] * 4} | attributes), node("LeakyRelu", "c", alpha=0.25)]
    constants = {"w": weights.astype(x.dtype), "b": np.arange(filters).astype(x.dtype) % 3}
    return build(nodes, feeds, constants, dynamic=dynamic), feeds


@pytest.mark.parametrize("transforms", [F2, F4], ids=repr)
def test_the_transforms_give_a_correlation(transforms):
    inputs, weights = np.arange(transforms.points) ** 3 - 7, np.array([3, -5, 11])
    products = (transforms.inputs @ inputs) * (transforms.weights @ weights)
    assert list(transforms.outputs @ products) == list(transforms.divisor * np.correlate(inputs, weights))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", None), ("fp16", 1e-2)])
def test_a_layer_with_ragged_edges(device, forced, precision, tolerance):
    check(device, *layer(normal(2, 20, 7, 9), 10), tolerance, precision=precision)


@on_one_device
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((1, 24, 1, 1), {}),
        ((1, 8, 9, 11), {"dilations": [2, 3], "pads": [0, 3, 4, 1]}),
        pytest.param((3, 5, 6, 6), {"pads": [0] * 4}, marks=slow),
    ],
)
def test_paddings_dilations_and_split_channels(device, forced, shape, attributes):
    check(device, *layer(normal(*shape), 4, **attributes))


@on_one_device
def test_sizes_that_change_share_a_kernel_with_the_epilogue(device, forced):
    model, feeds = layer(normal(2, 8, 5, 6), 8, dynamic={"x": {0: "n", 2: "h", 3: "w"}})
    session = check(device, model, feeds)
    for shape in ((2, 8, 3, 9), (3, 8, 7, 2)):
        feeds = {"x": normal(*shape)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert len(plans_of(session)) == 1 and kernels_of(session)[-1] == "winograd"


@on_one_device
def test_weights_that_are_an_input(device, forced):
    feeds = {"x": normal(1, 8, 5, 5), "w": scaled(6, 8, 3, 3, depth=72)}
    check(device, build([node("Conv", "x w")], feeds), feeds)


def test_small_integers_stay_exact(device, forced):
    model, feeds = layer(np.rint(20 * normal(2, 20, 7, 9)), 10, np.rint(3 * normal(10, 20, 3, 3)))
    found = anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)
    np.testing.assert_array_equal(found, on_onnxruntime(model, feeds))


def test_infinities_and_nans_reach_only_their_own_windows(device, forced):
    if not open_device(device).capabilities.preserves_special_floats:
        pytest.skip("the driver may assume that floats are finite")
    x = normal(2, 20, 7, 9)
    x[0, 3, 1, 1], x[0, 19, 5, 6], x[1, 0, 3, 4] = np.inf, np.nan, -np.inf
    check(device, *layer(x, 10))


@pytest.mark.parametrize(("precision", "largest", "tolerance"), [("fp32", 3e38, None), ("fp16", 6e4, 1e-2)])
def test_inputs_that_overflow_the_transform(device, forced, precision, largest, tolerance):
    x = np.full((2, 20, 7, 9), largest, np.float32)
    weights = np.abs(normal(10, 20, 3, 3)) / 1000
    check(device, *layer(x, 10, weights), tolerance, precision=precision)


@slow
@on_one_device
@pytest.mark.parametrize("chosen", [*blocks.FLOAT_BLOCKS, *blocks.PACKED_BLOCKS], ids=repr)
def test_each_of_the_blocks(device, chosen):
    precision, arithmetic, tolerance = ("fp32", FLOATS, None) if chosen.transforms is F4 else ("fp16", PAIRS, 1e-2)
    with plain_gpu(device, lambda *_: [chosen]):
        if not chosen.fits(arithmetic, open_device(device).capabilities):
            pytest.skip("the device is too small for it")
        check(device, *layer(normal(2, 40, 19, 22), 70), tolerance, precision=precision)


def is_chosen(size, channels, filters, device=H100, arithmetic=FLOATS, dilation=1):
    return bool(blocks.candidates(Layer(1, (size, size), (dilation,) * 2, channels, filters, arithmetic), device))


def test_it_is_not_chosen_where_strips_would_be_mostly_empty():
    assert is_chosen(64, 512, 512) and is_chosen(64, 512, 512, dilation=2)
    assert not is_chosen(64, 512, 512, dilation=36)
    assert not is_chosen(512, 4, 64)


@pytest.mark.parametrize("family", ["NVIDIA", "APPLE", "GCN", "RDNA2", "XE", "XE2"])
def test_each_known_family_has_blocks_for_a_large_layer(family):
    least = Capabilities(architecture=getattr(architectures, family))
    assert is_chosen(160, 128, 64, dataclasses.replace(least, workgroup_size=256, shared_bytes=32 << 10))
