"""Long runs under load: memory must stay flat, and results right. Each part prints what it measured. Linux only."""

import argparse
import contextlib
import ctypes
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "provider" / "execute"))

import test_faults
from allocations import Allocations
from support import build, check, node, normal, single

import anygpu
from anygpu.device.discovery import open_device
from anygpu.models import zoo

REPORTS = 10
OCR_LIMIT = 256 << 20
MOST_GROWTH = 16 << 20  # Of the host's memory, after the first fifth of a part.


def resident():
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps a varying amount of what has been freed.
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def watch(device, count, step):
    """Call step(n) for each n, and check that memory has stopped growing after the first fifth."""
    opened, samples = open_device(device), []
    on_device, pinned = opened.allocate, opened.allocate_pinned
    for number in range(1, count + 1):
        step(number)
        if number % (count // REPORTS) == 0:
            samples.append((resident(), on_device.now, pinned.now))
            print("{:>9,}: host {:,}, device {:,}, pinned {:,} bytes".format(number, *samples[-1]), flush=True)
    early, late = np.max(samples[:2], axis=0), np.max(samples[2:], axis=0)
    assert late[0] - early[0] < MOST_GROWTH and all(late[1:] <= 1.25 * early[1:]), "memory grew"


def runs(device, count=100_000):
    """One session, with 300 shapes in several buckets: more than a plan remembers."""
    session = anygpu.InferenceSession(test_faults.MODEL, device, fallback=False)
    cases = [test_faults.feeds_of(rows, rows) for rows in range(3, 303)]
    answers = [session.run(None, feeds)[0] for feeds in cases]
    np.testing.assert_allclose(answers, [test_faults.expected(feeds)[0] for feeds in cases], atol=1e-5)
    order = np.random.default_rng(0).integers(len(cases), size=count + 1)

    def step(number):
        feeds = cases[order[number]]
        result = session.run(None, feeds)[0] if number % 4 else session.run_on_device(None, feeds)[0].numpy()
        assert result.tobytes() == answers[order[number]].tobytes()

    watch(device, count, step)


def sessions(device, count=500):
    """Sessions with 8 MB of weights, opened, run and dropped."""
    table, feeds = normal(2000, 1000), {"i": np.array([7, 1999])}
    model = build([node("Gather", "table i")], feeds, {"table": table}).SerializeToString()

    def step(number):
        assert np.array_equal(
            anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)[0], table[[7, -1]]
        )

    watch(device, count, step)


def images(device, count=1000):
    """The OCR detector and recogniser under a memory limit, each at a new size on every run."""
    random, counted = np.random.default_rng(0), open_device(device).allocate
    detector, recogniser = (
        anygpu.InferenceSession(zoo.fetch(name)[0], device, fallback=False, memory_limit=OCR_LIMIT)
        for name in ("ocr_det", "ocr_rec")
    )
    pages = random.permutation([(height, width) for height in range(32, 1281, 32) for width in range(32, 1281, 32)])
    lines = random.permutation(np.arange(48, 1648))
    for number, (page, width) in enumerate(zip(pages[:count], lines), 1):
        for session, shape in (detector, (1, 3, *page)), (recogniser, (number % 6 + 1, 3, 48, width)):
            assert np.isfinite(session.run(None, {"x": random.random(shape, np.float32)})[0]).all()
        if number % (count // REPORTS) == 0:
            print(
                f"{number:>9,}: host {resident():,}, device {counted.now:,}, at most {counted.peak:,} bytes", flush=True
            )
    assert counted.peak <= 2 * OCR_LIMIT, "the two sessions passed their limits"


def interrupts(device, count=5000):
    test_faults.interrupt_at_random(device, count)
    x = normal(2200, 1000)  # It goes up in pieces, on other threads.
    session = check(device, *single("Neg", x))
    for number, seconds in enumerate(np.random.default_rng(0).uniform(1e-5, 5e-3, count // 25)):
        given = x + number
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            session.run(None, {"x0": x})
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert np.array_equal(session.run(None, {"x0": given})[0], -given)
    print(f"{count:,} runs under a timer that raises KeyboardInterrupt: all results were right")


def large(device, count=24):
    """A model with `count` external weights of 100 MB each. Each has its number in its last row."""
    shape, feeds = (25_000, 1000), {"i": np.array([0, -1])}
    model = build([node("Gather", f"w{n} i", f"y{n}") for n in range(count)], feeds)
    with tempfile.TemporaryDirectory() as folder:
        data = np.memmap(Path(folder, "weights.bin"), np.float32, "w+", shape=(count, *shape))
        for number, table in enumerate(data):
            table[-1] = number + 1
            weight = model.graph.initializer.add(name=f"w{number}", data_type=onnx.TensorProto.FLOAT, dims=shape)
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "weights.bin", "offset": number * table.nbytes}.items():
                weight.external_data.add(key=key, value=str(value))
        data.flush()
        Path(folder, "model.onnx").write_bytes(model.SerializeToString())
        results = anygpu.InferenceSession(Path(folder, "model.onnx"), device, fallback=False).run(None, feeds)
        assert np.array_equal(results, data[:, [0, -1]])
    print(f"a model with {data.nbytes:,} bytes of external data gave the right results")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (runs, sessions, images, interrupts, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--count", type=int)
    given = parser.parse_args()
    counted = open_device(given.device)
    counted.allocate, counted.allocate_pinned = Allocations(counted), Allocations(counted, "allocate_pinned")
    parts[given.part](given.device, *filter(None, [given.count]))
