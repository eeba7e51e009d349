"""The blocks of GPUs with few registers."""

import dataclasses
import os

import matrix_emulation
import numpy as np
import pytest
from claims import claim
from conftest import DEVICES
from matrix_emulation import pretend
from quantized_support import integers
from support import build, check, kernels_of, node, normal, scaled, single

from anygpu.device.discovery import open_device
from anygpu_kernels.attention import blocks, selection
from anygpu_kernels.attention.blocks import Blocks, Heads
from anygpu_kernels.gemm import blocking, main_loop
from anygpu_kernels.gemm.arithmetic import Arithmetic
from anygpu_shaders.ir import architectures
from anygpu_shaders.language import F16, F32, F64, Capabilities

FAMILIES = [family for family in matrix_emulation.FAMILIES if family != "NVIDIA"]  # Its registers are not scarce.

on_one_device = pytest.mark.parametrize("device", DEVICES[:1])
slow = pytest.mark.skipif(not os.environ.get("ANYGPU_TEST_ALL"), reason="a software driver compiles it slowly")


def gpu(family):
    architecture = getattr(architectures, family)
    return Capabilities(
        architecture=architecture,
        compute_units=20,
        workgroup_size=512,
        shared_bytes=32 << 10,
        subgroup_size=architecture.subgroup_size,
        matrix=architecture.matrix,
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_gemm_blocks_are_large_and_within_the_registers(family):
    device = gpu(family)
    scalar = Arithmetic(F32, F32)
    for arithmetic in (scalar, Arithmetic(F16, F32, device.matrix)) if device.matrix else (scalar,):
        found = blocking.candidates(blocking.Problem(1, 4096, 4096, 4096, arithmetic), device)
        assert all(each.registers(arithmetic) <= device.architecture.registers for each in found)
        assert found[0].rows * found[0].columns >= 128 * 64


@pytest.mark.parametrize("family", FAMILIES)
def test_the_least_limits_leave_a_gemm(family):
    least = Capabilities(architecture=getattr(architectures, family))
    for device in (least, dataclasses.replace(least, workgroup_size=64)):
        for type in (F32, F64):
            assert blocking.candidates(blocking.Problem(1, 500, 500, 500, Arithmetic(type, type)), device)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [32, 64, 96, 128])
def test_common_heads_stay_fused(family, size):
    device = gpu(family)
    for type in (F32, F16) if device.matrix else (F32,):
        assert blocks.candidates(Heads(type, size, size), blocks.Lengths(8, 512, 512), device)


def check_attention(device, monkeypatch, chosen, size, precision, tolerance):
    monkeypatch.setattr(selection, "candidates", lambda *_: [chosen])
    feeds = {name: normal(1, 37, size, seed=seed) for seed, name in enumerate("qkv")}
    nodes = [node("Transpose", "k", "t", perm=[0, 2, 1]), node("MatMul", "q t", "s"), node("Mul", "s scale", "u")]
    nodes += [node("Softmax", "u", "p"), node("MatMul", "p v")]
    session = check(device, build(nodes, feeds, {"scale": np.float32(0.2)}), feeds, tolerance, precision=precision)
    assert "attention" in kernels_of(session)


def test_attention_without_prefetching(device, monkeypatch):
    check_attention(device, monkeypatch, Blocks(16, 16, 8, prefetches=False), 16, "fp32", 1e-4)


@on_one_device
@pytest.mark.parametrize(
    ("family", "across", "changes"),
    [
        ("XE2", 2, {}),
        ("RDNA3", 1, {}),
        pytest.param("RDNA3", 2, {"known": ("c",)}, marks=slow),
        pytest.param("RDNA4", 2, {}, marks=slow),
        pytest.param("RDNA4", 1, {"known": ()}, marks=slow),
        pytest.param("NVIDIA", 1, {}, marks=slow),
    ],
)
def test_attention_on_each_matrix_instruction(device, monkeypatch, family, across, changes):
    matrix = pretend(monkeypatch, device, family, **changes).capabilities.matrix
    chosen = Blocks(32, 16, 2, across, unrolls=False)
    check_attention(device, monkeypatch, chosen, max(16, across * matrix.n), "fp16", 1e-2)


@pytest.mark.parametrize(("k", "step"), [(3, 4), (24, 12), (36, 12), (100, 16)])
def test_a_short_k_is_not_padded_to_whole_blocks(device, monkeypatch, k, step):
    problem = blocking.Problem(1, 50_000, 32, k, Arithmetic(F32, F32))
    assert blocking.candidates(problem, gpu("NVIDIA"))[0].k == step
    assert blocking.candidates(problem._replace(has_static_k=False), gpu("NVIDIA"))[0].k % 8 == 0
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [blocking.Blocking(16, 16, step, 4, 4)])
    feeds = {"a": normal(20, k)}
    check(device, build([node("MatMul", "a b")], feeds, {"b": scaled(k, 20, depth=k)}), feeds, 1e-4)


def test_loops_that_are_not_unrolled(device, monkeypatch):
    claim(monkeypatch, device, sinks_arithmetic=True)
    check(device, *single("Attention", *(normal(1, 2, 35, 24, seed=seed) for seed in range(3)), opset=23, is_causal=1))
    check(device, *single("MatMulInteger", integers(20, 70), integers(70, 20, seed=1)))


def test_gemm_that_is_unrolled_in_parts(device, monkeypatch):
    claim(monkeypatch, device, hoists_loads=True)
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [blocking.Blocking(16, 16, 16, 4, 4)])
    feeds = {"a": normal(20, 40)}
    check(device, build([node("MatMul", "a b")], feeds, {"b": scaled(40, 20, depth=40)}), feeds, 1e-4)


@slow
@on_one_device
@pytest.mark.parametrize("chosen", [each for each in blocking.LEAN_SCALAR_BLOCKS if each not in blocking.SCALAR_BLOCKS])
def test_gemm_with_more_threads_to_a_block(device, monkeypatch, chosen):
    if chosen.down * chosen.across > open_device(device).capabilities.workgroup_size:
        pytest.skip("the device has smaller workgroups")
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [chosen])
    feeds = {"a": normal(150, 40)}
    check(device, build([node("MatMul", "a b")], feeds, {"b": scaled(40, 140, depth=40)}), feeds, 1e-4)
