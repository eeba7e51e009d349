"""Faults and load, through the plugin: a clear error, no wrong result, a way to go on, and flat memory."""

import gc
import itertools
import weakref

import numpy as np
import pytest
from onnxruntime import OrtValue
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from plugin_support import ON_CPU, newest_partitions, on_device, place_of, plugin_session, run_bound, through_cpu
from support import assert_same, build, node, normal
from test_faults import CALLS, MODEL, Failed, break_calls, expected, feeds_of, is_right
from test_load import allocations, hasty_threads, unchecked  # noqa: F401

import anygpu
from anygpu.device import discovery
from anygpu.plugin import allocators

BAD = {"i": np.array([0, 99, 0])}
FAULT = r"anygpu: Gather node 'lookup'.*index"


@pytest.fixture
def own_device(device, monkeypatch):
    """A device that the test may break."""
    anygpu.register()
    monkeypatch.setattr(discovery, "_opened", {})
    opened = discovery.open_device(device)
    monkeypatch.setattr(allocators.by_device[opened.info], "_memory", None)
    return opened


def lookup(columns, *after):
    """A model that takes three rows of x, and its feeds."""
    feeds = {"x": normal(5, columns), "i": np.array([4, 0, 2])}
    return build([node("Gather", "x i", name="lookup"), *after], feeds), feeds


@pytest.mark.parametrize("columns", [4, 20_000, 100_000])
def test_a_failure_at_every_call(device, own_device, columns):
    """Allocating, compiling, recording and submitting fail, for each way in which data goes up and comes down."""
    (model, feeds), seen = lookup(columns), set()
    for position in itertools.count():
        session = plugin_session(model, device)
        newest_partitions()[0].model.engine.memory.trim()
        with pytest.MonkeyPatch.context() as patch:
            failed = break_calls(patch, own_device, range(position - ("compile" in seen), 1000))
            try:
                assert_same(session.run(None, feeds), [feeds["x"][[4, 0, 2]]])
            except Fail as error:
                assert "anygpu: injected" in str(error)
        seen.update(failed)
        if "compile" in seen:  # From here on the kernel is compiled, so there is one call less.
            assert_same(session.run(None, feeds | {"x": -feeds["x"]}), [-feeds["x"][[4, 0, 2]]])
        if not failed:
            break
    assert seen == set(CALLS)


@pytest.mark.parametrize("columns", [4, 20_000])
def test_a_lost_device_gives_no_result_and_is_opened_again(device, own_device, monkeypatch, columns):
    model, feeds = lookup(columns)
    session, answer = plugin_session(model, device), feeds["x"][[4, 0, 2]]
    source, target = on_device(device, feeds["x"]), on_device(device, answer * 0)
    for _ in range(2):
        run_bound(session, source, target, i=feeds["i"])
        assert_same(session.run(None, feeds), [answer])
    enqueue = own_device._enqueue
    monkeypatch.setattr(own_device, "_enqueue", lambda *arguments: Failed(enqueue(*arguments)))
    for attempt in [lambda: session.run(None, feeds)] * 2 + [target.numpy]:
        with pytest.raises(Exception, match=r"the device was lost.*a new session opens it again"):
            attempt()
    fresh = plugin_session(model, device)
    assert_same(fresh.run(None, feeds), [answer])
    with pytest.raises(RuntimeError, match="the device was lost"):
        run_bound(fresh, source, target, i=feeds["i"])
    source.update_inplace(-feeds["x"])
    run_bound(fresh, source, target, i=feeds["i"])
    assert_same([target.numpy()], [-answer])


@pytest.mark.parametrize("columns", [4, 20_000])
def test_a_bad_index_fails_the_run_that_meets_it(device, columns):
    model, feeds = lookup(columns)
    session, answer = plugin_session(model, device), feeds["x"][[4, 0, 2]]
    for _ in range(2):  # From the second run on, a small result comes with the run.
        with pytest.raises(Fail, match=FAULT):
            session.run(None, feeds | BAD)
        assert_same(session.run(None, feeds), [answer])
    for target in on_device(device, answer), OrtValue.ortvalue_from_numpy(answer.copy()):
        with pytest.raises(RuntimeError, match=FAULT):
            run_bound(session, on_device(device, -feeds["x"]), target, **BAD)
        assert_same([target.numpy()], [answer])
    unwritten = OrtValue.ortvalue_from_shape_and_type(answer.shape, np.float32, *place_of(device))
    with pytest.raises(RuntimeError, match=FAULT):
        run_bound(session, on_device(device, feeds["x"]), unwritten, **BAD)


