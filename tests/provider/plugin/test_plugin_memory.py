"""The plugin's tensors: where they live, what is copied, and that all is given back."""

import gc
import itertools

import numpy as np
import onnxruntime
import pytest
from onnxruntime import OrtValue
from plugin_support import ep_device, newest_partitions, on_device, plugin_session, run_bound
from support import assert_same, build, node, normal

import anygpu
from anygpu.device import transfers
from anygpu.device.discovery import open_device
from anygpu.plugin import allocators, provider

SMALL, LARGE, HUGE = (3, 4), (600, 500), (900, 500)  # A huge one goes up in pieces.


def halving(shape):
    return build([node("Mul", "x half")], {"x": normal(*shape)}, {"half": np.float32(0.5)})


@pytest.fixture
def submissions(device, monkeypatch, unguarded_memory):
    """The uploads and the downloads of each submission."""
    opened, seen = open_device(device), []
    enqueue = opened._enqueue

    def watch(uploads, recording, parameters, downloads):
        seen.append((uploads, downloads))
        return enqueue(uploads, recording, parameters, downloads)

    monkeypatch.setattr(opened, "_enqueue", watch)
    monkeypatch.setattr(opened, "has_unified_memory", False)  # Or uploads would be written in place, unseen.
    return seen


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_bound_runs_copy_nothing(device, shape, submissions):
    session, x = plugin_session(halving(shape), device), normal(*shape)
    values = [on_device(device, x), on_device(device, np.zeros_like(x))]
    run_bound(session, *values)
    submissions.clear()
    for turn in range(1, 6):
        run_bound(session, values[turn % 2], values[1 - turn % 2])
    assert submissions == [([], [])] * 5
    session.io_binding().synchronize_outputs()
    np.testing.assert_array_equal(values[0].numpy(), x / 64)


def test_a_bound_input_stays_on_the_device_and_can_be_updated(device, submissions):
    session, x = plugin_session(halving(SMALL), device), normal(*SMALL)
    source, target = on_device(device, x), on_device(device, np.zeros_like(x))
    for _ in range(3):
        run_bound(session, source, target)
    assert submissions[-1] == ([], [])
    source.update_inplace(x + 1)
    run_bound(session, source, source)
    np.testing.assert_array_equal(source.numpy(), (x + 1) / 2)
    np.testing.assert_array_equal(target.numpy(), x / 2)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_binding_memory_of_every_kind(device, shape):
    session, x = plugin_session(halving(shape), device), normal(*shape)
    pinned = ep_device(device).memory_info(onnxruntime.OrtDeviceMemoryType.HOST_ACCESSIBLE)
    in_pinned = OrtValue.ortvalue_from_shape_and_type(shape, np.float32, memory_info=pinned)
    elsewhere = on_device(anygpu.devices()[-1].id, x)
    values = [OrtValue.ortvalue_from_numpy(x), in_pinned, elsewhere, on_device(device, x)]
    values.append(OrtValue.ortvalue_from_numpy(np.zeros_like(x)))
    for turn, pair in enumerate(itertools.pairwise(values), 1):
        run_bound(session, *pair)
        np.testing.assert_array_equal(pair[1].numpy(), x / 2**turn)


@pytest.mark.parametrize(("rows", "columns", "count"), [(3, 4, 1), (3, 30_000, 1), (30_000, 4, 2), (3, 150_000, 2)])
def test_a_run_waits_once_and_after_its_group_has_returned(device, submissions, monkeypatch, rows, columns, count):
    """Only a large result, whose place is not known in time, and a huge input get submissions of their own."""
    feeds = {"x": normal(rows, columns), "i": np.array([2, 0])}
    session = plugin_session(build([node("Gather", "x i", axis=1)], feeds), device)
    session.run(None, feeds)
    submissions.clear()
    opened, (partition,), events = open_device(device), newest_partitions(), []
    wait, compute = opened.wait, partition.compute
    monkeypatch.setattr(opened, "wait", lambda ticket: events.append("wait") or wait(ticket))
    monkeypatch.setattr(partition, "compute", lambda context: compute(context) or events.append("computed"))
    assert_same(session.run(None, feeds | {"x": -feeds["x"]}), [-feeds["x"][:, [2, 0]]])
    assert (len(submissions), events) == (count, ["computed", "wait"])


