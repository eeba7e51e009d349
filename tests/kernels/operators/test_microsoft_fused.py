"""The fused operators of onnxruntime's optimiser."""

import numpy as np
import pytest
from support import build, check, kernels_of, node, normal


def fused(op_type, inputs, outputs="y", **attributes):
    return node(op_type, inputs, outputs, domain="com.microsoft", **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_gelus(device, dtype):
    nodes = [fused("Gelu", "x", "a"), fused("BiasGelu", "x bias", "b"), fused("FastGelu", "x bias", "c")]
    nodes += [fused("FastGelu", "x", "d"), fused("QuickGelu", "x", "e"), fused("QuickGelu", "x", "f", alpha=1.0)]
    feeds = {"x": 4 * normal(3, 8, dtype=dtype), "bias": normal(8, seed=1, dtype=dtype)}
    check(device, build(nodes, feeds), feeds)


@pytest.mark.parametrize(
    "a, b, options",
    [
        ((2, 4, 3), (5, 4), {"transA": 1, "transB": 1, "alpha": 0.5}),
        ((3, 2, 2, 4), (5, 2, 2, 4), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ((4,), (4, 3), {"transA": 1}),
    ],
)
def test_fused_matmul(device, a, b, options):
    feeds = {"a": normal(*a), "b": normal(*b, seed=1)}
    check(device, build([fused("FusedMatMul", "a b", **options)], feeds), feeds)


@pytest.mark.parametrize(
    "normalisation",
    [
        fused("SkipLayerNormalization", "x skip gamma beta bias", "y _ _ sum", epsilon=0.1),
        fused("SkipLayerNormalization", "x skip gamma"),
        fused("SkipSimplifiedLayerNormalization", "x skip gamma bias", "y _ _ sum", epsilon=0.1),
        node("SimplifiedLayerNormalization", "x gamma", "y inverse", axis=-1, epsilon=0.1),
    ],
    ids=lambda each: each.op_type,
)
def test_normalisations_are_one_kernel(device, normalisation):
    feeds = {"x": normal(2, 3, 40), "skip": normal(3, 40, seed=1)}
    constants = {name: normal(40, seed=2 + n) for n, name in enumerate(["gamma", "beta", "bias"])}
    assert kernels_of(check(device, build([normalisation], feeds, constants), feeds)) == ["reduce"]


@pytest.mark.parametrize(
    "inputs", ["ids kinds words places segments gamma beta mask at", "ids _ words places _ gamma beta"]
)
def test_embeddings(device, inputs):
    ids = np.int32([[4, 0, 9], [1, 1, 7]])
    feeds = {"ids": ids, "kinds": ids % 2, "mask": np.int32([[1, 1, 1], [1, 0, 0]]), "at": np.int32([[5, 2, 0]])}
    shapes = {"words": (10, 8), "places": (6, 8), "segments": (2, 8), "gamma": (8,), "beta": (8,)}
    constants = {name: normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    check(device, build([fused("EmbedLayerNormalization", inputs, "y lengths sum")], feeds, constants), feeds)
