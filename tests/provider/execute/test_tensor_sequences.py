"""Sequences of tensors: removed where the graph shows their structure, and otherwise lists of device tensors."""

import numpy as np
import pytest
from plugin_support import plugin_session
from support import assert_same, check, i64, kernels_of, normal, on_onnxruntime, waits_in_a_run
from text_models import parsed

import anygpu

REPEAT_INTERLEAVE = """
repeating (float[n, 2] x, int64[n, 2] counts) => (float[?, 2] y) <bool yes = {1}> {
    doubled = Add(x, x)
    rows = SplitToSequence(doubled)
    empty = SequenceEmpty()
    n = SequenceLength(rows)
    pieces = Loop(n, yes, empty) <body = body (int64 i, bool go, seq(float[?, 2]) s) => (bool on, seq(float[?, 2]) t) {
        on = Identity(go)
        row = SequenceAt(rows, i)
        count = Gather(counts, i)
        piece = Expand(row, count)
        t = SequenceInsert(s, piece)
    }>
    joined = ConcatFromSequence<axis = 0>(pieces)
    y = Relu(joined)
}"""


def repeats(*counts):
    return {"x": normal(len(counts), 2), "counts": i64(*([count, 1] for count in counts))}


def flat(outputs):
    """Each sequence as its length and its tensors."""
    return [x for each in outputs for x in ([i64(len(each)), *each] if isinstance(each, list) else [each])]


def test_a_loop_builds_a_sequence(device):
    model = parsed(REPEAT_INTERLEAVE)
    session = check(device, model, repeats(2, 0, 3, 4, 2))
    compiled = session._engine.pipelines.compiled
    for feeds in repeats(4, 2, 3), repeats(0, 0):
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
        assert session._engine.pipelines.compiled == compiled or not feeds["counts"][0, 0]


def test_a_warm_session_needs_no_compiler(device, shared_executables):
    model, feeds = parsed(REPEAT_INTERLEAVE), repeats(2, 0, 3, 4, 2)
    check(device, model, feeds)
    assert check(device, model, feeds)._model.loader.compiler is None


def test_through_the_plugin(device):
    model, feeds = parsed(REPEAT_INTERLEAVE), repeats(2, 0, 3, 4, 2)
    assert_same(plugin_session(model, device).run(None, feeds), on_onnxruntime(model, feeds))


def test_mapping_and_stacking_never_wait(device, monkeypatch, unguarded_memory):
    model = parsed("""
    mapping (float[2, 7] x, float[2, 1] shift) => (float[2, ?, 1] y, float[2, 7] z) <int64 three = {3}> {
        negated = Neg(x)
        columns = SplitToSequence<axis = -1>(negated)
        mapped = SequenceMap(columns, shift) <body = body (float[2, 1] a, float[2, 1] b) => (float[2, 1] c) {
            c = Add(a, b)
        }>
        y = ConcatFromSequence<axis = -2, new_axis = 1>(mapped)
        uneven = SplitToSequence<axis = 1>(negated, three)
        z = ConcatFromSequence<axis = 1>(uneven)
    }""")
    feeds = {"x": normal(2, 7), "shift": normal(2, 1, seed=1)}
    assert waits_in_a_run(check(device, model, feeds), feeds, monkeypatch) == 0


def test_a_sequence_of_known_structure_costs_no_kernel(device):
    model = parsed("""
    static (float[n, 7] x, int64 at) => (float[?, ?, 3] y, int64 count)
    <int64[3] lengths = {3, 1, 3}, int64 three = {3}, int64 zero = {0}, int64 one = {1}, int64 last = {-1}> {
        listed = SplitToSequence<axis = 1>(x, lengths)
        equal = SplitToSequence<axis = 1>(x, three)
        columns = SplitToSequence<axis = 1>(x)
        a = SequenceAt(listed, last)
        b = SequenceAt(equal, one)
        short = SequenceAt(equal, last)
        chosen = SequenceAt(columns, at)
        scale = Add(short, chosen)
        c = Mul(a, scale)
        two = SequenceConstruct(a, scale)
        more = SequenceInsert(two, b, last)
        fewer = SequenceErase(more)
        all = SequenceInsert(fewer, c, zero)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
        first = SequenceLength(all)
        second = SequenceLength(equal)
        count = Mul(first, second)
    }""")
    session = check(device, model, {"x": normal(2, 7), "at": np.array(-3)})
    assert not session._model.has_steps
    assert len(kernels_of(session)) == 1


EDITING = """
editing (seq(float[?]) given, float[3] x, int64 at, bool erase) => (seq(float[?]) edited, float[?] item, int64 count) {
    negated = Neg(x)
    longer = SequenceInsert(given, negated, at)
    edited = If(erase) <
        then_branch = yes () => (seq(float[?]) shorter) { shorter = SequenceErase(longer) },
        else_branch = no () => (seq(float[?]) same) { same = Identity(longer) }
    >
    item = SequenceAt(longer, at)
    count = SequenceLength(edited)
}"""


def edits(given, at=0, erase=False):
    return {"given": given, "x": normal(3), "at": np.array(at), "erase": np.array(erase)}


def test_sequences_as_inputs_and_outputs(device):
    model, given = parsed(EDITING), [normal(2), normal(5)]
    session = anygpu.InferenceSession(model, device, fallback=False)
    for feeds in edits(given, -1), edits(given, 2, True), edits([]), edits([], 0, True):
        assert_same(flat(session.run(None, feeds)), flat(on_onnxruntime(model, feeds)))
    assert len(given) == 2
    assert not np.shares_memory(session.run(None, edits(given))[0][1], given[0])
    edited, *_ = session.run_on_device(None, edits([session.upload(given[0]), given[1]]))
    assert_same([tensor.numpy() for tensor in edited], on_onnxruntime(model, edits(given))[0])


@pytest.mark.parametrize(
    "feeds, message",
    [
        (edits([normal(2)], 2), "SequenceInsert node .*: position 2 is out of range for a sequence of 1 tensors"),
        (edits([normal(2)], -2), "SequenceInsert node .*: position -2 is out of range"),
        (edits(normal(2)), "'given' must be a list of arrays"),
        (edits([i64(1)]), "'given' must have the type float32"),
    ],
)
def test_bad_inputs_are_named(device, feeds, message):
    with pytest.raises(anygpu.Error, match=message):
        anygpu.InferenceSession(parsed(EDITING), device, fallback=False).run(None, feeds)


def test_what_cannot_be_split_or_joined_is_named(device):
    model = parsed("""
    both (seq(float[?, ?]) given, int64[2] lengths) => (seq(float[?, ?]) pieces) {
        joined = ConcatFromSequence<axis = 0>(given)
        pieces = SplitToSequence(joined, lengths)
    }""")
    session = anygpu.InferenceSession(model, device, fallback=False)
    for given, message in [
        ([], "its sequence is empty"),
        ([normal(1, 2), normal(1, 3)], r"cannot join \[1, 2\] and \[1, 3\]"),
        ([normal(4, 2)], r"cannot split 4 elements into pieces of lengths \[3, 0\]"),
    ]:
        with pytest.raises(anygpu.Error, match=message):
            session.run(None, {"given": given, "lengths": i64(3, 0)})
    feeds = {"given": [normal(3, 2)], "lengths": i64(3, 0)}
    assert_same(flat(session.run(None, feeds)), flat(on_onnxruntime(model, feeds)))
