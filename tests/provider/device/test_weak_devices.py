"""Devices with the least that the specs allow. Any other test runs that way too under ANYGPU_LIMITS=least."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from random_graphs import RandomGraph, compiles_slowly
from support import assert_same, build, check, i64, kernels_of, node, normal, on_reference, plans_of, single

import anygpu
from anygpu.device.discovery import open_device
from anygpu.device.limits import TRAITS
from anygpu.execute.fallbacks import FallbackWarning
from anygpu.testing import assert_matches_onnxruntime
from anygpu_models import zoo
from anygpu_shaders.language import I64, U64, Capabilities

OPERATOR_TESTS = [
    "operators/test_attention.py::test_group_query_attention_packed_with_positions_and_a_bias",
    "operators/test_indexing.py::test_a_scattered_mean_survives_overflow",
    "gemm/test_matrix.py::test_gemm_with_both_factors_fed",
    "operators/test_microsoft_fused.py::test_embeddings",
    "operators/test_normalizing.py::test_a_variance_neither_cancels_nor_overflows",
    "operators/test_quantizing.py::test_quantised_convolutions_pad_with_the_zero_point",
    "operators/test_quantizing.py::test_weights_of_a_few_bits",
    "operators/test_selection.py::test_non_max_suppression",
    "operators/test_sequences.py::test_a_long_sequence_takes_several_launches_and_serves_other_lengths",
]


@pytest.fixture
def limit(monkeypatch):
    return lambda limits: monkeypatch.setenv("ANYGPU_LIMITS", limits)


def run_python(*arguments, **variables):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def types_in(block):
    return {type for op in block for type in {op.type} | types_in(op.body or [])}


def test_the_switch_shrinks_a_device(device, limit):
    limit("least")
    least = open_device(device).capabilities
    traits = {name: getattr(least, name) for name in (*TRAITS, "preserves_special_floats")}
    assert least == Capabilities(**traits)
    limit("int64,bindings=6")
    some = open_device(device).capabilities
    assert (some.int64, some.bindings, some.float64) == (False, 6, True)
    limit("int63")
    with pytest.raises(anygpu.Error, match="int63"):
        open_device(device)


@pytest.mark.parametrize("seed", range(1000, 1036))
def test_a_random_graph(device, limit, seed):
    if compiles_slowly(device) and seed % 9:
        pytest.skip("PoCL compiles slowly, so it takes a sample")
    limit("least")
    assert not RandomGraph(seed).problems(device)


def test_operators(device):
    if compiles_slowly(device):
        pytest.skip("PoCL compiles slowly")
    tests = [f"{Path(__file__).parents[2]}/kernels/{test}" for test in OPERATOR_TESTS]
    run_python("-m", "pytest", "-q", *tests, ANYGPU_LIMITS="least", ANYGPU_TEST_DEVICES=device)


@pytest.mark.parametrize("name", ["minilm", "silero_vad"])
def test_a_small_model(device, limit, name):
    if compiles_slowly(device):
        pytest.skip("PoCL compiles slowly")
    limit("least")
    assert_matches_onnxruntime(*zoo.fetch(name), device)


@pytest.mark.parametrize("width", [4, 16])
def test_other_subgroup_widths(device, width):
    if not open_device(device).info.name.startswith("llvmpipe"):
        pytest.skip("only lavapipe's width can be chosen")
    script = f"""
from random_graphs import RandomGraph
from support import check, normal, single
for shape, axis in [((5, 3), 1), ((9, 40), 1), ((3, 3000), 1), ((200, 6), 0)]:
    session = check({device!r}, *single("Softmax", normal(*shape), axis=axis))
