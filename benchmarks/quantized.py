"""Time quantised models beside their float32 and float16 forms, with and without tensor cores, and check the results.

python benchmarks/quantized.py

The models are the workloads, after onnxruntime's quantiser. A result is right if it is no further from onnxruntime's
than twice what quantising moved onnxruntime's own. The two round a few values differently, and deep models spread that.
"""

import argparse
import logging
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import onnx
import onnxruntime

import anygpu

# Each workload's form: the format of a static quantisation and the type of its activations, or None for a dynamic one.
FORMS = {"resnet50_b32": ("QDQ", "QInt8"), "mobilenet_v2_b32": ("QOperator", "QUInt8"), "minilm_b32": None}
APIS = ("vulkan", "opencl")
# By ANYGPU_LIMITS. float32 never uses tensor cores.
FLOAT_KINDS = {"": ["fp16"], "tile": ["fp32", "fp16"]}
WARMING_SECONDS = 1  # An idle GPU lowers its clocks.


def integer_kinds(name):
    """A dynamic model has floats between its layers, so `precision` matters to it."""
    return ["int8"] if FORMS[name] else ["int8", "int8 fp16"]


def cases_of(names, apis, limits):
    return [
        (name, api, limits, kind)
        for name, api in product(names, apis)
        for kind in FLOAT_KINDS[limits] + integer_kinds(name)
    ]


def feeds_of(path):
    return dict(np.load(path.with_suffix(".npz")))


def on_onnxruntime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, products would saturate.
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)[0]


def quantize(source, target, form):
    from onnxruntime import quantization

    logging.disable(logging.WARNING)  # It advises on every model.
    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser transposes some weights, and then finds their old shapes.
    if form is None:
        return quantization.quantize_dynamic(model, target)

    class OneBatch(quantization.CalibrationDataReader):
        batches = iter([feeds_of(source)])

        def get_next(self):
            return next(self.batches, None)

    options = {"quant_format": quantization.QuantFormat[form[0]], "activation_type": quantization.QuantType[form[1]]}
    quantization.quantize_static(model, target, OneBatch(), per_channel=True, **options)


def prepare(name):
    """The float model's file, and the quantised one's."""
    import workloads

    source = workloads.export(name)
    if not (target := source.with_suffix(".int8.onnx")).exists():
        quantize(source, target, FORMS[name])
    return source, target


def references(files):
    return [on_onnxruntime(path, feeds_of(files[0])) for path in files]


def session_for(files, api, kind):
    path, precision = files["int8" in kind], "fp16" if "fp16" in kind else "fp32"
    return anygpu.InferenceSession(path, api, precision, fallback=False)


def first_run(files, api, limits, kind):
    """It also fills the cache, so that nothing compiles while anything is timed."""
    os.environ["ANYGPU_LIMITS"] = limits
    return session_for(files, api, kind).run(None, feeds_of(files[0]))[0]


def timings(models, apis, limits):
    import peers

    os.environ["ANYGPU_LIMITS"], runs = limits, {}
    for name, api, _, kind in cases_of(models, apis, limits):
        files = models[name]
        session = session_for(files, api, kind)
        tensors = {key: session.upload(array) for key, array in feeds_of(files[0]).items()}
        session.run_on_device(None, tensors)
        runs[name, api, limits, kind] = lambda s=session, t=tensors: s.run_on_device(None, t), session.synchronize
    end = time.perf_counter() + WARMING_SECONDS
    while time.perf_counter() < end:
        peers.on_device_ms(*next(iter(runs.values())))
    return {key: peers.on_device_ms(*run) for key, run in runs.items()}


def distance(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def report(models, apis, ms, outputs, expected):
    """Print the table, and return whether every result is right."""
    print("| Model | API | fp32 | fp16 | int8 | int8's time over fp16's ", end="")
    print("| fp16, `tile` | int8, `tile` | Its speed over fp32's | Error | Quantising's own |")
    print("|---|---|" + "--:|" * 9)
    is_right = True
    rows = [(name, kind) for name in models for kind in integer_kinds(name)]
    for (name, kind), api in product(rows, apis):
        half, integer = (ms[name, api, "", each] for each in ("fp16", kind))
        single, plain_half, plain_integer = (ms[name, api, "tile", each] for each in ("fp32", "fp16", kind))
        real, quantized = expected[name]
        error, noise = (
            max(distance(outputs[name, api, each, kind], quantized) for each in FLOAT_KINDS),
            distance(quantized, real),
        )
        is_right &= error <= 2 * noise
        cells = [f"{name}, {FORMS[name][0] if FORMS[name] else 'dynamic'}{kind.removeprefix('int8')}", api]
        cells += [f"{single:.2f}", f"{half:.2f}", f"{integer:.2f}", f"{integer / half:.2f}"]
        cells += [f"{plain_half:.2f}", f"{plain_integer:.2f}", f"{single / plain_integer:.2f}"]
        print("|", " | ".join([*cells, f"{error:.1e}", f"{noise:.1e}"]), "|")
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", choices=FORMS, help="by default, all")
    parser.add_argument("--api", action="append", choices=APIS, help="by default, both")
    arguments = parser.parse_args()
    names, apis = arguments.model or list(FORMS), arguments.api or APIS
    # A device reads its limits when it is opened, so each task gets a new process.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        models = dict(zip(names, pool.map(prepare, names)))
        cases = [case for limits in FLOAT_KINDS for case in cases_of(names, apis, limits)]
        cases.sort(key=lambda case: (case[1] != "opencl", "int8" not in case[3]))  # The slowest to compile go first.
        started = {case: pool.submit(first_run, models[case[0]], *case[1:]) for case in cases}
        expected = dict(zip(names, pool.map(references, models.values())))
        outputs = {case: job.result() for case, job in started.items()}
        ms = {
            key: each
            for limits in FLOAT_KINDS
            for key, each in pool.submit(timings, models, apis, limits).result().items()
        }
    raise SystemExit(0 if report(models, apis, ms, outputs, expected) else "some of anygpu's results are wrong")


if __name__ == "__main__":
    main()
