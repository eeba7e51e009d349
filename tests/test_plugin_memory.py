"""The plugin's tensors: where they live, what is copied, and that all is given back."""

import gc
import itertools

import numpy as np
import onnxruntime
import pytest
from onnxruntime import OrtValue
from plugin_support import plugin_session
from support import assert_same, build, node, normal

import anygpu
from anygpu.plugin import memory, provider
from anygpu.runtimes import open_device

SMALL, LARGE = (3, 4), (600, 500)


def halving(shape):
    return build([node("Mul", "x half")], {"x": normal(*shape)}, {"half": np.float32(0.5)})


def ep_device(device):
    anygpu.register()
    wanted = open_device(device).info.id
    return next(each for each in onnxruntime.get_ep_devices() if each.ep_metadata.get("device") == wanted)


def on_device(device, array):
    info = ep_device(device).memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)
    return OrtValue.ortvalue_from_numpy(array, "gpu", info.device_id, info.device_vendor_id)


def run_bound(session, source, target):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", target)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()


@pytest.fixture
def submissions(device, monkeypatch):
    """The uploads and the downloads of each submission."""
    opened, seen = open_device(device), []
    enqueue = opened._enqueue

    def watch(uploads, recording, parameters, downloads):
        seen.append((uploads, downloads))
        return enqueue(uploads, recording, parameters, downloads)

    monkeypatch.setattr(opened, "_enqueue", watch)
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


def test_a_small_run_is_one_submission(device, submissions):
    session, x = plugin_session(halving(SMALL), device), normal(*SMALL)
    session.run(None, {"x": x})
    submissions.clear()
    assert_same(session.run(None, {"x": x + 1}), [(x + 1) / 2])
    assert len(submissions) == 1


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


def test_results_beyond_the_cap_on_pinned_memory(device, monkeypatch):
    session, x = plugin_session(halving(LARGE), device), normal(*LARGE)
    monkeypatch.setattr(memory, "MOST_LENT", 3 * x.nbytes)
    results = [session.run(None, {"x": x + turn})[0] for turn in range(5)]
    assert_same(results, [(x + turn) / 2 for turn in range(5)])
    assert 0 < len(memory.by_device[open_device(device).info].pinned) < 4


def test_a_run_may_ask_to_shrink_the_cpu_arena(device):
    session, x, options = plugin_session(halving(LARGE), device), normal(*LARGE), onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert_same(session.run(None, {"x": x}, options), [x / 2])


def test_a_failed_allocation_is_an_error(device, monkeypatch):
    session = plugin_session(halving(SMALL), device)
    monkeypatch.setattr(memory, "_new_plain", lambda struct, size: 0)
    with pytest.raises(Exception, match="alloc"):
        session.run(None, {"x": normal(*SMALL)})


def test_everything_is_given_back(device):
    def counts():
        gc.collect()
        pinned = [allocators.pinned for allocators in memory.by_device.values()]
        return list(map(len, [memory._blocks, memory._host_blocks, provider._providers, provider._partitions, *pinned]))

    anygpu.register()
    before = counts()
    for shape in (SMALL, LARGE):
        session = plugin_session(halving(shape), device)
        results = [session.run(None, {"x": normal(*shape)}) for _ in range(3)]
        assert counts() != before
    del session, results
    assert counts() == before
