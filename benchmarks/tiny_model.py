"""What a run costs when its kernel costs nothing: a tiny model from numpy to numpy, in a session and in the plugin.

python benchmarks/tiny_model.py
"""

import statistics
import time

import numpy as np
import onnx.parser
import onnxruntime

import anygpu

MODEL = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    tiny (float[4,16] x) => (float[4,16] y) <float two = {2}> { t = Tanh(x) y = Mul(t, two) }""").SerializeToString()
FEEDS = {"x": np.ones((4, 16), np.float32)}
WARM_UP, RUNS = 1000, 2000


def microseconds(session):
    seconds = []
    for _ in range(WARM_UP + RUNS):
        start = time.perf_counter()
        (y,) = session.run(None, FEEDS)
        seconds.append(time.perf_counter() - start)
    np.testing.assert_allclose(y, 2 * np.tanh(FEEDS["x"]), rtol=1e-5)
    return statistics.median(seconds[WARM_UP:]) * 1e6


if __name__ == "__main__":
    anygpu.register()
    for api in "vulkan", "opencl":
        own = anygpu.InferenceSession(MODEL, api, fallback=False)
        plugin = onnxruntime.InferenceSession(MODEL, providers=[(anygpu.get_ep_name(), {"device": api, "fallback": 0})])
        print(f"{api:8} session {microseconds(own):6.1f} µs, plugin {microseconds(plugin):6.1f} µs")
    on_cpu = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    print(f"onnxruntime's CPU provider {microseconds(on_cpu):6.1f} µs")
