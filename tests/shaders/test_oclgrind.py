"""Kernels under Oclgrind, a simulated OpenCL device that reports data races and accesses out of range.

Each test runs this file as a program, since the OpenCL loader chooses its drivers once.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from plain_gpu import plain_gpu
from random_graphs import RandomGraph
from support import build, check, i64, node, normal, single

import anygpu
from anygpu.device.discovery import open_device
from anygpu_kernels.gemm import main_loop, operands
from anygpu_kernels.gemm.blocking import Blocking
from anygpu_kernels.schedule import geometry
from anygpu_shaders.language import collectives


def one(op_type, *arrays, outputs="y", opset=21, tolerance=None, **attributes):
    """The first array is fed, and the others are constants."""
    constants = {f"c{number}": array for number, array in enumerate(arrays[1:])}
    feeds = {"x": arrays[0]}
    model = build([node(op_type, ["x", *constants], outputs, **attributes)], feeds, constants, opset)
    check("opencl", model, feeds, tolerance)


def reductions():
    for shape, axis in [((7, 33), 1), ((2, 1030), 1), ((131, 6), 0)]:
        one("Softmax", normal(*shape), axis=axis)
    one("ReduceSum", normal(9001), tolerance=1e-4)
    one("ArgMax", normal(5, 70), axis=1)
    one("CumSum", normal(3, 300), np.int64(1))
    one("TopK", normal(2, 70), i64(5), outputs="y z")


def products():
    check("opencl", *single("MatMul", normal(19, 21), normal(21, 13, seed=1)))
    one("Conv", normal(1, 3, 7, 5), normal(6, 3, 3, 3), pads=[1, 1, 1, 1])
    one("Conv", normal(1, 5, 7, 5), normal(5, 1, 3, 3), pads=[1, 1, 1, 1], group=5)
    with plain_gpu("opencl"):  # Winograd.
        one("Conv", normal(1, 4, 4, 5), normal(6, 4, 3, 3), pads=[1, 1, 1, 1])
    check("opencl", *single("Attention", *(normal(1, 1, 35, 8, seed=seed) for seed in range(3)), opset=23, is_causal=1))
    with pytest.MonkeyPatch.context() as patch:  # Packed halves order their loop differently. Floats stand in for them.
        patch.setattr(operands, "packs_halves", lambda: True)
        patch.setattr(main_loop, "candidates", lambda *_: [Blocking(16, 16, 8, 4, 4)])
        check("opencl", *single("MatMul", normal(19, 37), normal(37, 13, seed=1)), 1e-2, precision="fp16")
    one("GRU", normal(3, 1, 2), normal(1, 15, 2), normal(1, 15, 5), hidden_size=5)


def indexing():
    x, indices = normal(5, 7), np.arange(45).reshape(5, 9) * 3 % 7 - 3
    for reduction in ("none", "add"):
        check("opencl", *single("ScatterElements", x, indices, normal(5, 9), axis=1, reduction=reduction))
    for op_type, *others in [("Gather",), ("ScatterElements", normal(5, 9))]:
        with pytest.raises(anygpu.Error, match="out of range"):
            run(*single(op_type, x, indices * 2**31 + indices * 50, *others, axis=1))
    one("Transpose", np.arange(35, dtype=np.int8).reshape(5, 7))
    one("Pad", normal(3, 5, dtype=np.float16), i64(2, 1, 0, 4), mode="reflect")
    wild = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 1e9, -1, 1]
    grid = np.stack(np.meshgrid(wild, wild), -1)[None].astype(np.float32)
    for mode in ("nearest", "linear", "cubic"):
        for padding in ("zeros", "border", "reflection"):
            run(*single("GridSample", normal(1, 2, 3, 5), grid, mode=mode, padding_mode=padding))


def graphs():
    graphs = (RandomGraph(seed, matrices=False) for seed in range(30))
    small = [each for each in graphs if max(array.size for value in each.pool for array in value.arrays) < 2000]
    assert len(small) > 10 and not [problem for each in small for problem in each.problems("opencl")]


def missing_barriers():
    collectives.barrier = lambda: None
    run(*single("Softmax", normal(7, 33)))


def missing_masks():
    rows = geometry.Space.thread_rows
    geometry.Space.thread_rows = lambda *arguments: ((indices, True) for indices, _ in rows(*arguments))
    with contextlib.suppress(anygpu.Error):  # anygpu's own check of memory may notice too.
        run(*single("Neg", normal(35)))


def run(model, feeds):
    return anygpu.InferenceSession(model, "opencl", fallback=False).run(None, feeds)


@pytest.fixture
def complaints(tmp_path):
    program = shutil.which("oclgrind")
    drivers = list(Path(program).parents[1].glob("lib/oclgrind/liboclgrind-rt-icd.so")) if program else []
    if not drivers:
        pytest.skip("Oclgrind is not installed")
    (tmp_path / "oclgrind.icd").write_text(f"{drivers[0]}\n")
    log = tmp_path / "log"
    variables = {"OCL_ICD_VENDORS": str(tmp_path), "OCLGRIND_DATA_RACES": "1", "OCLGRIND_LOG": str(log)}

    def simulate(work, limits=""):
        environment = os.environ | variables | {"ANYGPU_LIMITS": limits, "ANYGPU_CHECK_MEMORY": "exact"}
        result = subprocess.run([sys.executable, __file__, work.__name__], env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()[-3000:] + log.read_text()[:3000]
        return log.read_text()[:3000]

    return simulate


@pytest.mark.parametrize(("work", "limits"), [(reductions, ""), (products, ""), (indexing, ""), (graphs, "least")])
def test_kernels_keep_to_their_own_memory(complaints, work, limits):
    assert not complaints(work, limits)


@pytest.mark.parametrize(("work", "complaint"), [(missing_barriers, "data race"), (missing_masks, "Invalid read")])
def test_a_planted_fault_is_found(complaints, work, complaint):
    assert complaint in complaints(work)


if __name__ == "__main__":
    assert "Oclgrind" in open_device("opencl").info.name
    os.cpu_count = lambda: 1  # Oclgrind's compiler crashes when two threads call it.
    globals()[sys.argv[1]]()