check({device!r}, *single("Attention", *(normal(1, 2, 40, 16, seed=seed) for seed in range(3)), opset=23))
assert not [problem for seed in range(8) for problem in RandomGraph(seed, matrices=False).problems({device!r})]
print(session._engine.device.capabilities.subgroup_size)
"""
    assert int(run_python("-c", script, LP_NATIVE_VECTOR_WIDTH=str(32 * width), ANYGPU_LIMITS="")) == width


def wide_integers(dtype):
    """Pairs of numbers of every length, and of those next to the ends of words."""
    rng = np.random.default_rng(0)
    powers = [sign * 2**bits for bits in (0, 16, 31, 32, 33, 53, 63) for sign in (1, -1)]
    edges = np.array([(power + step) % 2**64 for power in powers for step in (-1, 0, 1)], np.uint64)
    spread = rng.integers(0, 2**64, (2, 3000), np.uint64).astype(dtype) >> rng.integers(0, 64, (2, 3000)).astype(dtype)
    return np.concatenate([np.reshape(np.meshgrid(edges, edges), (2, -1)).astype(dtype), spread], axis=1)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_integers_are_exact_as_pairs_of_words(device, limit, dtype, written_kernels):
    limit("int64")
    a, b = wide_integers(dtype)
    b[(b == 0) | (b.astype(np.int64) == -1)] = 3
    ties = (np.array([2**24 + 1, 2**24 + 3], np.int64)[:, None] << np.arange(38)).ravel()
    a[-3 * len(ties) :] = np.concatenate([ties - 1, ties, ties + 1])
    feeds = {"a": a, "b": b, "word": a.astype(np.int32), "real": (a // 2).astype("f4"), "wide": (a // 2).astype("f8")}
    own, remainder = TensorProto.INT64 if dtype is np.int64 else TensorProto.UINT64, np.fmod(a, b)
    fits = np.abs(feeds["real"]) < 2.0**63
    feeds["real"][~fits] = feeds["wide"][~fits] = 0.75
    cases = [
        *((name, "a b", {}, function(a, b)) for name, function in [
            ("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply), ("Mod", np.mod), ("Max", np.maximum),
            ("Less", np.less), ("LessOrEqual", np.less_equal), ("Equal", np.equal), ("BitwiseXor", np.bitwise_xor),
        ]),
        ("Div", "a b", {}, (a - remainder) // b),
        ("ReduceSum", "a", {}, a.sum(keepdims=True)),
        ("Cast", "a", {"to": TensorProto.FLOAT}, a.astype("f4")),
        ("Cast", "a", {"to": TensorProto.DOUBLE}, a.astype("f8")),
        ("Cast", "a", {"to": TensorProto.INT32}, feeds["word"]),
        *(("Cast", name, {"to": own}, feeds[name].astype(dtype)) for name in ("word", "real", "wide")),
    ]  # fmt: skip
    if dtype is np.uint64:
        feeds["bits"] = b % 64
        cases += [("BitShift", "a bits", {"direction": "LEFT"}, a << b % 64)]
        cases += [("BitShift", "a bits", {"direction": "RIGHT"}, a >> b % 64)]
    nodes = [node(name, inputs, f"y{n}", **attributes) for n, (name, inputs, attributes, _) in enumerate(cases)]
    session = anygpu.InferenceSession(build(nodes, feeds), device, fallback=False)
    for found, (name, inputs, _, expected) in zip(session.run(None, feeds), cases, strict=True):
        np.testing.assert_array_equal(found, expected, f"{name} of {inputs}", strict=True)
    used = {type for kernel in written_kernels for type in types_in(kernel.body)}
    assert used and not used & {I64, U64}


def test_float64_is_a_reported_fallback(device, limit):
    limit("least")
    model, feeds = single("Neg", normal(3, dtype=np.float64) / 3)
    with pytest.warns(FallbackWarning):
        session = anygpu.InferenceSession(model, device)
    np.testing.assert_array_equal(session.run(None, feeds)[0], -feeds["x0"])
    assert "float64" in session.cpu_nodes[0].reason


def test_operands_that_outnumber_the_bindings_share_one(device, limit):
    """Three inputs, an output and the word that reports a bad index make five."""
    limit("least")

    def feeds(rows):
        cache, new = (normal(rows, length, 3, seed=length, dtype=np.float16) for length in (7, 2))
        return {"cache": cache, "new": new, "starts": np.arange(rows) % 6}

    dynamic = {name: {0: "n"} for name in feeds(3)}
    model = build([node("TensorScatter", "cache new starts")], feeds(3), opset=24, dynamic=dynamic)
    session = anygpu.InferenceSession(model, device, fallback=False)
    for rows in (3, 13):
        assert_same(session.run(None, feeds(rows)), on_reference(model, feeds(rows)))
    assert kernels_of(session) == ["bundle", "bundle", "pointwise"]


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_tensors_above_the_binding_limit(device, limit, dtype):
    """The sizes cross from one window to three, and back into buffers that have grown."""
    limit("binding_bytes=4096,narrow_stores")
    width = 40 // np.dtype(dtype).itemsize + 1
    nodes = [node("Gather", "x order", "g"), node("Concat", "g x", "c", axis=0), node("Transpose", "c")]
    nodes += [node("Gather", "table order", "rows"), node("Add", "rows x", "z")]

    def feeds(rows):
        return {"x": (normal(rows, width) * 30).astype(dtype), "order": np.arange(rows)[::-1].copy()}

    table = {"table": (normal(256, width, seed=1) * 9).astype(dtype)}
    model = build(nodes, feeds(2), table, dynamic={"x": {0: "n"}, "order": {0: "n"}})
    session = anygpu.InferenceSession(model, device, fallback=False)
    for rows in (70, 250, 80):
        x, order = (given := feeds(rows)).values()
        assert_same(session.run(None, given), [np.concatenate([x[order], x]).T, table["table"][order] + x])


def test_a_kernel_that_cannot_be_bound_is_an_error(device, limit):
    limit("binding_bytes=4096,bindings")
    with pytest.raises(anygpu.Error, match=r"Neg node .* needs 6 bindings"):
        check(device, *single("Neg", normal(3000)))


@pytest.mark.parametrize("dynamic", [None, {"x": {0: "n"}}], ids=["static", "dynamic"])
def test_launches_above_the_group_limit(device, limit, dynamic):
    limit("group_count=7")
    feeds = {"x": normal(150, 130)}
    nodes = [node("Softmax", "x"), node("CumSum", "x axis", "z")]
    session = check(device, build(nodes, feeds, {"axis": i64(1)[0]}, dynamic=dynamic), feeds)
    (plan,) = plans_of(session)
    counts, words = [each.workgroups for each in plan.executable.dispatches], plan.last_run[1].parameters
    groups = [words[each // 4 :][:2] if isinstance(each, int) else each for each in counts]
    assert all(across == 7 and down > 1 for across, down in groups)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "LpNormalization"])
def test_a_mask_holds_in_a_branch_that_has_barriers(device, limit, monkeypatch, op_type):
    """Folded workgroups put the whole kernel in a branch, and a row's last elements belong to only a few threads."""
    limit("group_count=7")
    monkeypatch.setenv("ANYGPU_CHECK_MEMORY", "1")
    check(device, *single(op_type, normal(150, 130)))


def test_loops_that_the_driver_cuts_short_are_never_a_wrong_answer(device):
    """Each thread of this product turns more often than lavapipe allows."""

    def feeds(depth):
        return {"a": np.ones((5, depth), np.int32), "b": np.ones((depth, 5), np.int32)}

    model = build([node("MatMul", "a b")], feeds(2), dynamic={"a": {1: "k"}, "b": {0: "k"}})
    session = anygpu.InferenceSession(model, device, fallback=False)
    try:
        assert (session.run(None, feeds(1_200_000))[0] == 1_200_000).all()
    except anygpu.Error as error:
        assert open_device(device).capabilities.loop_limit and "MatMul node" in str(error) and "65,535" in str(error)
    assert (session.run(None, feeds(100))[0] == 100).all()
