"""Timing a model on anygpu, and on each of onnxruntime's providers that is installed."""

from __future__ import annotations

import importlib.util
import multiprocessing
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anygpu.compile.fallback import one_line, path_or_bytes
from anygpu.plugin.session import PluginSession
from anygpu.session import InferenceSession
from anygpu_graph.importing.loading import ModelSource

CPU, WEBGPU = "CPUExecutionProvider", "WebGpuExecutionProvider"
NOT_PEERS = ("AzureExecutionProvider", "AnyGpuExecutionProvider")  # The first calls a remote service.
SECONDS, FEWEST_RUNS, MOST_RUNS = 1.0, 5, 1000


@dataclass
class Timing:
    """In seconds. `low` and `high` are the 10th and the 90th percentile."""

    name: str
    load: float | None = None
    first_run: float | None = None
    median: float | None = None
    low: float | None = None
    high: float | None = None
    runs: int = 0
    problem: str = ""
    outputs: list[Any] = field(default_factory=list)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _measure(name: str, load: float | None, run: Callable[[], list[Any]], runs: int | None) -> Timing:
    first, _ = _timed(run)
    second, outputs = _timed(run)
    count = runs or int(np.clip(SECONDS / second, FEWEST_RUNS, MOST_RUNS))
    low, median, high = map(float, np.percentile([_timed(run)[0] for _ in range(count)], [10, 50, 90]))
    return Timing(name, load, None if load is None else first, median, low, high, count, outputs=outputs)


def time_anygpu(
    open_session: Callable[[], InferenceSession | PluginSession], feeds: Mapping[str, Any], runs: int | None
) -> tuple[InferenceSession | PluginSession, list[Timing]]:
    load, session = _timed(open_session)
    if isinstance(session, PluginSession):
        return session, [_measure("anygpu plugin", load, lambda: session.run(None, feeds), runs)]
    timings = [_measure("anygpu", load, lambda: session.run(None, feeds), runs)]
    if all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in (*feeds.values(), *timings[0].outputs)):
        uploaded = {name: session.upload(array) for name, array in feeds.items()}

        def run() -> list[Any]:
            outputs = session.run_on_device(None, uploaded)
            session.synchronize()
            return outputs

        timings.append(_measure("anygpu, data on the device", None, run, runs))
        timings[-1].outputs = [tensor.numpy() for tensor in timings[-1].outputs]
    return session, timings


def time_peers(model: ModelSource, feeds: Mapping[str, Any], runs: int | None) -> list[Timing]:
    """The CPU comes first. Each other provider gets a process of its own, since a missing driver can crash it."""
    import onnxruntime

    source = path_or_bytes(model)
    others = {name: None for name in onnxruntime.get_available_providers() if name not in (CPU, *NOT_PEERS)}
    others |= {WEBGPU: None} if importlib.util.find_spec("onnxruntime_ep_webgpu") else {}
    timings = [_time_provider(CPU, source, feeds, runs)]
    for provider in others:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                timings.append(process.submit(_time_provider, provider, source, feeds, runs).result())
        except BrokenProcessPool:
            timings.append(Timing(_label(provider), problem="it crashed"))
    return timings


def _label(provider: str) -> str:
    return f"onnxruntime {provider.removesuffix('ExecutionProvider')}"


def _time_provider(provider: str, model: Any, feeds: Mapping[str, Any], runs: int | None) -> Timing:
    try:
        load, session = _timed(_opener(provider, model))
        if provider not in session.get_providers():
            return Timing(_label(provider), problem="it found no device")
        return _measure(_label(provider), load, lambda: session.run(None, dict(feeds)), runs)
    except Exception as error:
        return Timing(_label(provider), problem=one_line(error))


def _opener(provider: str, model: Any) -> Callable[[], Any]:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options, providers = onnxruntime.SessionOptions(), [provider]
    options.log_severity_level = 4
    options.add_session_config_entry("anygpu.install", "0")  # Or install() would make this peer one of us.
    if provider not in onnxruntime.get_available_providers():
        plugin = importlib.import_module("onnxruntime_ep_webgpu")
        onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
        if not devices:
            raise LookupError("it found no device")
        options.add_provider_for_devices(devices[:1], {})
        providers = []
    return lambda: onnxruntime.InferenceSession(model, options, providers or None, enable_fallback=False)
