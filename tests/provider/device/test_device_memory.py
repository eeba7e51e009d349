"""Vulkan's count of allocations, and uploads to memory that the device shares with the host."""

import weakref

import numpy as np
import onnx
import pytest
from allocations import Allocations
from hypothesis import given
from hypothesis import strategies as st
from plugin_support import on_device, plugin_session
from support import assert_same, build, check, node, normal, single
from test_drivers import on_vulkan
from test_weak_devices import run_python

import anygpu
from anygpu.device import discovery
from anygpu.device.interface import Fence
from anygpu.device.transfers import SMALLEST_LENT, memory_of
from anygpu.execute import host_copies
from anygpu_graph.weights.buffers import Buffers

ALLOWED, KEPT = 48, 200


@pytest.fixture
def opened(device, monkeypatch, unguarded_memory):
    """A device of the test's own, with few allocations."""
    monkeypatch.setattr(discovery, "_opened", {})
    monkeypatch.setenv("ANYGPU_LIMITS", f"allocations={ALLOWED}")
    return discovery.open_device(device)


@pytest.fixture
def unified(opened):
    if not opened.has_unified_memory:
        pytest.skip("the device has memory of its own")
    return opened


def negation():
    return single("Neg", normal(SMALLEST_LENT // 4))


@on_vulkan
def test_kept_arrays_and_tensors_share_allocations(device, opened):
    model, feeds = negation()
    session, x = check(device, model, feeds), feeds["x0"]
    arrays = [session.run(None, {"x0": x + n})[0] for n in range(KEPT)]
    tensors = [session.run_on_device(None, {"x0": x + n})[0] for n in range(KEPT)]
    assert len(opened._allocator.allocations) <= opened._allocator.most == ALLOWED
    for n in range(KEPT):
        np.testing.assert_array_equal(arrays[n], -(x + n))
        np.testing.assert_array_equal(tensors[n].numpy(), -(x + n))


def keep_the_plugins_results(device):
    model, feeds = negation()
    session, x, kept = plugin_session(model, device), feeds["x0"], []

    for n in range(KEPT):
        binding = session.io_binding()
        binding.bind_cpu_input("x0", x + n)
        binding.bind_ortvalue_output("y", on_device(device, np.zeros_like(x)))
        session.run_with_iobinding(binding)
        kept.append((session.run(None, {"x0": x + n})[0], binding.get_outputs()[0]))
    for n, (array, value) in enumerate(kept):
        assert_same([array, value.numpy()], [-(x + n)] * 2)
    allocator = discovery.open_device(device)._allocator
    assert 0 < len(allocator.allocations) <= allocator.most == ALLOWED


@on_vulkan
def test_the_plugins_kept_results_share_allocations(device):
    """In a process of its own, since the plugin holds on to the device that it first opened."""
    script = f"import test_device_memory as tests; tests.keep_the_plugins_results({device!r})"
    run_python("-c", script, ANYGPU_LIMITS=f"allocations={ALLOWED}", ANYGPU_CHECK_MEMORY="0")


@on_vulkan
def test_a_block_goes_with_its_last_buffer(opened):
    allocations = opened._allocator.allocations
    before = len(allocations)
    buffers = [opened.allocate(size) for size in [4096, 300_000] * 50]
    assert before < len(allocations) < before + 12
    del buffers[1:]
    assert len(allocations) == before + 1
    buffers.clear()
    assert len(allocations) == before


@on_vulkan
def test_the_driver_is_never_asked_for_more_than_it_allows(device, opened):
    model, feeds = negation()
    session, held = check(device, model, feeds), []
    opened.limit_allocations(len(opened._allocator.allocations) + 2)
    with pytest.raises(anygpu.Error, match="allocations at once"):
        held += (session.upload(normal(200_000)) for _ in range(100))
    held.clear()
    assert_same(session.run(None, feeds), [-feeds["x0"]])


@given(st.lists(st.tuples(st.integers(1, 300), st.sampled_from([1, 16, 64]), st.booleans()), min_size=40))
def test_ranges_never_overlap_and_merge_again(steps):
    free_list = pytest.importorskip("anygpu.device.vulkan.suballocation").FreeList(2000)
    taken, used = [], np.zeros(2000, bool)
    for size, alignment, gives_back in steps:
        if gives_back and taken:
            offset, length = taken.pop(size % len(taken))
            free_list.give_back(offset, length)
            used[offset : offset + length] = False
        elif (offset := free_list.take(size, alignment)) is not None:
            assert offset % alignment == 0 and offset + size <= 2000 and not used[offset : offset + size].any()
            used[offset : offset + size] = True
            taken.append((offset, size))
    for each in taken:
        free_list.give_back(*each)
    assert free_list.take(2000, 1) == 0


def test_weights_and_inputs_are_not_staged_in_unified_memory(device, unified, monkeypatch):
    monkeypatch.setattr(unified, "allocate_pinned", pinned := Allocations(unified, "allocate_pinned"))
    feeds = {"x": normal(100_000)}
    model = build([node("Mul", "x w", "z"), node("ReduceMax", "z")], feeds, {"w": normal(100_000, seed=1)})
    check(device, model, feeds)
    assert 0 < pinned.peak < feeds["x"].nbytes / 4


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_are_not_held_twice_in_unified_memory(device, unified, monkeypatch, tmp_path, is_external):
    """A later plan still gets the weights, though the model's file is gone."""
    monkeypatch.setattr(host_copies, "SMALLEST_PAGED_OUT", 4096)
    feeds, weight, path = {"x": normal(1, 64)}, normal(64, 64), tmp_path / "model.onnx"
    model = build([node("MatMul", "x w")], feeds, {"w": weight}, dynamic={"x": {0: "n"}})
    onnx.save(model, path, save_as_external_data=is_external, location="weights")
    session = anygpu.InferenceSession(path, device, fallback=False)
    in_memory = weakref.ref(session._file.data)
    path.unlink()
    assert_same(session.run(None, feeds), [feeds["x"] @ weight])
    host_copies._writer.submit(int).result()
    assert is_external or in_memory() is None
    assert_same(session.run(None, {"x": (x := normal(40, 64))}), [x @ weight])


def test_a_view_of_a_buffer_that_has_moved_still_refers_to_it():
    """Otherwise its values would be stored in an executable that another model's weights may meet."""
    buffers, old = Buffers(), np.zeros(100, np.uint8)
    buffers.add("weights", old)
    view = old[10:30]
    buffers.move("weights", old.copy())
    del old
    assert buffers.locate(view) == buffers.locate(buffers["weights"][10:30]) == ("weights", 10, 20)
    assert buffers.locate(view.copy()) is None


class Unfinished(Fence):
    """Work that is in flight until somebody waits for it."""

    def __init__(self, real):
        self.real, self.was_awaited = real, False

    def is_done(self):
        return self.was_awaited

    def wait(self):
        self.real.wait()
        self.was_awaited = True


def test_an_upload_never_overtakes_work_in_flight(device, unified, monkeypatch):
    """Each run's input buffer is the one that the run before it is still reading."""
    model, feeds = single("Neg", normal(100_000))
    session, x, written = check(device, model, feeds), feeds["x0"], []
    enqueue, write = unified._enqueue, unified._write
    monkeypatch.setattr(unified, "_enqueue", lambda *given: Unfinished(enqueue(*given)))
    monkeypatch.setattr(unified, "_write", lambda where, array: written.append(array[0]) or write(where, array))
    results = [session.run_on_device(None, {"x0": x + n})[0] for n in range(5)]
    assert written == [x[0]]
    assert_same([each.numpy() for each in results], [-(x + n) for n in range(5)])


def test_a_strided_array_is_uploaded_densely(unified):
    strided = normal(400, 500).T[::2]
    np.testing.assert_array_equal(memory_of(unified).upload(strided).numpy(), strided)


def test_the_switch_stages_uploads(device, monkeypatch):
    monkeypatch.setenv("ANYGPU_LIMITS", "unified_memory")
    assert not discovery.open_device(device).has_unified_memory
    check(device, *negation())
