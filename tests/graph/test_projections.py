"""Linear layers that read one input become one GEMM."""

import numpy as np
import onnx
import pytest
from support import assert_same, build, check, i64, kernels_of, node, normal, on_onnxruntime, scaled

import anygpu

WIDTHS = {"q": 16, "k": 8, "v": 24}


def projections(dtype=np.float32, op_type="MatMul", extra=(), outputs=None, **attributes):
    """q has a bias and a scale, k neither, and v a bias. Each is then split into heads of 8."""
    feeds = {"x": normal(6, 12, dtype=dtype)}
    weights = {"heads": i64(6, -1, 8), "scale": np.array(0.3, dtype)}
    nodes = []
    for seed, (name, width) in enumerate(WIDTHS.items()):
        weight = scaled(12, width, depth=12, seed=seed).astype(dtype)
        weights[f"w{name}"] = weight.T.copy() if attributes.get("transB") else weight
        nodes.append(node(op_type, f"x w{name}", f"{name}0", name=name, **attributes))
    weights |= {"bq": normal(16, seed=4, dtype=dtype), "bv": normal(24, seed=5, dtype=dtype)}
    nodes += [node("Add", "q0 bq", "q1"), node("Mul", "scale q1", "q2"), node("Add", "bv v0", "v1"), *extra]
    for name in ("q2", "k0", "v1"):
        nodes += [node("Reshape", f"{name} heads", f"{name}h"), node("Softmax", f"{name}h", f"{name}s")]
    return build(nodes, feeds, weights, outputs=outputs), feeds


@pytest.mark.parametrize(
    ("dtype", "op_type", "attributes"),
    [(np.float32, "MatMul", {}), (np.float16, "MatMul", {}), (np.float32, "Gemm", {"transB": 1})],
)
def test_three_projections_are_one_gemm(device, dtype, op_type, attributes):
    assert kernels_of(check(device, *projections(dtype, op_type, **attributes))).count("matrix") == 1


@pytest.mark.parametrize(
    "changes",
    [{"outputs": ["q2s", "k0s", "v1s", "k0h"]}, {"extra": [node("Relu", "k0", "other")]}],
    ids=["an output", "an epilogue"],
)
def test_a_result_that_its_own_gemm_should_write_is_left_out(device, changes):
    assert kernels_of(check(device, *projections(**changes))).count("matrix") == 2


def test_a_scaled_gemm_is_left_alone(device):
    assert kernels_of(check(device, *projections(op_type="Gemm", alpha=0.5))).count("matrix") == 3


def test_keep_fp32_takes_a_merged_node(device):
    model, feeds = projections()
    check(device, model, feeds, precision="fp16", keep_fp32=["k"])


def test_a_cached_plan_reads_every_joined_weight_afresh(device, tmp_path):
    feeds, path = {"x": normal(6, 64)}, tmp_path / "model.onnx"
    nodes = [node("MatMul", f"x w{name}", f"{name}0") for name in "ab"]
    nodes += [node("Transpose", f"{name}0", f"{name}1") for name in "ab"] + [node("Mul", "a1 b1")]
    for seed in (1, 2):
        weights = {"wa": scaled(64, 512, depth=64), "wb": scaled(64, 512, depth=64, seed=seed)}
        onnx.save(model := build(nodes, feeds, weights), path)
        session = anygpu.InferenceSession(path, device, fallback=False)
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
        assert [len(weight.parts) for plan in session._model.plans for weight in plan.executable.weights] == [1]
