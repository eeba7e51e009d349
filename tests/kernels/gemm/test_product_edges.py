"""Products and attention, where fusing them could change the answer."""

import numpy as np
import pytest
from onnx import TensorProto
from support import build, check, node, normal

SCALED_PRODUCTS = {
    "scaled factors": [node("Mul", "q c", "a"), node("Mul", "k c", "b"), node("MatMul", "a b", "s")],
    "Gemm": [node("Gemm", "q k", "s", alpha=1 / 16)],
    "FusedMatMul": [node("FusedMatMul", "q k", "s", alpha=1 / 16, domain="com.microsoft")],
}


@pytest.mark.parametrize("form", SCALED_PRODUCTS)
@pytest.mark.parametrize(("rows", "dtype", "precision"), [(1, "f2", "fp32"), (12, "f2", "fp32"), (12, "f4", "fp16")])
def test_a_product_may_pass_float16s_range_before_it_is_scaled(device, form, rows, dtype, precision):
    feeds = {"q": np.full((rows, 64), 40, dtype), "k": np.full((64, 12), 40, dtype)}
    model = build([*SCALED_PRODUCTS[form], node("Softmax", "s")], feeds, {"c": np.array(0.25, dtype)})
    check(device, model, feeds, 1e-3, lambda *_: [np.full((rows, 12), 1 / 12, dtype)], precision=precision)


def test_attention_whose_softmax_is_in_float64(device):
    nodes = [
        node("MatMul", "q k", "s"),
        node("Cast", "s", "d", to=TensorProto.DOUBLE),
        node("Softmax", "d", "e"),
        node("Cast", "e", "p", to=TensorProto.FLOAT),
        node("MatMul", "p v"),
    ]
    feeds = {name: normal(12, 12, seed=seed) for seed, name in enumerate("qkv")}
    check(device, build(nodes, feeds), feeds)


def test_a_factor_that_is_a_computed_scalar_with_axes_added(device):
    feeds = {"x": normal(), "b": normal(1, 9)}
    nodes = [node("Abs", "x", "size"), node("Reshape", "size shape", "a"), node("MatMul", "a b")]
    check(device, build(nodes, feeds, {"shape": np.array([1, 1])}), feeds)
