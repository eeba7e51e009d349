"""Measure anygpu beside torch on CUDA and onnxruntime's WebGPU provider, and check every result.

python benchmarks/speed.py models recurrent other_models operators matmul --output speed.json

Workloads compile side by side, each in a process of its own. When all are ready, one at a time is timed.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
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


def attempted(label, action, results):
    """One contender's failure must not lose the others' figures."""
    try:
        return action()
    except Exception as failure:
        results[label] = {"right": False, "failure": str(failure)[:300]}


def prepare(name, arguments, results):
    """Compile and check each contender. Return those that ran."""
    model, path, feeds = workloads.load(name)
    expected, ready = peers.exact(model, feeds, torch.float32 if name in ONLY_FLOAT32 else torch.float64), {}
    for label, make in contenders(name, model, path, feeds, arguments):
        if not any(word in label for word in arguments.skip) and (contender := attempted(label, make, results)):
            error = error_of(contender.outputs, expected)
            results[label] = {"error": error, "right": error <= LARGEST_ERROR[label[-4:]]}
            ready[label] = contender.measure
    return ready


def measure(name, arguments, all_ready, device):
    results = {}
    try:
        ready = prepare(name, arguments, results)
    finally:
        all_ready.wait()
    # cuDNN keeps its choices for each thread, so a new one makes them again, now that the device is quiet.
    with device, ThreadPoolExecutor(1) as thread:
        for label, action in ready.items():
            times = thread.submit(attempted, label, action, results).result()
            results[label] |= times or {}
        for label, result in results.items():
            shown = (
                f"{key} {value:.4g}" if type(value) is float else f"{key} {value}" for key, value in result.items()
            )
            print(f"{name:20}{label:20}", *shown, flush=True)
    return results


def measure_together(names, arguments):
    """Yield each workload's name and results."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(names), spawn) as processes:
        shared = manager.Barrier(len(names)), manager.Lock()
        futures = {processes.submit(measure, name, arguments, *shared): name for name in names}
        for future in as_completed(futures):
            yield futures[future], future.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*workloads.GROUPS, *workloads.WORKLOADS], metavar="NAME")
    parser.add_argument("--output", type=Path, help="a JSON file; results already in it are kept")
    parser.add_argument("--skip", nargs="*", default=[], help="leave out contenders whose label has these words")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many workloads compile at once")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    names = [name for given in arguments.names for name in workloads.GROUPS.get(given, [given])]
    output = arguments.output
    results = json.loads(output.read_text()) if output and output.exists() else {}
    results["hardware"] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for name in names:
        results.setdefault(
            name, {"group": next(group for group, members in workloads.GROUPS.items() if name in members)}
        )
    for first in range(0, len(names), arguments.jobs):
        for name, measured in measure_together(names[first : first + arguments.jobs], arguments):
            results[name] |= measured
            if output:
                output.write_text(json.dumps(results, indent=1))
    ours = [each for name in names for label, each in results[name].items() if any(api in label for api in APIS)]
    raise SystemExit(0 if all(each["right"] for each in ours) else "some of anygpu's results are wrong")


if __name__ == "__main__":
    main()
