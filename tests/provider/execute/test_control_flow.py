"""If, Loop and Scan: their bodies run on the device, and the host waits only where data steers."""

import numpy as np
import onnx
import pytest
from support import assert_same, check, i64, normal, on_onnxruntime, waits_in_a_run

import anygpu
from anygpu.execute.fallbacks import FallbackWarning


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')


def rerun(session, model, feeds):
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


COUNTED = """
counted (int64 count, bool start, float[2, 4] x, float[n, 4] table) => (float[2, 4] last, float[?, 2, 4] rows) {
    last, rows = Loop(count, start, x) <body = body (int64 i, bool go, float[2, 4] state) => (bool on, next, row) {
        on = Identity(go)
        picked = Gather(table, i)
        next = Add(state, picked)
        row = Mul(next, x)
    }>
}"""


def counted_feeds(count, start=True):
    return {"count": np.array(count), "start": np.array(start), "x": normal(2, 4), "table": normal(40, 4, seed=1)}


def test_a_counted_loop_never_waits_and_compiles_nothing_for_more_turns(device, monkeypatch, unguarded_memory):
    model = parse(COUNTED)
    session = check(device, model, counted_feeds(7))
    compiled = session._engine.pipelines.compiled
    for count in (1, 2, 37):
        rerun(session, model, counted_feeds(count))
    assert session._engine.pipelines.compiled == compiled
    assert waits_in_a_run(session, counted_feeds(20), monkeypatch) == 0


@pytest.mark.parametrize("count, start", [(0, True), (-3, True), (5, False)])
def test_a_loop_of_no_turns(device, count, start):
    feeds = counted_feeds(count, start)
    last, rows = anygpu.InferenceSession(parse(COUNTED), device, fallback=False).run(None, feeds)
    assert_same([last, rows], [feeds["x"], np.zeros((0, 2, 4), np.float32)])


def test_a_bad_index_in_a_body_names_its_node(device):
    session = anygpu.InferenceSession(parse(COUNTED), device, fallback=False)
    with pytest.raises(anygpu.Error, match=r"Gather node .* out of range"):
        session.run(None, counted_feeds(45))
    rerun(session, parse(COUNTED), counted_feeds(3))


def test_a_condition_on_data_costs_one_wait_a_turn(device, monkeypatch, unguarded_memory):
    model = parse("""
    doubling (float[3] x, float limit) => (float[3] last, int64[?] turns) <bool yes = {1}> {
        last, turns = Loop("", yes, x) <body = body (int64 i, bool go, float[3] state) => (bool on, next, turn) {
            next = Add(state, state)
            size = ReduceL1<keepdims = 0>(next)
            on = Less(size, limit)
            turn = Identity(i)
        }>
    }""")
    feeds = {"x": np.float32([1, -1, 2]), "limit": np.array(100, np.float32)}
    assert waits_in_a_run(check(device, model, feeds), feeds, monkeypatch) == 5


def test_a_counter_steers_from_the_host_and_wraps_there(device, monkeypatch, unguarded_memory):
    model = parse("""
    random (float[2] x) => (int64 count, int32 seed, float[2] y)
    <bool yes = {1}, int64 zero = {0}, int64 one = {1}, int64 six = {6}, int32 first = {7}, int32 a = {1103515245}> {
        count, seed, y = Loop("", yes, zero, first, x) <
            body = body (int64 i, bool go, int64 n, int32 s, float[2] v) => (bool on, m, t, w) {
                m = Add(n, one)
                on = Less(m, six)
                t = Mul(s, a)
                w = Add(v, x)
            }>
    }""")
    feeds = {"x": normal(2)}
    assert waits_in_a_run(check(device, model, feeds), feeds, monkeypatch) == 0


def test_without_a_condition_the_bodys_own_is_ignored(device):
    """As the spec says. onnxruntime stops after one turn."""
    model = parse("""
    ignoring (float[2] x) => (float[2] y) <int64 three = {3}> {
        y = Loop(three, "", x) <body = body (int64 i, bool go, float[2] v) => (bool on, w) {
            on = Not(go)
            w = Add(v, x)
        }>
    }""")
    check(device, model, {"x": normal(2)}, reference=lambda _, feeds: [4 * feeds["x"]])


GROWING = """
growing (int64 count, float[2, 4] x) => (float[?, 4] y ROWS_OUT) <bool yes = {1}> {
    y ROWS = Loop(count, yes, x) <body = body (int64 i, bool go, float[?, 4] v) => (bool on, w ROW) {
        on = Identity(go)
        w = Concat<axis = 0>(v, x)
        row = Identity(v)
    }>
}"""


def test_state_that_grows_compiles_once(device):
    model = parse(GROWING.replace("ROWS_OUT", "").replace("ROWS", "").replace("ROW", ""))
    session = check(device, model, {"count": np.array(3), "x": normal(2, 4)})
    compiled = session._engine.pipelines.compiled
    rerun(session, model, {"count": np.array(7), "x": normal(2, 4)})
    assert session._engine.pipelines.compiled <= compiled + 1  # The first turn now knows that the axis changes.


