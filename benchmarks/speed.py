"""Measure anygpu beside torch on CUDA and onnxruntime's WebGPU provider, and check every result.

python benchmarks/speed.py operators models other_models matmul --output speed.json
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
import workloads

import anygpu

APIS = ("vulkan", "opencl")
ONLY_FLOAT32 = ("raft_small",)  # The torch module makes float32 tensors as it runs.
LARGEST_ERROR = {"fp32": 1e-3, "fp16": 1e-1}  # Beside the largest output value. The tables show the real errors.


def error_of(outputs, expected):
    return max(float(np.abs(ours - exact).max() / np.abs(exact).max()) for ours, exact in zip(outputs, expected))


def contenders(name, model, path, feeds, arguments):
    def ours(api, precision):
        return peers.ours(anygpu.InferenceSession(path, api, precision, fallback=False, tune=arguments.tune), feeds)

    if all(array.dtype != np.float16 for array in feeds.values()):
        yield "torch fp32", partial(peers.torch_cuda, model, feeds, torch.float32)
        yield from ((f"{api} fp32", partial(ours, api, "fp32")) for api in APIS)
    if name not in workloads.OPERATORS and name not in ONLY_FLOAT32:
        yield "torch fp16", partial(peers.torch_cuda, model, feeds, torch.float16)
        yield from ((f"{api} fp16", partial(ours, api, "fp16")) for api in APIS)
        if name in (*workloads.MODELS, *workloads.OTHER_MODELS):
            yield "torch.compile fp16", partial(peers.torch_cuda, model, feeds, torch.float16, compiled=True)
    if name in (*workloads.MODELS, *workloads.OTHER_MODELS, "warp", "small"):
        yield "webgpu fp32", partial(peers.webgpu, path, feeds)
        yield from ((f"plugin {api} fp32", partial(peers.plugin, path, feeds, api)) for api in APIS)


def measure(name, arguments):
    model, path, feeds = workloads.load(name)
    expected, results = peers.exact(model, feeds, torch.float32 if name in ONLY_FLOAT32 else torch.float64), {}
    for label, run in contenders(name, model, path, feeds, arguments):
        if not any(word in label for word in arguments.skip):
            try:
                times, outputs = run()
                error = error_of(outputs, expected)
                results[label] = times | {"error": error, "right": error <= LARGEST_ERROR[label[-4:]]}
            except Exception as failure:  # One contender's failure must not lose the others' figures.
                results[label] = {"right": False, "failure": str(failure)[:300]}
            shown = (
                f"{key} {value:.4g}" if type(value) is float else f"{key} {value}"
                for key, value in results[label].items()
            )
            print(f"{name:20}{label:20}", *shown, flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*workloads.GROUPS, *workloads.WORKLOADS], metavar="NAME")
    parser.add_argument("--output", type=Path, help="a JSON file; results already in it are kept")
    parser.add_argument("--skip", nargs="*", default=[], help="leave out contenders whose label has these words")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    names = [name for given in arguments.names for name in workloads.GROUPS.get(given, [given])]
    if missing := [name for name in names if not (workloads.FOLDER / f"{name}.onnx").exists()]:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as exporters:
            list(exporters.map(workloads.export, missing))
    output = arguments.output
    results = json.loads(output.read_text()) if output and output.exists() else {}
    results["hardware"] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for name in names:
        group = next(group for group, members in workloads.GROUPS.items() if name in members)
        results[name] = results.get(name, {}) | {"group": group} | measure(name, arguments)
        if output:
            output.write_text(json.dumps(results, indent=1))
    ours = [each for name in names for label, each in results[name].items() if any(api in label for api in APIS)]
    raise SystemExit(0 if all(each["right"] for each in ours) else "some of anygpu's results are wrong")


if __name__ == "__main__":
    main()
