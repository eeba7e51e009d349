"""Computing a node whose inputs are constant with onnx's reference implementation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu_graph.nodes import opset_of

# Other operators are left to their kernels: the reference is slow on them, or ignores an attribute or an old opset.
TRUSTED = frozenset(
    {
        "AffineGrid", "ArgMax", "ArgMin", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "BlackmanWindow",
        "Compress", "Cos", "CumSum", "DequantizeLinear", "Einsum", "Exp", "EyeLike", "Flatten",
        "GatherElements", "GatherND", "HammingWindow", "HannWindow", "IsInf", "IsNaN", "Log", "MatMul",
        "MelWeightMatrix", "NonZero", "Pad", "QuantizeLinear", "ReduceMax", "ReduceMean", "ReduceMin",
        "ReduceSum", "Relu", "Round", "ScatterND", "Shape", "Sigmoid", "Sign", "Sin", "Size", "Split", "Sum", "Tanh",
        "Tile", "Trilu", "Xor",
    }
)  # fmt: skip


def by_reference(node: ir.Node, inputs: Sequence[np.ndarray | None], spare: int) -> list[np.ndarray] | None:
    """The node's outputs, or None if the reference is not to be trusted with it, or they would be large.

    An output may have `spare` elements, and a few more for each element of the inputs.
    """
    feeds = {str(value.name): array for value, array in zip(node.inputs, inputs) if value and array is not None}
    may_wrap = node.op_type == "ReduceMean" and np.asarray(inputs[0]).dtype.kind in "iu"
    if node.op_type not in TRUSTED or may_wrap:
        return None
    from onnx.reference import ReferenceEvaluator

    sizes = [math.prod(v.shape.numpy()) if v.shape is not None and v.shape.is_static() else None for v in node.outputs]
    budget = spare + 8 * sum(array.size for array in inputs if array is not None)
    may_grow = node.op_type in ("Tile", "Pad", "AffineGrid")
    if any(may_grow if size is None else size > budget for size in sizes):
        return None
    proto = ir.serde.serialize_node(node)
    taken, given = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, proto.output))
    graph = onnx.helper.make_graph([proto], "fold", taken, given)
    # The reference has no DequantizeLinear before opset 19, which only added types.
    opset = max(opset_of(node), 19) if node.op_type == "DequantizeLinear" else opset_of(node)
    with np.errstate(invalid="raise"):  # Its casts to integers do not saturate.
        results: Any = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    if not all(isinstance(result, (np.ndarray, np.generic)) for result in results):
        return None
    types = [value.dtype.numpy() if value.dtype else None for value in node.outputs]
    return list(map(np.asarray, results, types))
