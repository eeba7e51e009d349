"""The process that touches the drivers, so that a crash or a hang costs only one step.

    python -m anygpu.tools.doctor.child RESULTS TARGET STEP...

TARGET is an API or a device. Each step's result is a line of JSON in the file RESULTS, since drivers print too.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import sys
from typing import Any

import anygpu
from anygpu.device import discovery
from anygpu.tools.comparison.comparing import judge
from anygpu.tools.comparison.tolerances import tolerances_of
from anygpu.tools.text import device_data
from anygpu_graph.importing.loading import load

from . import speed
from .checks import CHECKS

Result = dict[str, Any]


def list_devices(api: str) -> Result:
    logging.getLogger("anygpu.drivers").addHandler(logging.StreamHandler())
    logging.getLogger("anygpu.drivers").setLevel(logging.INFO)
    found = discovery.devices(api)
    if not found:
        return {"status": "failed", "detail": discovery.why_no_devices(api)}
    return {"devices": list(map(device_data, found))}


def open_device(device: str) -> Result:
    opened = discovery.open_device(device)
    capabilities = opened.capabilities
    values = {field.name: getattr(capabilities, field.name) for field in dataclasses.fields(capabilities)}
    features = {name: getattr(value, "name", value) for name, value in values.items()}  # JSON holds no instruction.
    features |= {"unified_memory": opened.has_unified_memory, "largest_buffer": opened.largest_buffer}
    return {"features": features}


def check_kernels(device: str, name: str) -> Result:
    model, feeds, precision = CHECKS[name]()
    return _verdict(anygpu.compare(model, feeds, device, precision, fallback=False).outputs)


def check_plugin(device: str) -> Result:
    """Against the session's answer, which the check of the same model holds to onnxruntime's."""
    import onnxruntime  # If that fails, the other steps still run.

    model, feeds, precision = CHECKS["gemm"]()
    anygpu.register()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [(anygpu.get_ep_name(), {"device": device})]
    through_plugin = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)
    session = anygpu.InferenceSession(model, device, fallback=False)
    found, expected = ({"y": each.run(None, feeds)[0]} for each in (through_plugin, session))
    return _verdict(judge(found, expected, tolerances_of(load(model), precision, None)))


def _verdict(outputs: list[Any]) -> Result:
    wrong = [
        f"{each.name}: {each.problem or f'error {each.error:.2g}, where {each.tolerance:.2g} is allowed'}"
        for each in outputs
        if not each.ok
    ]
    error = max(each.error for each in outputs)
    return {"status": "wrong", "detail": "; ".join(wrong), "error": error} if wrong else {"error": error}


def take_step(target: str, step: str) -> Result:
    match step:
        case "list":
            return list_devices(target)
        case "open":
            return open_device(target)
        case "plugin":
            return check_plugin(target)
        case "bandwidth":
            return {"value": speed.bandwidth(discovery.find_device(target)), "unit": "GB/s"}
        case "fp32" | "fp16":
            return {"value": speed.gemm(discovery.find_device(target), step), "unit": "GFLOP/s"}
    return check_kernels(target, step)


def main(results: str, target: str, *steps: str) -> None:
    for step in steps:
        try:
            result = {"status": "ok"} | take_step(target, step)
        except Exception as error:
            result = {"status": "failed", "detail": str(error) if isinstance(error, anygpu.Error) else repr(error)}
        with open(results, "a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
