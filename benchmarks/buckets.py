"""What changing sizes cost a text encoder: plans, the pause at a cached bucket, and a run beside a compile.

    python benchmarks/buckets.py [MODEL.onnx] [--device vulkan]

The model takes integer inputs of shape [batch, length]. By default it is the zoo's MiniLM.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np

import anygpu

BATCHES, LENGTHS = (1, 2, 3, 5, 8, 16, 17, 32), (1, 2, 3, 7, 16, 17, 18, 33, 64, 65, 66, 128, 200, 256, 257, 512)


def timed(session, batch, length):
    feeds = {each.name: np.ones((batch, length), np.int64) for each in session.get_inputs()}
    start = time.perf_counter()
    session.run(None, feeds)
    return (time.perf_counter() - start) * 1e3


def sweep(model, device):
    """Each new plan's cost is the time by which its first run exceeds a second one."""
    session, pauses = anygpu.InferenceSession(model, device, fallback=False), []
    for sizes in itertools.product(BATCHES, LENGTHS):
        before, first = len(session._model.plans), timed(session, *sizes)
        if len(session._model.plans) > before:
            pauses.append(first - timed(session, *sizes))
    source = "compiled" if session._model.loader.compiler else "from the cache"
    later = ", ".join(f"{each:.0f}" for each in pauses[1:])
    print(f"{len(pauses)} plans, {source}; the first takes {pauses[0]:.0f} ms, and the others {later}", flush=True)


def beside_a_compile(model, device):
    session = anygpu.InferenceSession(model, device, fallback=False)
    alone = [timed(session, 1, 128) for _ in range(50)][1:]
    (other := threading.Thread(target=timed, args=(session, 4, 40))).start()
    beside = []
    while other.is_alive():
        beside.append(timed(session, 1, 128))
        time.sleep(0.01)
    print(
        f"a run takes {statistics.median(alone):.2f} ms; while another thread compiles, "
        f"{len(beside)} runs took a median of {statistics.median(beside):.2f} ms, and at most {max(beside):.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--part", choices=["sweep", "beside_a_compile"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        return globals()[arguments.part](arguments.model, arguments.device)
    from anygpu.models import zoo

    command = [sys.executable, __file__, arguments.model or zoo.fetch("minilm")[0], "--device", arguments.device]
    for parts in ["sweep", "sweep"], ["beside_a_compile"]:
        with tempfile.TemporaryDirectory() as folder:
            for part in parts:
                subprocess.run([*command, "--part", part], env=os.environ | {"ANYGPU_CACHE_DIR": folder}, check=True)


if __name__ == "__main__":
    main()