@pytest.mark.filterwarnings("ignore::anygpu.execute.fallbacks.FallbackWarning")
def test_a_bad_index_is_not_lost_on_its_way_out(device):
    """It leaves through a node on the CPU, through a later group, or beside an output that needs no kernel."""
    for after, left in (
        (through_cpu("y", "z"), ON_CPU),
        ([node("Neg", "x", "n"), *through_cpu("n", "e"), node("Concat", "y e", "z", axis=0)], ON_CPU),
        ([node("Shape", "y", "z"), node("Abs", "y", "a")], []),
    ):
        model, feeds = lookup(4, *after)
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "columns"
        session = plugin_session(model, device, left)
        for _ in range(2):
            with pytest.raises(Fail, match=FAULT):
                session.run(["z"], feeds | BAD)
            session.run(["z"], feeds)


def test_a_fault_reaches_only_the_thread_that_met_it(device, hasty_threads):  # noqa: F811
    session = plugin_session(MODEL, device)
    source = on_device(device, feeds_of(0)["x"])

    def work(thread):
        target = on_device(device, normal(3, 37))
        for turn in range(16):
            if turn % 8 == thread:
                with pytest.raises(Fail, match="Gather node"):
                    session.run(None, feeds_of(turn) | BAD)
            is_right(session, turn, 3 + (thread + turn) % 13)
            run_bound(session, source, target, i=feeds_of(turn)["i"])
            assert_same([target.numpy()], expected(feeds_of(0) | {"i": feeds_of(turn)["i"]}))

    list(hasty_threads.map(work, range(8)))


def test_memory_is_flat_while_shapes_change_and_runs_fail(device, allocations):  # noqa: F811
    feeds, counts = lookup(4)[1], []
    session = plugin_session(build([node("Gather", "x i")], feeds, dynamic={"x": {1: "columns"}}), device)
    for _ in range(3):
        for columns in range(5000, 16_000, 1000):
            session.run(None, feeds | {"x": np.ones((5, columns), np.float32)})
            with pytest.raises(Fail, match="Gather node"):
                session.run(None, {"x": np.ones((5, columns), np.float32)} | BAD)
        counts.append([each.now for each in allocations] + [len(allocators.blocks), len(allocators.host_blocks)])
    assert counts[1] == counts[2]


def test_memory_limit_counts_inputs_and_leaves_the_session_usable(device, allocations):  # noqa: F811
    model = build([node("Neg", "x")], {"x": normal(4)}, dynamic={"x": {0: "n"}})
    session = plugin_session(model, device, memory_limit=8 << 20)
    for count in (100, 500_000, 300_000, 700_000, 20_000):
        with pytest.raises(Fail, match="memory_limit of 8,388,608 bytes"):
            session.run(None, {"x": np.ones(1_200_000, np.float32)})
        assert_same(session.run(None, {"x": (x := normal(count))}), [-x])
        assert 0 < allocations[0].now <= 8 << 20


def test_memory_goes_with_the_session(device, allocations, monkeypatch):  # noqa: F811
    monkeypatch.setattr("anygpu.execute.leftovers.MOST_UNCOLLECTED", 1 << 20)
    feeds, weight = {"x": normal(2, 1)}, normal(1, 300_000)
    session = plugin_session(build([node("Add", "x w")], feeds, {"w": weight}), device)
    assert_same(session.run(None, feeds), [feeds["x"] + weight])
    on_host = weakref.ref(newest_partitions()[0].model.loader.buffers["weight 0"])
    assert on_host() is not None and allocations[0].now >= weight.nbytes and not gc.isenabled()
    del session
    assert on_host() is None
    assert [each.now for each in allocations] == [0, 0]
