"""One small model for each family of kernels. Their sizes are odd, so that the edges of blocks are met too."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

Arrays = dict[str, np.ndarray]


class Check(NamedTuple):
    model: onnx.ModelProto
    feeds: Arrays
    precision: str = "fp32"


def model_of(nodes: str, feeds: Arrays, weights: Arrays | None = None) -> onnx.ModelProto:
    """A model from nodes in ONNX's text syntax, with semicolons between. Its outputs are what no node reads."""
    parsed = [parser.parse_node(each) for each in nodes.split(";")]
    read = {name for node in parsed for name in node.input}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for node in parsed for name in node.output if name not in read]
    constants = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(parsed, "check", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _check(nodes: str, feeds: Arrays, weights: Arrays | None = None) -> Check:
    return Check(model_of(nodes, feeds, weights), feeds)


def _normal(*shape: int, scale: float = 1, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale)


def _linear(rows: int) -> Check:
    weights = {"w": _normal(200, 136, scale=0.1), "b": _normal(136)}
    return _check("p = MatMul(x, w); q = Add(p, b); y = Gelu(q)", {"x": _normal(rows, 200)}, weights)


def _convolution(groups: int) -> Check:
    nodes = f"p = Conv<pads = [1, 1, 1, 1], group = {groups}>(x, w, b); y = Relu(p)"
    weights = {"w": _normal(24, 24 // groups, 3, 3, scale=0.1), "b": _normal(24)}
    return _check(nodes, {"x": _normal(1, 24, 19, 21)}, weights)


def _attention() -> Check:
    nodes = "t = Transpose<perm = [0, 1, 3, 2]>(k); s = MatMul(q, t); p = Softmax<axis = -1>(s); y = MatMul(p, v)"
    return _check(nodes, {name: _normal(1, 2, 70, 32, scale=0.5, seed=seed) for seed, name in enumerate("qkv")})


def _reductions() -> Check:
    return _check("p = LayerNormalization(x, g); y = Softmax(p)", {"x": _normal(5, 1000)}, {"g": _normal(1000)})


def _arithmetic() -> Check:
    """Whole quotients show a division that is one bit off."""
    divisors = np.arange(1, 1001, dtype=np.float32)
    feeds = {"x": _normal(1000, scale=3), "a": 7 * divisors, "b": divisors}
    return _check("q = Div(a, b); whole = Floor(q); tanh = Tanh(x); sin = Sin(x); erf = Erf(x); root = Sqrt(b)", feeds)


def _indexing() -> Check:
    feeds = {"x": _normal(3, 700), "table": _normal(700, 5)}
    return _check("top, where = TopK(x, k); y = Gather(table, where)", feeds, {"k": np.array([9], np.int64)})


def _four_bits() -> Check:
    nodes = "y = com.microsoft.MatMulNBits<K = 256, N = 72, bits = 4, block_size = 32>(x, w, scales)"
    packed = np.random.default_rng(0).integers(0, 256, (72, 8, 16), np.uint8)
    return _check(nodes, {"x": _normal(1, 256)}, {"w": packed, "scales": _normal(72 * 8, scale=0.02)})


CHECKS: dict[str, Callable[[], Check]] = {
    "arithmetic": _arithmetic,
    "gemm": lambda: _linear(150),
    "gemm fp16": lambda: _linear(150)._replace(precision="fp16"),
    "gemv": lambda: _linear(1),
    "gemv 4-bit": _four_bits,
    "convolution": lambda: _convolution(1),
    "depthwise": lambda: _convolution(24),
    "reductions": _reductions,
    "attention": _attention,
    "attention fp16": lambda: _attention()._replace(precision="fp16"),
    "indexing": _indexing,
}