def test_rows_that_change_shape_are_an_error(device):
    model = parse(GROWING.replace("ROWS_OUT", ", rows").replace("ROWS", ", rows").replace("ROW", ", row"))
    with pytest.raises(anygpu.Error, match=r"Loop node .* changes shape from \[2, 4\] to \[4, 4\]"):
        anygpu.InferenceSession(model, device, fallback=False).run(None, {"count": np.array(3), "x": normal(2, 4)})


def test_nested_loops_and_branches_read_values_from_every_level(device):
    model = parse("""
    nested (float[4] x, float[4] z) => (float[4] y, float[?, 4] rows) <int64 four = {4}, float zero = {0}> {
        scaled = Mul(z, z)
        y, rows = Loop(four, "", x) <body = outer (int64 i, bool go, float[4] a) => (bool on, b, row) {
            on = Identity(go)
            b = Loop(i, go, a) <body = inner (int64 j, bool again, float[4] c) => (bool more, float[4] d) {
                more = Identity(again)
                sum = ReduceSum<keepdims = 0>(c)
                positive = Greater(sum, zero)
                d = If(positive) <
                    then_branch = down () => (float[4] less) { less = Sub(c, scaled) },
                    else_branch = up () => (float[4] greater) { greater = Sub(scaled, a) }>
            }>
            row = Identity(a)
        }>
    }""")
    check(device, model, {"x": np.float32([1, 2, 3, 1]), "z": np.float32([1, 1, 2, 0])})


def test_branches_of_different_shapes(device):
    model = parse("""
    branching (float[n] x) => (y) <float zero = {0}> {
        sum = ReduceSum<keepdims = 0>(x)
        positive = Greater(sum, zero)
        chosen = If(positive) <
            then_branch = twice () => (float[?] long) { long = Concat<axis = 0>(x, x) },
            else_branch = where () => (float[?] short) {
                found = NonZero(x)
                flat = ReduceMax<keepdims = 0>(found, first)
                short = Gather(x, flat)
            }>
        y = Neg(chosen)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(i64(0), "first"))
    session = check(device, model, {"x": np.float32([-1, 0, -2, 0, 1])})
    for x in ([1, 2, 0], [0, -1, 0, -5, -6, 0], [3, 4, 5, 6]):
        rerun(session, model, {"x": np.float32(x)})


def test_a_cpu_node_inside_a_body_is_reported(device):
    model = parse("""
    texts (float[3] x) => (float[3] y, float[?, 3] rows) <int64 three = {3}> {
        y, rows = Loop(three, "", x) <body = body (int64 i, bool go, float[3] v) => (bool on, w, row) {
            on = Identity(go)
            doubled = Add(v, v)
            text = Cast<to = 8>(doubled)
            row = Cast<to = 1>(text)
            w = Add(row, x)
        }>
    }""")
    with pytest.raises(anygpu.Error, match="Cast node"):
        anygpu.InferenceSession(model, device, fallback=False)
    with pytest.warns(FallbackWarning):
        session = anygpu.InferenceSession(model, device)
    rerun(session, model, {"x": np.float32([1, 2, -3])})
    assert [each.op_type for each in session.cpu_nodes] == ["Cast", "Cast"]


SCAN = """
scanning (float[2, 3] x, float[2, n, 3] a, float[m, 3] b) => (float[2, 3] last, sums, echo) {
    last, sums, echo = Scan(x, a, b) <
        num_scan_inputs = 2, scan_input_axes = [-2, 0], scan_input_directions = [0, 1],
        scan_output_axes = [-1, 0], scan_output_directions = [1, 0],
        body = body (float[2, 3] s, float[2, 3] p, float[3] q) => (float[2, 3] t, float[2, 3] u, float[3] r) {
            product = Mul(p, q)
            t = Add(s, product)
            u = Sub(t, x)
            r = Identity(q)
        }>
}"""


def scan_feeds(length, other=None):
    return {"x": normal(2, 3), "a": normal(2, length, 3, seed=1), "b": normal(other or length, 3, seed=2)}


def test_scan_along_any_axis_in_either_direction(device, monkeypatch, unguarded_memory):
    model = parse(SCAN)
    session = check(device, model, scan_feeds(5))
    rerun(session, model, scan_feeds(11))
    assert waits_in_a_run(session, scan_feeds(11), monkeypatch) == 0
    assert [each.shape for each in session.run(None, scan_feeds(0))] == [(2, 3), (2, 3, 0), (0, 3)]
    with pytest.raises(anygpu.Error, match=r"Scan node .* differ in length: \[5, 4\]"):
        session.run(None, scan_feeds(5, 4))
