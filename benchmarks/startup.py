"""From starting Python to the first result, with an empty and a full cache, beside onnxruntime's CPU provider.

    python benchmarks/startup.py resnet50 minilm ocr_rec

Each is a name in the zoo, or an .onnx file with an .npz of its inputs beside it. Opening the device is the driver's
time, and is shown on a line of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CACHES = ("ANYGPU_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "CUDA_CACHE_PATH")  # NVIDIA's own start empty too.
PEER = "onnxruntime CPU"

CHILD = """
import sys, time
contender, model, inputs, results = sys.argv[1:]
import numpy as np
feeds, opening = dict(np.load(inputs)), 0
if contender.startswith("onnxruntime"):
    import onnxruntime
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
else:
    import anygpu
    from anygpu.device.discovery import open_device
    *is_plugin, api = contender.split()
    opening = -time.time()
    if is_plugin:
        anygpu.devices()  # Registering lists every device.
    open_device(api)
    opening += time.time()
    if is_plugin:
        import onnxruntime
        anygpu.register()
        provider = anygpu.get_ep_name(), {"device": api, "fallback": 0}
        session = onnxruntime.InferenceSession(model, providers=[provider])
    else:
        session = anygpu.InferenceSession(model, api, fallback=False)
outputs = session.run(None, feeds)
print([time.time(), opening, int("onnx_ir" in sys.modules)])
np.savez(results, *outputs)
"""


def start_once(contender, model, inputs, folder):
    """The seconds to the first result less those of opening the device, those, and whether the compiler ran."""
    command = [sys.executable, "-c", CHILD, contender, model, inputs, Path(folder, "results.npz")]
    start = time.time()
    printed = subprocess.check_output(command, env=os.environ | dict.fromkeys(CACHES, folder))
    end, opening, has_compiled = json.loads(printed.splitlines()[-1])
    return end - start - opening, opening, has_compiled


def measure(model, inputs, apis, repeats):
    import numpy as np

    expected = None
    for contender in PEER, *apis, *(f"plugin {api}" for api in apis):
        with tempfile.TemporaryDirectory() as folder:
            cold, *warm = (start_once(contender, model, inputs, folder) for _ in range(1 + repeats))
            outputs = list(np.load(Path(folder, "results.npz")).values())
        expected = expected or outputs
        for ours, theirs in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())
        seconds, opening, has_compiled = map(statistics.median, zip(*warm))
        print(f"  {contender:20} cold {cold[0]:6.3f} s, warm {seconds:6.3f} s{' (it compiled)' * bool(has_compiled)}")
        if opening:
            print(f"  {'  opening the device':20} cold {cold[1]:6.3f} s, warm {opening:6.3f} s", flush=True)


def files_of(name, folder):
    if name.endswith(".onnx"):
        return name, Path(name).with_suffix(".npz")
    import numpy as np

    from anygpu.models import zoo

    path, feeds = zoo.fetch(name)
    np.savez(inputs := Path(folder, "inputs.npz"), **feeds)
    return path, inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--api", action="append", choices=["vulkan", "opencl"])
    parser.add_argument("--repeats", type=int, default=5, help="warm starts; their median is shown")
    arguments = parser.parse_args()
    for name in arguments.models:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            measure(*files_of(name, folder), arguments.api or ["vulkan", "opencl"], arguments.repeats)


if __name__ == "__main__":
    main()
