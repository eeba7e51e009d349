"""GEMMs and attention in packed halves: their errors, and that they overflow no more than float32 sums do."""

import os

import numpy as np
import pytest
from plain_gpu import plain_gpu
from support import assert_same, build, check, node, normal, on_onnxruntime, plans_of, scaled

import anygpu
from anygpu.device.discovery import open_device
from anygpu.tools.profiling import observe
from anygpu_kernels.attention import blocks, selection
from anygpu_kernels.gemm import blocking, main_loop
from anygpu_kernels.gemm.blocking import Blocking

pytestmark = pytest.mark.usefixtures("guarded_memory")
slow = pytest.mark.skipif(not os.environ.get("ANYGPU_TEST_ALL"), reason="a software driver compiles it slowly")
TOLERANCE = 1e-2


@pytest.fixture
def packed(device, written_kernels):
    with plain_gpu(device) as has_packed_halves:
        if not has_packed_halves:
            pytest.skip("the device has no packed halves")
        yield
    assert any(kernel.uses_packed_halves for kernel in written_kernels)


def product(a, weights):
    return build([node("MatMul", "a b")], {"a": a}, {"b": weights}), {"a": a}


def attention(q, k, v, scale):
    feeds = {name: array.astype(np.float16) for name, array in zip("qkv", (q, k, v))}
    nodes = [node("Cast", name, f"{name}32", to=1) for name in "qkv"]
    nodes += [node("Transpose", "k32", "t", perm=[0, 2, 1]), node("MatMul", "q32 t", "s"), node("Mul", "s scale", "u")]
    nodes += [node("Softmax", "u", "p"), node("MatMul", "p v32")]
    return build(nodes, feeds, {"scale": np.float32(scale)}), feeds


@pytest.mark.parametrize("k", [7, 77])
def test_an_odd_k_of_two_inputs(device, packed, k):
    feeds = {"a": normal(2, 19, k), "b": scaled(2, k, 21, depth=k)}
    check(device, build([node("MatMul", "a b")], feeds), feeds, TOLERANCE, precision="fp16")


@pytest.mark.parametrize("weights", [(100, 40), (77, 35), (1, 33), (2, 19, 37)])
def test_a_weight_whose_words_lie_along_its_columns(device, packed, weights):
    a = normal(2, 9, weights[-2])
    check(device, *product(a, scaled(*weights, depth=weights[-2])), TOLERANCE, precision="fp16")


@pytest.mark.parametrize(("window", "group"), [(1, 1), (2, 2), (3, 1)])
def test_filters_whose_words_lie_along_them(device, packed, window, group):
    feeds, weights = {"x": normal(1, 18, 7, 6)}, scaled(70, 18 // group, window, window, depth=18 * window**2)
    model = build([node("Conv", "x w", group=group)], feeds, {"w": weights})
    check(device, model, feeds, TOLERANCE, precision="fp16")


@pytest.mark.parametrize(("tokens", "is_along_k"), [(1, True), (9, False)])
def test_every_batch_shares_one_form_of_a_weight(device, packed, tokens, is_along_k):
    weights = {"b": scaled(24, 40, depth=24)}
    model = build([node("MatMul", "a b")], {"a": normal(1, tokens, 24)}, weights, dynamic={"a": {0: "batch"}})
    session = anygpu.InferenceSession(model, device, "fp16", fallback=False)
    for batch in (1, 20):
        feeds = {"a": normal(batch, tokens, 24)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), TOLERANCE)
    (weight,) = {weight for plan in plans_of(session) for weight in plan.executable.weights}
    assert ("uint32" not in {step.dtype for step in weight.steps}) == is_along_k


def test_a_pair_counts_as_two_products(device, packed):
    session = check(device, *product(normal(20, 100), scaled(100, 20, depth=100)), TOLERANCE, precision="fp16")
    timeline = observe(session, {"a": normal(20, 100)}).timeline
    assert sum(record.flops for record, _ in timeline) == 2 * 20 * 100 * 20


def test_a_k_that_changes(device, packed):
    feeds = {"a": normal(19, 75), "b": scaled(75, 21, depth=75)}
    model = build([node("MatMul", "a b")], feeds, dynamic={"a": {1: "k"}, "b": {0: "k"}})
    check(device, model, feeds, TOLERANCE, precision="fp16")


def test_the_error_does_not_grow_with_k(device, packed):
    """One float16 sum of all these terms would stop growing at a fraction of its true value."""
    a, weights = 1 + normal(8, 8192) / 8, np.abs(normal(8192, 8, seed=1)) / 8192
    check(device, *product(a, weights), 1.5e-3, precision="fp16")


def test_subnormal_sums_are_kept(device, packed):
    a, weights = np.full((8, 64), 2.0**-10, np.float32), np.full((64, 8), 2.0**-12, np.float32)
    model, feeds = product(a, weights)
    assert (anygpu.InferenceSession(model, device, "fp16", fallback=False).run(None, feeds)[0] == 2.0**-16).all()


@pytest.mark.parametrize("split_k", [1, 2])
def test_products_that_overflow_and_then_cancel(device, packed, monkeypatch, split_k):
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [Blocking(16, 16, 4, 4, 4, split_k=split_k)])
    a, weights = np.rint(2 * normal(20, 100)), np.rint(2 * normal(100, 20, seed=1))
    a[::3, [2, 90]], weights[2], weights[90] = 1024, 512, -512
    check(device, *product(a, weights), 1e-9, precision="fp16")


def test_infinities_and_nans_stay_what_they_are(device, packed):
    if not open_device(device).capabilities.preserves_special_floats:
        pytest.skip("the driver may assume that floats are finite")
    a = normal(20, 100)
    a[1, 5], a[7, 99], a[18, 0] = np.inf, -np.inf, np.nan
    check(device, *product(a, scaled(100, 20, depth=100)), TOLERANCE, precision="fp16")


def test_float16_tensors_keep_float32_sums_unless_asked(device, written_kernels):
    a, weights = normal(20, 100, dtype=np.float16), scaled(100, 20, depth=100).astype(np.float16)
    with plain_gpu(device):
        check(device, *product(a, weights))
    assert not any(kernel.uses_packed_halves for kernel in written_kernels)


@pytest.mark.parametrize("size", [20, pytest.param(80, marks=slow)])
def test_attention(device, packed, size):
    q, k, v = (normal(2, 37, size, seed=seed) for seed in range(3))
    check(device, *attention(q, k, v, size**-0.5), TOLERANCE, precision="fp16")


def test_attention_whose_products_and_sums_overflow(device, packed):
    q, k, v = (normal(2, 37, 20, seed=seed) for seed in range(3))
    check(device, *attention(300 * q, 300 * k, 5e4 + 1000 * v, 1e-6), TOLERANCE, precision="fp16")


@slow
@pytest.mark.parametrize("chosen", blocking.PACKED_BLOCKS, ids=repr)
def test_each_blocking(device, packed, monkeypatch, chosen):
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [chosen])
    check(device, *product(normal(150, 100), scaled(100, 140, depth=100)), TOLERANCE, precision="fp16")


@slow
@pytest.mark.parametrize("chosen", blocks.PACKED_BLOCKS, ids=repr)
def test_each_of_attentions_blocks(device, packed, monkeypatch, chosen):
    monkeypatch.setattr(selection, "candidates", lambda *_: [chosen])
    q, k, v = (normal(1, 70, 24, seed=seed) for seed in range(3))
    check(device, *attention(q, k, v, 0.2), TOLERANCE, precision="fp16")
