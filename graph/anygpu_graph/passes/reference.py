"""Computing a node whose inputs are constant with onnx's reference implementation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu_graph.nodes import opset_of
from anygpu_graph.symbolic.known import Known

# Other operators are left to their kernels: the reference is slow on them, or ignores an attribute or an old opset.
TRUSTED = frozenset(
    {
        "AffineGrid", "ArgMax", "ArgMin", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "BlackmanWindow",
        "Compress", "Cos", "CumSum", "DequantizeLinear", "Einsum", "Exp", "EyeLike", "Flatten",
        "GatherElements", "GatherND", "HammingWindow", "HannWindow", "IsInf", "IsNaN", "Log", "MatMul",
        "MelWeightMatrix", "NonZero", "Pad", "QuantizeLinear", "ReduceMax", "ReduceMean", "ReduceMin",
        "ReduceSum", "Relu", "Round", "ScatterND", "Sigmoid", "Sign", "Sin", "Split", "Sum", "Tanh",
        "Tile", "Trilu", "Xor",
    }
)  # fmt: skip
SUMS = ("CumSum", "ReduceMean", "ReduceSum")  # numpy may add one term after another, which float32 cannot bear.


def is_trusted(node: ir.Node, inputs: Sequence[Known], spare: int) -> bool:
    """Whether the reference is right about this node, and its outputs are small. No input is read.

    An output may have `spare` elements, and a few more for each element of the inputs.
    """
    may_wrap = node.op_type == "ReduceMean" and inputs[0].dtype.kind in "iu"
    if node.op_type not in TRUSTED or may_wrap or any(each.is_symbolic for each in inputs):
        return False
    sizes = [math.prod(v.shape.numpy()) if v.shape is not None and v.shape.is_static() else None for v in node.outputs]
    budget = spare + 8 * sum(each.size for each in inputs)
    may_grow = node.op_type in ("Tile", "Pad", "AffineGrid")
    return not any(may_grow if size is None else size > budget for size in sizes)


def by_reference(node: ir.Node, inputs: Sequence[Known | None], narrow: Any = None) -> list[Known] | None:
    """The node's outputs. Those of the type `narrow` are given as float32."""
    from onnx.reference import ReferenceEvaluator

    feeds = {str(value.name): known.array for value, known in zip(node.inputs, inputs) if value and known}
    types = [value.dtype.numpy() if value.dtype else None for value in node.outputs]
    if narrow is not None:
        types = [np.dtype(np.float32) if each is not None and each == narrow else each for each in types]
    if node.op_type in SUMS and inputs[0] and inputs[0].dtype == np.float32:
        feeds[next(iter(feeds))] = inputs[0].array.astype(np.float64)
        types = [inputs[0].dtype]
    proto = ir.serde.serialize_node(node)
    taken, given = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, proto.output))
    graph = onnx.helper.make_graph([proto], "fold", taken, given)
    # The reference has no DequantizeLinear before opset 19, which only added types.
    opset = max(opset_of(node), 19) if node.op_type == "DequantizeLinear" else opset_of(node)
    with np.errstate(invalid="raise"):  # Its casts to integers do not saturate.
        results: Any = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    if not all(isinstance(result, (np.ndarray, np.generic)) for result in results):
        return None
    return [Known(array, array.dtype) for array in map(np.asarray, results, types)]
