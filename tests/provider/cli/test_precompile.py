"""`anygpu compile` leaves nothing for a later session to compile."""

import json

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from onnx import parser
from support import assert_same, normal, on_onnxruntime

import anygpu
from anygpu.cli import main

WHOLE = "g (float[batch,length,4] x) => (float[batch,length,4] y) { y = Softmax(x) }"
STEERED = """g (float[batch,length,4] x) => (float[batch,length,4] y) {
    y = Loop(twice, , x) <body = b (int64 i, bool go, float[?,?,4] s) => (bool on, float[?,?,4] t) {
        on = Identity(go)  t = Neg(s) }> }"""


def compile_model(text, flags, tmp_path, capsys):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2), "twice"))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(SystemExit) as stopped:
        main(["compile", str(tmp_path / "m.onnx"), "--device", DEVICES[0], "--json", *flags.split()])
    return model, stopped.value.code, capsys.readouterr()


@pytest.mark.parametrize("text", [WHOLE, STEERED], ids=["one_segment", "with_a_loop"])
def test_a_range_is_ready_and_other_sizes_still_work(text, tmp_path, capsys, shared_executables):
    model, status, printed = compile_model(text, "--dim batch=1..3 --dim length=2..40", tmp_path, capsys)
    assert status == 0 and json.loads(printed.out)["plans"] > 1
    session = anygpu.InferenceSession(tmp_path / "m.onnx", DEVICES[0], fallback=False)
    for shape in (1, 2), (1, 40), (2, 7), (3, 21), (3, 22), (3, 39), (30, 100):
        assert session._model.loader.compiler is None
        assert_same(session.run(None, feeds := {"x": normal(*shape, 4)}), on_onnxruntime(model, feeds))
    assert session._model.loader.compiler


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dim batch=3..1", "a range such as"),
        ("--dim batch=a..b", "a range such as"),
        ("--dim n=1..2", "no dynamic size"),
    ],
)
def test_bad_ranges(flags, cause, tmp_path, capsys):
    _, status, printed = compile_model(WHOLE, flags, tmp_path, capsys)
    assert status == 2 and cause in printed.err
