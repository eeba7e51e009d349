"""Spelling out, in nodes that onnxruntime's CPU provider runs, what only its GPU providers run as one."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

Q_NORM, K_NORM = 14, 15  # Positions among GroupQueryAttention's inputs.
EPSILONS = ("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon")


def spell_out(model: onnx.ModelProto) -> bool:
    """Take the norms of queries and keys out of GroupQueryAttention. Return whether there were any."""
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention" and len(node.input) > K_NORM and node.input[Q_NORM]:
            nodes += _norms_before(node)
        nodes.append(node)
    if len(nodes) == len(model.graph.node):
        return False
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return True


def _norms_before(attention: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The nodes that give the normalised inputs. The attention node is changed to read those."""
    attributes = {each.name: helper.get_attribute_value(each) for each in attention.attribute}
    heads, groups = attributes["num_heads"], attributes["kv_num_heads"]
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str | list[int], **own: Any) -> str:
        """A list among the inputs is a constant."""
        names = [each if isinstance(each, str) else add("Constant", value_ints=each) for each in inputs]
        nodes.append(helper.make_node(op_type, names, [f"{attention.output[0]}.norms.{len(nodes)}"], **own))
        return nodes[-1].output[0]

    counts = [heads, groups, groups]
    if attention.input[1]:
        parts = [add("Reshape", name, [0, 0, count, -1]) for name, count in zip(attention.input, counts)]
    else:
        packed, ends = add("Reshape", attention.input[0], [0, 0, sum(counts), -1]), np.cumsum(counts).tolist()
        parts = [add("Slice", packed, [end - count], [end], [2]) for count, end in zip(counts, ends)]
    for n, position in enumerate([Q_NORM, K_NORM]):
        epsilon = attributes.get(EPSILONS[n]) or attributes.get("qk_norm_epsilon", 1e-6)
        parts[n] = add("SimplifiedLayerNormalization", parts[n], attention.input[position], axis=-1, epsilon=epsilon)
        attention.input[position] = ""
    for n, part in enumerate(parts):
        attention.input[n] = add("Reshape", part, [0, 0, -1])
    for attribute in [each for each in attention.attribute if each.name in EPSILONS]:
        attention.attribute.remove(attribute)
    return nodes
