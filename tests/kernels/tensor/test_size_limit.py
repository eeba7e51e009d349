"""Kernels count with 32 bits, so a larger tensor is an error, unless it is attention's scores inside one kernel."""

import numpy as np
import pytest
from support import build, i64, node, normal

import anygpu
from anygpu.device.discovery import open_device
from anygpu.execute.plan import Plan
from anygpu_graph.errors import TooLarge
from anygpu_kernels.context import Context, planning
from anygpu_kernels.tensor.lazy import computed
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.reduction import SUM, reduce
from anygpu_shaders.language import F32, Capabilities

LONG = 65_537  # Its square is just over 2**32.
CONSTANTS = {"w": np.float32([[0.5], [0.5]]), "all": i64(-1), "picks": i64(-1, -2), "one": i64(1)}
SCORES = [node("Transpose", "x", "keys"), node("MatMul", "x keys", "scores")]
ATTEND = [node("Softmax", "large", "weights"), node("MatMul", "weights x")]
PICK = [node("Reshape", "large all", "flat"), node("Gather", "flat picks")]
COLUMN = [node("MatMul", "x w", "column"), node("Transpose", "column", "row")]
GRAPHS = {
    "a broadcast of a small product": [*COLUMN, node("Sub", "column row", "large"), *PICK],
    "a sum over that broadcast": [*COLUMN, node("Sub", "column row", "large"), node("ReduceSum", "large")],
    "flattened scores": [*SCORES, node("Neg", "scores", "large"), *PICK],
    "rows of the scores": [*SCORES, node("Gather", "scores picks")],
    "a softmax that is not attention": [*SCORES, node("Softmax", "scores", "p"), node("ReduceMax", "p one")],
    "attention on transposed scores": [*SCORES, node("Transpose", "scores", "large"), *ATTEND],
}


def model_of(nodes, rows, is_dynamic):
    constants = {name: array for name, array in CONSTANTS.items() if any(name in each.input for each in nodes)}
    return build(nodes, {"x": normal(rows, 2)}, constants, dynamic={"x": {0: "n"}} if is_dynamic else None)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_static_size_is_refused(device, name):
    with pytest.raises(TooLarge, match=r" node .*4,295,098,369 elements is too large"):
        anygpu.InferenceSession(model_of(GRAPHS[name], LONG, False), device).run(None, {"x": normal(LONG, 2)})


@pytest.mark.parametrize("name", list(GRAPHS)[:4])
def test_a_plan_for_a_smaller_size_does_not_serve_one_beyond_the_limit(device, name, monkeypatch):
    """Both sizes are in one shape bucket, so only the limit's own guard can tell them apart."""
    session = anygpu.InferenceSession(model_of(GRAPHS[name], 9, True), device)
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "run", stop)
        with pytest.raises((Planned, TooLarge), match=r"planned|for the device"):
            session.run(None, {"x": normal(40_000, 2)})
    with pytest.raises(TooLarge, match="kernels take at most"):
        session.run(None, {"x": normal(LONG, 2)})


def test_inside_an_operator_only_what_one_index_counts_is_limited():
    with planning(Context(Capabilities(), lambda key, count: 0)):
        square = computed((LONG, LONG), F32, lambda row, column: (row + column).to(F32))
        assert reduce(square, [1], SUM).shape == (LONG, 1)
        with pytest.raises(TooLarge):
            reduce(square, [0, 1], SUM)
        with pytest.raises(TooLarge):
            reshape(square, [LONG * LONG])


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_scores_that_stay_inside_attention_may_be_larger(device, is_dynamic, monkeypatch):
    """It would take a software driver minutes to run, so it is only planned."""
    if open_device(device).capabilities.bindings < 8:
        pytest.skip("with so few bindings, the scores are stored")
    model = model_of([*SCORES, node("Neg", "scores", "large"), *ATTEND], LONG, is_dynamic)
    monkeypatch.setattr(Plan, "run", stop)
    with pytest.raises(Planned):
        anygpu.InferenceSession(model, device, fallback=False).run(None, {"x": normal(LONG, 2)})


class Planned(BaseException):
    pass


def stop(*_, **__):
    raise Planned("planned")
