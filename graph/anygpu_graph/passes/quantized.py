"""Keeping a layer's quantised weight packed: its DequantizeLinear is not folded, and becomes an internal operator."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu_graph.importing.mapped import MappedTensor
from anygpu_graph.nodes import is_constant

CODES = {ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (2, 4, 8)}
REALS = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
FEWEST_CODES = 4096  # Fewer cost little as floats, and run faster so.
WEIGHT_INPUTS = {"Conv": 1, "FusedConv": 1, "FusedGemm": 1, "FusedMatMul": 1, "Gather": 0, "Gemm": 1, "MatMul": 1}
GATHER_ATTRIBUTES = ("bits", "block_size", "gather_axis", "quantize_axis")
MOVEMENTS = ("Identity", "Transpose")


def stays_packed(node: ir.Node) -> bool:
    """Whether the node dequantises a large constant, for nothing but layers that can do so as they read it."""
    if node.op_type != "DequantizeLinear" or node.domain not in ("", "com.microsoft"):
        return False
    if not all(map(is_constant, filter(None, node.inputs))):
        return False
    codes, scale, *zero = (value.const_value for value in node.inputs if value)
    assert codes is not None and scale is not None
    has_kernel = (
        codes.dtype in CODES and scale.dtype in REALS and all(each and each.dtype == codes.dtype for each in zero)
    )
    would_fold = codes.size < FEWEST_CODES and not node.domain  # onnxruntime's own operator is never folded.
    return has_kernel and not would_fold and len(codes.shape) > 1 and _feeds_layers(node.outputs[0])


def gathers_narrow_table(node: ir.Node) -> bool:
    """Whether the node is a GatherBlockQuantized of a constant whose type is narrower than a byte."""
    if (node.domain, node.op_type) != ("com.microsoft", "GatherBlockQuantized") or len(node.inputs) < 3:
        return False
    table, indices, scales, zeros = [*node.inputs, None][:4]
    if not (table and indices and scales and is_constant(table)) or (zeros and not is_constant(zeros)):
        return False
    is_narrow = table.dtype in (ir.DataType.INT4, ir.DataType.UINT4) and (zeros or table).dtype == table.dtype
    return is_narrow and scales.dtype in REALS and set(node.attributes) <= set(GATHER_ATTRIBUTES)


def _feeds_layers(value: ir.Value) -> bool:
    for reader, position in value.uses():
        is_cast = reader.op_type == "Cast" and reader.attributes.get_int("to") in REALS
        if is_cast or reader.op_type in MOVEMENTS:
            if not _feeds_layers(reader.outputs[0]):
                return False
        elif WEIGHT_INPUTS.get(reader.op_type) != position:
            return False
    return not value.is_graph_output()


def in_bytes(node: ir.Node) -> tuple[list[ir.Value | None], dict[str, Any]]:
    """The internal operator's inputs and attributes. Kernels have no 4-bit type, so codes and zero points are bytes."""
    inputs = list(node.inputs)
    last = 2 if node.op_type == "DequantizeLinear" else 3
    codes, zero = inputs[0], inputs[last] if len(inputs) > last else None
    assert codes and codes.const_value is not None and node.graph is not None
    tensor = codes.const_value
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    attributes |= {"shape": list(tensor.shape), "bits": tensor.dtype.bitwidth, "signed": int(tensor.dtype.is_signed())}
    name = node.outputs[0].name
    inputs = [_bytes_of(codes, f"{name}.codes"), *inputs[1:last], zero and _bytes_of(zero, f"{name}.zeros")]
    for value in filter(None, inputs[::last]):
        node.graph.register_initializer(value)
    return inputs, attributes


def _bytes_of(value: ir.Value, name: str) -> ir.Value:
    given: Any = value.const_value
    tensor = (
        given.as_bytes() if isinstance(given, MappedTensor) else ir.Tensor(np.frombuffer(given.tobytes(), np.uint8))
    )
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
