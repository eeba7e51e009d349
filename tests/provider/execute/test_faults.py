"""Faults at the device interface, Ctrl-C and fork: a clear error, no wrong result, and a way to go on."""

import functools
import gc
import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace as Fake

import numpy as np
import pytest
from support import assert_same, build, check, kernels_of, node, normal, on_onnxruntime, plans_of, single

import anygpu
from anygpu.device import discovery
from anygpu.device.interface import Fence
from anygpu.device.workers import Workers
from anygpu.execute import watchdog
from anygpu_shaders.ir import architectures

CALLS = ("allocate", "allocate_pinned", "compile", "record", "_enqueue")


def feeds_of(seed, rows=5):
    return {"x": normal(rows, 37, seed=seed), "i": np.array([seed % rows, 0, 2])}


def model_with_everything():
    """It has weights, scratch memory, sizes that change, and a kernel that may report a fault."""
    nodes = [node("ReduceMax", "x rows", "m"), node("Mul", "m w", "z"), node("ReduceMin", "z rows", "s")]
    nodes += [node("Add", "x s", "a"), node("Gather", "a i")]
    return build(nodes, feeds_of(0), {"rows": [0], "w": normal(3, 37)}, dynamic={"x": {0: "n"}})


MODEL = model_with_everything()


def expected(feeds):
    return [(feeds["x"] + (feeds["x"].max(0) * normal(3, 37)).min(0))[feeds["i"]]]


def is_right(session, seed, rows=5):
    feeds = feeds_of(seed, rows)
    assert_same(session.run(None, feeds), expected(feeds))


@pytest.fixture
def own_devices(monkeypatch):
    """Devices that the test may break."""
    monkeypatch.setattr(discovery, "_opened", {})


def break_calls(patch, device, positions):
    """Make the calls at these positions fail. Return the list of those that did."""
    counter, failed = itertools.count(), []

    def breaking(name, method):
        def call(*arguments):
            if next(counter) in positions:
                failed.append(name)
                raise anygpu.Error(f"injected into {name}")
            return method(*arguments)

        return call

    for name in CALLS:
        patch.setattr(device, name, breaking(name, getattr(device, name)))
    return failed


@pytest.mark.parametrize("lasts", [1, 1000], ids=["once", "from_then_on"])
def test_a_failure_at_every_call(device, own_devices, lasts):
    assert_same(expected(feeds_of(0)), on_onnxruntime(MODEL, feeds_of(0)))
    kernels = len(plans_of(check(device, MODEL, feeds_of(0)))[0].pipelines)
    opened, seen = discovery.open_device(device), set()
    for position in itertools.count():
        session = anygpu.InferenceSession(MODEL, device, fallback=False)
        session._engine.memory.trim()
        if position < kernels:  # Compiling comes first. It is slow, so the later positions leave it out.
            session._engine.pipelines._jobs.clear()
        first = position if position < kernels else position - kernels
        with pytest.MonkeyPatch.context() as patch:
            failed = break_calls(patch, opened, range(first, first + lasts))
            try:
                is_right(session, position)
                is_right(session, position, rows=16)
            except anygpu.Error as error:
                assert "injected" in str(error)
        is_right(session, position + 1, rows=16)
        is_right(session, position + 2)
        if not failed:
            break
        seen.update(failed)
    assert seen == set(CALLS)


class Failed(Fence):
    def __init__(self, real):
        self.real = real

    def wait(self):
        self.real.wait()
        raise anygpu.Error("the device was lost")

    is_done = wait


