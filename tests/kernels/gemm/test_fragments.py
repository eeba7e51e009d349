"""Right factors that are kept in the order in which tensor cores hold them."""

import os

import numpy as np
import pytest
from conftest import DEVICES
from matrix_emulation import pretend
from support import assert_same, build, check, kernels_of, node, normal, on_onnxruntime, plans_of, scaled, single

import anygpu
from anygpu.device.discovery import open_device
from anygpu_kernels.gemm import blocking, fragment_blocking, fragments, main_loop
from anygpu_kernels.gemm.arithmetic import Arithmetic
from anygpu_kernels.gemm.sliced_k import bytes_to_add_slices
from anygpu_shaders.ir.architectures import NVIDIA, TENSOR_CORE
from anygpu_shaders.language import F16, F32, Capabilities

pytestmark = pytest.mark.usefixtures("guarded_memory")

TOLERANCE = 1e-2


@pytest.fixture
def tensor_cores(device, monkeypatch):
    if open_device(device).capabilities.matrix != TENSOR_CORE:
        pretend(monkeypatch, device, "NVIDIA")


@pytest.fixture
def in_fragments(tensor_cores, monkeypatch):
    monkeypatch.setattr(fragments, "FEWEST_ROWS_TO_COPY", 30)


@pytest.fixture
def patience(device):
    is_wanted = os.environ.get("ANYGPU_TEST_ALL") and device == DEVICES[0]
    if not (is_wanted or open_device(device).capabilities.matrix == TENSOR_CORE):
        pytest.skip("emulated tensor cores take seconds over each of these kernels")


def weight_forms(session):
    """How each weight on the device is packed. Only fragments move as words."""
    distinct = {weight for plan in plans_of(session) for weight in plan.executable.weights}
    return ["fragments" if "uint32" in {step.dtype for step in weight.steps} else "other" for weight in distinct]


@pytest.mark.parametrize(
    ("depth", "blocks"),
    [
        (64, blocking.Blocking(32, 64, 64, 2, 2)),
        (300, blocking.Blocking(32, 64, 64, 2, 2, split_k=2)),
        (300, blocking.Blocking(16, 32, 64, 1, 1, depth=2, steps=1)),
        (100, blocking.Blocking(16, 32, 64, 1, 1, depth=3, steps=1)),
        (450, blocking.Blocking(16, 32, 32, 1, 1, depth=3, steps=1, split_k=3)),
        (300, blocking.Blocking(16, 32, 128, 1, 1, slices=4, depth=2, steps=1)),
        (64, blocking.Blocking(48, 32, 64, 1, 1, slices=2, depth=2, steps=1)),
        (200, blocking.Blocking(32, 64, 64, 2, 2, steps=4)),
        (200, blocking.Blocking(32, 64, 64, 2, 2, steps=4, loads_first=True)),
        (300, blocking.Blocking(16, 32, 64, 1, 1, slices=2, depth=2, steps=1, loads_first=True)),
    ],
)
def test_a_weight_in_fragments(device, in_fragments, patience, monkeypatch, depth, blocks):
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [blocks])
    feeds, weights = {"a": normal(45, depth)}, {"b": scaled(depth, 70, depth=depth), "bias": normal(70)}
    model = build([node("Gemm", "a b bias")], feeds, weights)
    assert sorted(weight_forms(check(device, model, feeds, TOLERANCE, precision="fp16"))) == ["fragments", "other"]


@pytest.mark.parametrize(("turn_a", "turn_b"), [(0, 0), (1, 1)])
def test_a_fed_factor_is_copied_into_fragments(device, in_fragments, patience, turn_a, turn_b):
    a, b = normal(40, 72, dtype=np.float16), scaled(72, 88, depth=72).astype(np.float16)
    arrays = a.T.copy() if turn_a else a, b.T.copy() if turn_b else b
    session = check(device, *single("Gemm", *arrays, transA=turn_a, transB=turn_b), TOLERANCE)
    assert kernels_of(session) == ["pointwise", "matrix"]


def test_a_convolution_in_fragments(device, in_fragments, patience):
    feeds, weights = {"x": normal(1, 12, 7, 6)}, {"w": scaled(64, 12, 3, 3, depth=108)}
    model = build([node("Conv", "x w", pads=[1] * 4)], feeds, weights)
    assert weight_forms(check(device, model, feeds, TOLERANCE, precision="fp16")) == ["fragments"]


def test_one_row_and_many_share_a_weight_in_fragments(device, in_fragments, patience):
    weights = {"b": scaled(100, 70, depth=100)}
    model = build([node("MatMul", "a b")], {"a": normal(1, 100)}, weights, dynamic={"a": {0: "rows"}})
    session = anygpu.InferenceSession(model, device, "fp16", fallback=False)
    for rows in (1, 20):
        feeds = {"a": normal(rows, 100)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), TOLERANCE)
    assert {"reduce", "matrix"} <= set(kernels_of(session))
    assert weight_forms(session) == ["fragments"]


@pytest.mark.parametrize(("rows", "depth", "columns"), [(20, 300, 64), (128, 1280, 768)])
def test_a_depth_that_is_symbolic_on_the_left_is_blocked_by_the_weight(device, monkeypatch, rows, depth, columns):
    problems, candidates = [], main_loop.candidates
    monkeypatch.setattr(main_loop, "candidates", lambda *given: problems.append(given[0]) or candidates(*given))
    feeds, weights = {"a": normal(rows, depth)}, {"b": scaled(depth, columns, depth=depth)}
    model = build([node("MatMul", "a b")], feeds, weights, dynamic={"a": {1: "k"}})
    check(device, model, feeds, TOLERANCE, precision="fp16")
    assert [problem.k for problem in problems] == [depth]


@pytest.mark.parametrize(
    ("operator", "given", "weight"),
    [
        (node("MatMul", "x w"), (3, 300), (300, 70)),
        (node("MatMul", "x w"), (65,), (1, 1, 65, 97)),
        (node("Gemm", "x w", transA=1, transB=1), (129, 2), (64, 129)),
        (node("Conv", "x w", pads=[1] * 4), (1, 9, 2, 2), (65, 9, 3, 3)),
    ],
)
def test_a_gemv_reads_fragments(device, tensor_cores, operator, given, weight):
    feeds = {"x": normal(*given)}
    model = build([operator], feeds, {"w": scaled(*weight, depth=100)})
    assert weight_forms(check(device, model, feeds, TOLERANCE, precision="fp16")) == ["fragments"]


def test_keys_that_qualify_for_fragments_are_still_stored_for_attention(device, in_fragments, patience):
    feeds = {name: normal(64, 64, seed=seed) / 4 for seed, name in enumerate("qkv")}
    nodes = [node("Erf", "k", "keys"), node("MatMul", "q keys", "s"), node("Softmax", "s", "p"), node("MatMul", "p v")]
    session = check(device, build(nodes, feeds), feeds, TOLERANCE, precision="fp16")
    *_, attention = plans_of(session)[0].executable.dispatches
    assert kernels_of(session)[-1] == "attention" and "Erf" not in [origin.op_type for origin in attention.origins]


def test_slices_of_k_are_offered_only_where_their_sums_fit():
    device = Capabilities(architecture=NVIDIA, compute_units=20, workgroup_size=1024, shared_bytes=16 << 10)
    problem = blocking.Problem(1, 33, 32, 768, Arithmetic(F16, F32, TENSOR_CORE), has_fragments=True)
    offered = fragment_blocking.candidates(problem, device)
    assert offered
    assert all(bytes_to_add_slices(each, TENSOR_CORE.m) <= device.shared_bytes for each in offered)
