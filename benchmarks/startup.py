"""Seconds from creating a session to its first result, in a new process, with an empty and a full disk cache.

python benchmarks/startup.py MODEL.onnx INPUTS.npz
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

CACHES = ("ANYGPU_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "CUDA_CACHE_PATH")


def first_result(contender, model, inputs):
    import onnxruntime

    from anygpu import InferenceSession

    feeds, start = dict(np.load(inputs)), time.perf_counter()
    if contender == "onnxruntime CPU":
        outputs = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)
    else:
        outputs = InferenceSession(model, contender, fallback=False).run(None, feeds)
    seconds = time.perf_counter() - start
    for ours, theirs in zip(outputs, onnxruntime.InferenceSession(model).run(None, feeds)):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
    print(f"{seconds:.2f}")


def main(model, inputs):
    for contender in ("vulkan", "opencl", "onnxruntime CPU"):
        with tempfile.TemporaryDirectory() as folder:
            # NVIDIA's own caches start empty too.
            environment = os.environ | dict.fromkeys(CACHES, folder)
            command = [sys.executable, __file__, contender, model, inputs]
            cold, warm = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
        print(f"{contender:16} cold {cold} s, with the cache {warm} s")


if __name__ == "__main__":
    (first_result if len(sys.argv) == 4 else main)(*sys.argv[1:])
