"""Examining every driver and device within a time limit. The result is plain data, which `--json` prints as it is."""

from __future__ import annotations

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from anygpu.device.advice import API_NAMES, driver_advice
from anygpu.device.discovery import APIS, KINDS

from . import installation
from .checks import CHECKS
from .isolation import take_steps

SPEEDS = ("bandwidth", "fp32", "fp16")
FAULTS = ("wrong", "failed", "crashed")
# Loaders say why they skip a driver only when asked.
ASK_LOADERS = {"VK_LOADER_DEBUG": "error,warn", "OCL_ICD_DEBUG": "1", "OCL_ICD_ENABLE_TRACE": "1"}
# Khronos' OpenCL loader also traces, as a failure, each place where it looks and finds nothing.
COMPLAINT = re.compile("failed to load (library|driver)|^(?!.*KHR ICD trace).*(error|fail|warn|left out)", re.I)
MOST_COMPLAINTS = 12

Data = dict[str, Any]


def examine(seconds: float) -> Data:
    deadline = time.monotonic() + seconds
    unfit = installation.onnxruntime_unfit()
    checks = [*CHECKS] if unfit else [*CHECKS, "plugin"]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        drivers = dict(zip(APIS, threads.map(lambda api: _list_devices(api, deadline), APIS)))
        listed = [device for driver in drivers.values() for device in driver.pop("devices", ())]
        listed.sort(key=lambda device: KINDS.index(device["kind"]))
        devices = list(threads.map(lambda device: _check(device, checks, deadline), listed))
    for device in devices:  # One at a time, since both APIs may reach the same GPU.
        device["speed"] = take_steps(device["id"], SPEEDS, deadline).results if device["features"] else {}
    advice = [unfit, installation.onnxruntime_overwritten()]
    if not any(device["is_gpu"] for device in devices):
        advice.append(f"no GPU was found: {driver_advice(software=not devices)}")
    statuses = {f"listing {API_NAMES[api]}'s devices": driver["status"] for api, driver in drivers.items()}
    faults = [name for name, status in statuses.items() if status == "crashed"]  # To offer no device is no fault.
    for device in devices:
        results = device["checks"] | device["speed"]
        own = {f"{step} on {device['id']}": result["status"] for step, result in results.items()}
        faults += [name for name, status in own.items() if status in FAULTS]
        statuses |= own
    return {
        "ok": bool(devices) and not faults,
        "faults": faults,
        "complete": "timed out" not in statuses.values(),
        "system": installation.describe_system(),
        "advice": list(filter(None, advice)),
        "drivers": drivers,
        "devices": devices,
    }


def _list_devices(api: str, deadline: float) -> Data:
    results, printed = take_steps(api, ["list"], deadline, ASK_LOADERS)
    complaints = list(dict.fromkeys(filter(COMPLAINT.search, printed)))
    return results["list"] | {"messages": complaints[:MOST_COMPLAINTS]}


def _check(device: Data, checks: list[str], deadline: float) -> Data:
    results = take_steps(device["id"], ["open", *checks], deadline).results
    return device | {"features": results["open"].pop("features", None), "checks": results}
