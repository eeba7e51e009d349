"""A device's memory bandwidth and GEMM speed, as anygpu's own kernels reach them with the data on the device."""

from __future__ import annotations

import time

import numpy as np

from anygpu.device.interface import DeviceInfo
from anygpu.session import InferenceSession

from .checks import Arrays, model_of

# By kind of device: large enough to pass the caches and fill the device, and small enough for the weakest of its kind.
STREAMED_BYTES = {"discrete": 256 << 20, "integrated": 64 << 20, "virtual": 64 << 20, "software": 16 << 20}
GEMM_SIDES = {"discrete": 4096, "integrated": 1024, "virtual": 1024, "software": 256}
SECONDS_ON_A_GPU, SECONDS_IN_SOFTWARE = 0.8, 0.1  # After a pause, a GPU's clocks take about 0.3 s to rise.
BATCH_SECONDS = 0.02


def bandwidth(info: DeviceInfo) -> float:
    """GB/s, read plus written, of an elementwise kernel."""
    x = np.random.default_rng(0).random(STREAMED_BYTES[info.kind] // 4, np.float32)
    return 2 * x.nbytes / _seconds_a_run(info, "y = Neg(x)", {"x": x}, "fp32") / 1e9


def gemm(info: DeviceInfo, precision: str) -> float:
    """GFLOP/s of a square GEMM."""
    side, dtype = GEMM_SIDES[info.kind], np.float16 if precision == "fp16" else np.float32
    a, b = (np.random.default_rng(0).random((2, side, side), np.float32) - 0.5).astype(dtype)
    return 2 * side**3 / _seconds_a_run(info, "y = MatMul(a, b)", {"a": a, "b": b}, precision) / 1e9


def _seconds_a_run(info: DeviceInfo, nodes: str, feeds: Arrays, precision: str) -> float:
    """That of the fastest batch. Batches grow until they hide the wait at their end."""
    session = InferenceSession(model_of(nodes, feeds), info.id, precision, fallback=False)
    on_device = {name: session.upload(array) for name, array in feeds.items()}

    def time_batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            session.run_on_device(None, on_device)
        session.synchronize()
        return time.perf_counter() - start

    best, count = time_batch(1), 1  # It compiles.
    deadline = time.perf_counter() + (SECONDS_ON_A_GPU if info.is_gpu else SECONDS_IN_SOFTWARE)
    while time.perf_counter() < deadline:
        seconds = time_batch(count)
        best = min(best, seconds / count)
        if seconds < BATCH_SECONDS:
            count *= 2
    return best