@pytest.mark.parametrize("position", range(4))
def test_a_lost_device_gives_no_result_and_is_opened_again(device, own_devices, monkeypatch, position):
    session, counter = anygpu.InferenceSession(MODEL, device, fallback=False), itertools.count()
    lost, earlier = session._engine.device, session.upload(normal(5, 37))
    enqueue = lost._enqueue
    monkeypatch.setattr(lost, "_enqueue", lambda *a: Failed(enqueue(*a)) if next(counter) >= position else enqueue(*a))
    with pytest.raises(anygpu.Error, match="the device was lost"):
        is_right(session, 1)
        assert_same([session.run_on_device(None, feeds_of(2))[0].numpy()], expected(feeds_of(2)))
    for attempt in earlier.numpy, session.synchronize, lambda: is_right(session, 3), lambda: session.upload([1]):
        with pytest.raises(anygpu.Error, match="a new session opens it again"):
            attempt()
    fresh = anygpu.InferenceSession(MODEL, device, fallback=False)
    assert fresh._engine.device is not lost
    is_right(fresh, 4)
    with pytest.raises(anygpu.Error, match="one that was lost"):
        fresh.run(None, feeds_of(5) | {"x": earlier})


def test_a_fault_follows_a_tensor_into_later_runs(device):
    gathering, negating = check(device, MODEL, feeds_of(0)), check(device, *single("Neg", normal(3, 37)))
    (bad,) = gathering.run_on_device(None, feeds_of(0) | {"i": np.array([0, 99, 0])})
    (worse,) = negating.run_on_device(None, {"x0": bad})
    for seed in range(50):
        gathering.run_on_device(None, feeds_of(seed))[0].numpy()
    assert len(gathering._pending._unchecked) < 3
    for attempt in worse.numpy, lambda: negating.run(None, {"x0": worse}), gathering.synchronize:
        with pytest.raises(anygpu.Error, match="Gather node"):
            attempt()
    gathering.synchronize()
    is_right(gathering, 1)


@pytest.mark.parametrize("stage", ["listing", "opening"])
def test_one_broken_driver_does_not_hide_the_others(own_devices, monkeypatch, stage):
    def fail():
        raise RuntimeError("this driver is broken")

    best, *others = discovery.devices()
    api, discover = best.id.partition(":")[0], discovery._discover
    if all(info.id.startswith(api) for info in others):
        pytest.skip("there is only one API")
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    if stage == "listing":
        monkeypatch.setattr(sys.modules[f"anygpu.device.{api}.setup"], "discover", fail)
        monkeypatch.setattr(discovery, "_discover", discover.__wrapped__)
    else:
        monkeypatch.setattr(
            discovery, "_discover", lambda name: discover(name) | {best: fail} if name == api else discover(name)
        )
    assert check("auto", *single("Neg", normal(3, 37))).device in others


def test_a_long_plan_is_cut_into_submissions(device, monkeypatch):
    whole, submitted = check(device, MODEL, feeds_of(0)), []
    monkeypatch.setattr(watchdog, "LONGEST_SECONDS", watchdog.LAUNCH_SECONDS)
    monkeypatch.delenv("ANYGPU_CHECK_MEMORY", raising=False)
    cut = check(device, MODEL, feeds_of(0))
    enqueue = cut._engine.device._enqueue
    monkeypatch.setattr(cut._engine.device, "_enqueue", lambda *a: submitted.append(a[1]) or enqueue(*a))
    is_right(cut, 1, rows=9)
    assert [len(each.commands) for each in submitted] == [1] * len(kernels_of(whole))
    assert len(submitted) > 1
    with pytest.raises(anygpu.Error, match="Gather node"):
        cut.run(None, feeds_of(0) | {"i": np.array([0, 99, 0])})


def test_cuts_follow_the_kind_of_device():
    layers = [5e9, 50e6, 5e9] * 53  # Like ResNet-50 on 32 images.

    def lengths(kind, units, architecture=architectures.NVIDIA):
        device = Fake(info=Fake(kind=kind), capabilities=Fake(compute_units=units, architecture=architecture))
        return [part.stop - part.start for part in watchdog.cut(layers, device)]

    assert lengths("discrete", 40) == [53]
    assert lengths("discrete", 8) == [19, 19, 15]
    assert lengths("discrete", 16, architectures.RDNA2) == [19, 19, 15]
    assert lengths("integrated", 96) == [4] * 13 + [1]


