import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import assert_same, build, node, normal, on_onnxruntime

from anygpu.generation.pruning import keep_last_logits

CONSTANTS = {"w": normal(8, 8), "gain": normal(8, seed=1), "rows": normal(5, 8, seed=2), "two": np.float32(2)}
CONSTANTS |= {"axis": np.array(1), "codes": np.arange(64, dtype=np.uint8).reshape(8, 8)}
HEAD = node("MatMul", "h w", "logits")
QUANTISED_HEAD = [
    node("DynamicQuantizeLinear", "x", "q scale zero"),
    node("MatMulInteger", "q codes zero", "sums"),
    node("Cast", "sums", "floats", to=1),
    node("Mul", "floats scale", "logits"),
]


@pytest.mark.parametrize(
    ("nodes", "outputs", "sliced"),
    [
        ([node("Add", "x rows", "s"), node("LayerNormalization", "s gain", "h"), HEAD], [], {"x", "rows"}),
        ([node("MatMul", "x w", "p"), node("Div", "p two", "d"), node("Tanh", "d", "logits")], [], {"x"}),
        ([node("CumSum", "x axis", "h"), HEAD], [], {"h"}),
        ([node("LayerNormalization", "x rows", "h", axis=1), HEAD], [], {"h"}),
        ([node("Relu", "x", "h"), HEAD], ["h"], {"h"}),
        ([node("Softmax", "x", "logits", axis=1)], [], {"logits.all"}),
        (QUANTISED_HEAD, [], {"q"}),
    ],
)
def test_the_last_row_is_taken_as_early_as_is_right(nodes, outputs, sliced):
    feeds = {"x": normal(1, 5, 8, seed=3)}
    proto = onnx.shape_inference.infer_shapes(build(nodes, feeds, CONSTANTS, outputs=["logits", *outputs]))
    logits, *others = on_onnxruntime(proto, feeds)
    keep_last_logits(model := ir.from_proto(proto))
    assert {each.inputs[0].name for each in model.graph if each.op_type == "Slice"} == sliced
    assert_same(on_onnxruntime(ir.to_proto(model), feeds), [logits[:, -1:], *others])
