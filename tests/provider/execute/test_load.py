"""Threads and many sessions give the serial results, and memory comes back. scripts/soak_load.py runs longer."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from allocations import Allocations
from support import build, check, node, normal, plans_of, single
from test_faults import MODEL, expected, feeds_of

import anygpu
from anygpu.device import discovery
from anygpu.device.transfers import memory_of
from anygpu.execute import plan, variants

THREADS = 8


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.delenv("ANYGPU_CHECK_MEMORY", raising=False)


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(THREADS) as threads:
        yield threads
    sys.setswitchinterval(interval)


@pytest.fixture
def allocations(device, monkeypatch):
    """Device and pinned memory, with the cycle collector off."""
    opened = discovery.open_device(device)
    gc.collect()
    memory_of(opened).trim()
    counters = [Allocations(opened, method) for method in ("allocate", "allocate_pinned")]
    monkeypatch.setattr(opened, "allocate", counters[0])
    monkeypatch.setattr(opened, "allocate_pinned", counters[1])
    gc.disable()
    yield counters
    gc.enable()


@pytest.mark.parametrize("sessions", [1, 4])
def test_threads_give_the_serial_bits(device, hasty_threads, monkeypatch, sessions):
    monkeypatch.setattr(variants, "MOST_SHAPES", 3)
    monkeypatch.setattr(plan, "MOST_RECORDINGS", 3)
    cases = [feeds_of(seed, 3 + seed % 13) for seed in range(40)]
    serial = check(device, MODEL, cases[0])
    answers = [serial.run(None, feeds)[0] for feeds in cases]
    opened = list(hasty_threads.map(lambda _: anygpu.InferenceSession(MODEL, device, fallback=False), range(sessions)))

    def work(thread):
        session = opened[thread % sessions]
        for number in np.random.default_rng(thread).permutation(len(cases)):
            feeds = cases[number]
            if number % 7 == thread:  # A fault reaches only the run that met it.
                with pytest.raises(anygpu.Error, match="Gather node"):
                    session.run(None, feeds | {"i": np.array([0, 99, 0])})
            elif number % 10 == thread:
                session._engine.memory.trim()
            (on_device,) = session.run_on_device(None, feeds | {"x": session.upload(feeds["x"])})
            assert session.run(None, feeds)[0].tobytes() == on_device.numpy().tobytes() == answers[number].tobytes()

    list(hasty_threads.map(work, range(THREADS)))
    np.testing.assert_allclose(answers[7], expected(cases[7])[0], atol=1e-5)


def test_results_in_pinned_memory_stay_their_callers(device, hasty_threads):
    x = normal(200, 100)
    sessions = [check(device, *single("Neg", x))]
    results = list(hasty_threads.map(lambda n: sessions[0].run(None, {"x0": x + n})[0], range(200)))
    assert not results[0].flags.owndata
    sessions.clear()
    assert all(np.array_equal(result, -(x + n)) for n, result in enumerate(results))


def test_memory_is_flat_while_shapes_change(device, allocations):
    session, counts = check(device, MODEL, feeds_of(0)), []
    for _ in range(3):
        for rows in np.random.default_rng(0).integers(3, 17, 100):
            session.run(None, feeds_of(0, rows))
        counts.append([each.now for each in allocations])
    assert counts[0] == counts[1] == counts[2]


def test_memory_goes_with_the_session(device, allocations, monkeypatch):
    monkeypatch.setattr("anygpu.execute.leftovers.MOST_UNCOLLECTED", 1 << 20)
    feeds, weight = {"x": normal(2, 1)}, normal(1, 300_000)
    session = check(device, build([node("Add", "x w")], feeds, {"w": weight}), feeds)
    (kept,) = session.run_on_device(None, feeds)
    session.synchronize()
    on_host = weakref.ref(session._file.data)
    assert on_host() is not None and allocations[0].now >= weight.nbytes + kept.nbytes
    del session
    assert on_host() is None
    assert [each.now for each in allocations] == [kept._allocation.buffer.size, 0]
    assert np.array_equal(kept.numpy(), feeds["x"] + weight)


def test_a_weight_is_a_view_of_the_model_s_bytes(device):
    feeds = {"x": normal(1, 1)}
    session = check(device, build([node("Add", "x w")], feeds, {"w": normal(370)}), feeds)
    (weight,) = plans_of(session)[0].executable.weights
    assert np.shares_memory(session._file.buffers.build(weight), session._file.data)
