"""Warping a feature map along a flow field, as optical-flow and video networks do.

    features [N, C, H, W], flow [N, 2, H, W]  ->  warped [N, C, H, W], confidence [N, 1, H, W]

Border padding keeps the sampled vectors away from zero, and every root is taken of at least one, so
no step magnifies rounding errors.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIZES = {"N": 1, "C": 16, "H": 96, "W": 128}
REACH = 4.0  # The farthest that a pixel moves.


def sample(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Features are random waves. In noise, float32's rounding of a large image's coordinates would show."""
    if name == "flow":
        return random.standard_normal(shape, np.float32)
    down, across, phase = random.uniform(-1, 1, (3, *shape[:2], 1, 1))
    rows, columns = np.ogrid[: shape[2], : shape[3]]
    return np.sin(0.2 * (down * rows + across * columns) + np.pi * phase).astype(np.float32)


def build() -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []
    constants: dict[str, TensorProto] = {}

    def constant(value: Any) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        name = f"constant {value}"
        constants[name] = numpy_helper.from_array(array, name)
        return name

    def node(name: str, op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def coordinate(name: str, axis: int, motion: str, view: list[int]) -> str:
        """Where each pixel samples along one axis, from -1 to 1, as [N, H, W, 1]."""
        size = node(f"{name}_size", "Cast", node(f"{name}_count", "Gather", "shape", axis), to=TensorProto.FLOAT)
        centres = node(f"{name}_pixels", "Unsqueeze", node(f"{name}_range", "Range", 0.5, size, 1.0), view)
        moved = node(f"{name}_moved", "Add", centres, node(f"{name}_shift", "Mul", motion, REACH))
        scaled = node(f"{name}_scaled", "Mul", moved, node(f"{name}_step", "Div", 2.0, size))
        return node(name, "Transpose", node(f"{name}_centred", "Sub", scaled, 1.0), perm=[0, 2, 3, 1])

    node("shape", "Shape", "features")
    nodes.append(
        helper.make_node("Split", [node("motion", "Tanh", "flow")], ["dx", "dy"], "split", axis=1, num_outputs=2)
    )
    grid = node("grid", "Concat", coordinate("x", 3, "dx", [0]), coordinate("y", 2, "dy", [1]), axis=3)
    sampled = node("sampled", "GridSample", "features", grid, mode="linear", padding_mode="border")
    warped = node("warped", "LpNormalization", sampled, axis=1, p=2)

    # Confidence falls as the warped features stray from those already there, and as the motion grows.
    change = node("change", "Sub", warped, node("unit", "LpNormalization", "features", axis=1, p=2))
    mismatch = node("mismatch", "ReduceSum", node("distance", "Abs", change), [1])
    penalty = node("penalty", "Sqrt", node("padded_mismatch", "Add", mismatch, 1.0))
    likeness = node("likeness", "Exp", node("score", "Sub", 1.0, penalty))
    speed = node("squared_speed", "Add", node("dx_squared", "Mul", "dx", "dx"), node("dy_squared", "Mul", "dy", "dy"))
    stillness = node("stillness", "Reciprocal", node("pace", "Sqrt", node("padded_speed", "Add", speed, 1.0)))
    node("confidence", "Mul", likeness, stillness)

    def image(name: str, channels: str | int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", channels, "H", "W"])

    inputs, outputs = [image("features", "C"), image("flow", 2)], [image("warped", "C"), image("confidence", 1)]
    graph = helper.make_graph(nodes, "warp", inputs, outputs, list(constants.values()))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10, producer_name="anygpu")