def test_an_input_is_copied_once_on_the_host(device, submissions, monkeypatch):
    session, x, staged = plugin_session(halving(LARGE), device), normal(*LARGE), []
    stage = transfers.DeviceMemory.stage
    monkeypatch.setattr(transfers.DeviceMemory, "stage", lambda *given: staged.append(stage(*given)) or staged[-1])
    assert_same(session.run(None, {"x": x}), [x / 2])
    (copy,) = [copy for uploads, _ in submissions for copy in uploads if copy.range.size == x.nbytes]
    assert np.shares_memory(copy.pinned.array, staged[0])


@pytest.mark.parametrize("shape", [SMALL, LARGE, HUGE])
def test_an_array_is_read_when_it_is_bound_and_then_stays_on_the_device(device, shape, submissions):
    session, x = plugin_session(halving(shape), device), normal(*shape)
    binding, given = session.io_binding(), x.copy()
    binding.bind_cpu_input("x", given)
    binding.bind_output("y")
    given[...] = 0
    for _ in range(3):
        submissions.clear()
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [x / 2])
    assert not any(uploads for uploads, _ in submissions)


def test_a_large_result_is_where_the_device_wrote_it_and_is_never_overwritten(device, submissions):
    session, x = plugin_session(halving(LARGE), device), normal(*LARGE)
    (first,) = session.run(None, {"x": x})
    (copy,) = [copy for _, downloads in submissions for copy in downloads]
    assert first.ctypes.data == copy.pinned.array.ctypes.data
    submissions.clear()
    del copy
    for _ in range(3):
        session.run(None, {"x": -x})
    del session
    gc.collect()
    np.testing.assert_array_equal(first, x / 2)


def test_results_beyond_the_cap_on_pinned_memory(device, monkeypatch, unguarded_memory):
    session, x = plugin_session(halving(LARGE), device), normal(*LARGE)
    monkeypatch.setattr(transfers, "MOST_LENT", 3 * x.nbytes)
    results = [session.run(None, {"x": x + turn})[0] for turn in range(5)]
    assert_same(results, [(x + turn) / 2 for turn in range(5)])
    assert 0 < sum(allocators.host_blocks[result.ctypes.data][0] is not None for result in results) < 4


def test_a_tensor_of_our_own_session_is_never_taken_for_an_array(device):
    with pytest.raises(anygpu.Error, match="call its numpy"):
        np.asarray(anygpu.InferenceSession(halving(SMALL), device).upload(normal(*SMALL)))


def test_a_run_may_ask_to_shrink_the_cpu_arena(device):
    session, x, options = plugin_session(halving(LARGE), device), normal(*LARGE), onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert_same(session.run(None, {"x": x}, options), [x / 2])


def test_a_failed_allocation_is_an_error(device, monkeypatch):
    session = plugin_session(halving(SMALL), device)
    monkeypatch.setattr(allocators, "_new_plain", lambda struct, size: 0)
    with pytest.raises(Exception, match="alloc"):
        session.run(None, {"x": normal(*SMALL)})


def test_everything_is_given_back(device):
    def counts():
        gc.collect()
        return list(map(len, [allocators.blocks, allocators.host_blocks, provider._providers, provider._partitions]))

    anygpu.register()
    before = counts()
    for shape in (SMALL, LARGE):
        session = plugin_session(halving(shape), device)
        results = [session.run(None, {"x": normal(*shape)}) for _ in range(3)]
        assert counts() != before
    del session, results
    assert counts() == before