def test_long_work_on_little_memory_is_cut_too(device):
    """Each kernel takes the distances of all pairs of 40,000 numbers. It is planned, but not run."""
    nodes = [node("Sub", "column x", "d"), node("Abs", "d", "a"), node("ReduceMax", "a axes", "m")]
    nodes += [node("Transpose", "m", "t"), node("Sub", "t m", "e"), node("ReduceL1", "e axes")]
    feeds = {"x": normal(1, 40_000), "column": normal(40_000, 1)}
    model = anygpu.InferenceSession(build(nodes, feeds, {"axes": [1]}), device, fallback=False)._model
    assert model.main.prepare(model.frame(list(feeds.values())))
    work = (each := model.plans[0].executable.work).run([0] * each.arguments)
    assert len(watchdog.cut(work * 8, Fake(info=Fake(kind="integrated")))) > 2


def in_a_process(function, *arguments):
    script = f"import test_faults; test_faults.{function.__name__}(*{arguments!r})"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def interrupt_at_random(device, turns=300):
    import random
    import signal
    import time

    random.seed(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    session, interrupted = check(device, MODEL, feeds_of(0)), 0
    cases = [(feeds, expected(feeds)) for feeds in (feeds_of(seed, 3 + seed % 13) for seed in range(turns + 1))]
    seconds = {True: 0.01, False: 0.001}  # For a first run and a later one. They adapt until half are interrupted.
    for turn, (feeds, answer) in enumerate(cases[:-1]):
        is_first, result = turn % 10 == 0, None
        if is_first:
            session = anygpu.InferenceSession(MODEL, device, fallback=False)
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, seconds[is_first]))
            result = session.run(None, feeds) if turn % 3 else [session.run_on_device(None, feeds)[0].numpy()]
            signal.setitimer(signal.ITIMER_REAL, 0)
            time.sleep(0)
        except KeyboardInterrupt:
            interrupted += 1
        seconds[is_first] *= 1.2 if result is None else 0.7
        assert_same(result or answer, answer)
        for feeds, answer in cases[turn - 1], cases[turn]:
            assert_same(session.run(None, feeds), answer)
    assert interrupted > turns // 4 and gc.isenabled()


@pytest.mark.skipif(sys.platform == "win32", reason="it needs an interval timer")
def test_ctrl_c_leaves_the_session_usable_and_right(device):
    in_a_process(interrupt_at_random, device)


def interrupt_workers():
    """The jobs cost nothing, so interrupts land in the handing over, where they could strand a lock."""
    import random
    import signal

    def interrupt(*_):
        if is_expected:  # A signal that another thread took can come late.
            raise KeyboardInterrupt

    random.seed(0)
    signal.signal(signal.SIGALRM, interrupt)
    for turn in range(3000):
        if turn % 10 == 0:  # Some land while a thread starts.
            workers = Workers(2)
        try:
            is_expected = True
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-4))
            sum(workers.map(abs, range(8)))
            is_expected = False
        except KeyboardInterrupt:
            is_expected = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert sum(workers.map(abs, range(8))) == 28


@pytest.mark.skipif(sys.platform == "win32", reason="it needs an interval timer")
def test_ctrl_c_cannot_wedge_the_worker_threads():
    in_a_process(interrupt_workers)


def fork_and_use(device):
    import signal

    session = check(device, MODEL, feeds_of(0))
    (tensor,) = session.run_on_device(None, feeds_of(1))
    (opener := threading.Thread(target=discovery._lock.acquire)).start()  # As if it were opening a device.
    opener.join()
    with session._engine.device._queue_lock:  # As if another thread were submitting.
        child = os.fork()
        if child == 0:
            signal.alarm(30)
            attempts = [lambda: is_right(session, 2), tensor.numpy, session.synchronize, lambda: session.upload([1])]
            opening = [functools.partial(anygpu.InferenceSession, MODEL, name) for name in ("auto", *discovery.APIS)]
            for attempt in [*attempts, *opening, anygpu.devices]:
                with pytest.raises(anygpu.Error, match="do not survive fork"):
                    attempt()
            sys.exit(7)  # It leaves as a program does, through the exit handlers.
    assert (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 7, status
    assert_same([tensor.numpy()], expected(feeds_of(1)))
    is_right(session, 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_use_after_fork_is_an_error(device):
    in_a_process(fork_and_use, device)
