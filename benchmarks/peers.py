"""anygpu and its peers on one workload. Each contender first compiles and runs it, and is timed later."""

import copy
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import onnxruntime
import torch
import torch._inductor.config

import anygpu

ROUNDS = 5
ROUND_SECONDS = 0.03  # On the device: calls for about this long, then one synchronisation.


class Contender(NamedTuple):
    outputs: list
    measure: Callable[[], dict]


def on_device_ms(call, synchronize):
    """The median of several rounds, after one to warm up."""

    def one_round(calls):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - start) / calls

    one_round(2)
    calls = max(int(ROUND_SECONDS / one_round(4)), 4)
    one_round(calls)
    return statistics.median(one_round(calls) for _ in range(ROUNDS)) * 1e3


def host_ms(call, seconds=0.15):
    """The median of single calls from numpy to numpy."""
    call(), call()
    times = []
    while len(times) < 3 or (sum(times) < seconds and len(times) < 500):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def _arrays(outputs):
    return [tensor.double().cpu().numpy() for tensor in (outputs if isinstance(outputs, tuple) else [outputs])]


def _on_cuda(model, feeds, dtype):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    tensors = [torch.from_numpy(array).cuda() for array in feeds.values()]
    return copy.deepcopy(model).cuda().to(dtype), [t.to(dtype) if t.is_floating_point() else t for t in tensors]


@torch.no_grad()
def exact(model, feeds, dtype):
    """The reference: the torch module, in float64 where it can be."""
    model, inputs = _on_cuda(model, feeds, dtype)
    outputs = _arrays(model(*inputs))
    del model, inputs
    torch.cuda.empty_cache()  # Other workloads share the device.
    return outputs


@torch.no_grad()
def torch_cuda(model, feeds, dtype, compiled=False):
    """Launched call by call, and replayed as a CUDA graph where it can be captured. tf32 is off."""
    model, inputs = _on_cuda(model, feeds, dtype)
    if compiled:
        torch._inductor.config.freezing = True
        torch._inductor.config.compile_threads = 3  # Other workloads compile beside this one.
        model = torch.compile(model)

    @torch.no_grad()
    def measure():
        torch.backends.cudnn.benchmark = True
        times = {"eager": on_device_ms(lambda: model(*inputs), torch.cuda.synchronize)}
        try:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                model(*inputs)
            times["graph"] = on_device_ms(graph.replay, torch.cuda.synchronize)
        except RuntimeError:  # The module copies from the host as it runs.
            torch.cuda.synchronize()
        return {"device": min(times.values()), **times}

    return Contender(_arrays(model(*inputs)), measure)


def ours(session, feeds):
    def measure():
        tensors = {name: session.upload(array) for name, array in feeds.items()}
        device = on_device_ms(lambda: session.run_on_device(None, tensors), session.synchronize)
        return {"device": device, "host": host_ms(lambda: session.run(None, feeds))}

    return Contender(session.run(None, feeds), measure)


def _through_onnxruntime(path, options, feeds, providers=None):
    """Beside the time, how many nodes of each operator the provider left to the CPU."""
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=0)
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == "CPUExecutionProvider"]
    cpu_nodes = dict(Counter(node.op_type for part in parts for node in part.get_nodes()))

    def measure():
        return {"host": host_ms(lambda: session.run(None, feeds)), "cpu_nodes": cpu_nodes}

    return Contender(session.run(None, feeds), measure)


def plugin(path, feeds, device):
    anygpu.register()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [(anygpu.get_ep_name(), {"device": device})]
    return _through_onnxruntime(path, options, feeds, providers)


def webgpu(path, feeds):
    import onnxruntime_ep_webgpu as package

    def devices():
        return [each for each in onnxruntime.get_ep_devices() if each.ep_name == package.get_ep_name()]

    if not devices():
        onnxruntime.register_execution_provider_library("webgpu", package.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices(devices()[:1], {})
    return _through_onnxruntime(path, options, feeds)
