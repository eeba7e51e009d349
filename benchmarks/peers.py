"""Timing anygpu and its peers on one workload. Every measurement also returns the outputs, to be checked."""

import copy
import statistics
import time
from collections import Counter

import onnxruntime
import torch
import torch._inductor.config

import anygpu

CALLS = 100  # On the device: this many calls, then one synchronisation.


def on_device_ms(call, synchronize):
    """The median of three rounds, after one to warm up. Slow workloads take fewer calls a round."""

    def one_round(calls):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - start) / calls * 1e3

    one_round(3)
    calls = CALLS if one_round(5) < 2 else CALLS // 5
    return statistics.median(one_round(calls) for _ in range(3))


def host_ms(call, seconds=0.3):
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
    tensors = [torch.from_numpy(array).cuda() for array in feeds.values()]
    return copy.deepcopy(model).cuda().to(dtype), [t.to(dtype) if t.is_floating_point() else t for t in tensors]


@torch.no_grad()
def exact(model, feeds, dtype):
    """The reference: the torch module, in float64 where it can be."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    model, inputs = _on_cuda(model, feeds, dtype)
    return _arrays(model(*inputs))


@torch.no_grad()
def torch_cuda(model, feeds, dtype, compiled=False):
    """Launched call by call, and replayed as a CUDA graph where it can be captured. tf32 is off."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    model, inputs = _on_cuda(model, feeds, dtype)
    if compiled:
        torch._inductor.config.freezing = True
        model = torch.compile(model)
    outputs = _arrays(model(*inputs))
    times = {"eager": on_device_ms(lambda: model(*inputs), torch.cuda.synchronize)}
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(*inputs)
        times["graph"] = on_device_ms(graph.replay, torch.cuda.synchronize)
    except RuntimeError:  # The module copies from the host as it runs.
        torch.cuda.synchronize()
    return {"device": min(times.values()), **times}, outputs


def ours(session, feeds):
    outputs = session.run(None, feeds)
    tensors = {name: session.upload(array) for name, array in feeds.items()}
    device = on_device_ms(lambda: session.run_on_device(None, tensors), session.synchronize)
    return {"device": device, "host": host_ms(lambda: session.run(None, feeds))}, outputs


def _through_onnxruntime(path, options, feeds, providers=None):
    """Beside the time, how many nodes of each operator the provider left to the CPU."""
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=0)
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == "CPUExecutionProvider"]
    cpu_nodes = Counter(node.op_type for part in parts for node in part.get_nodes())
    return {"host": host_ms(lambda: session.run(None, feeds)), "cpu_nodes": dict(cpu_nodes)}, session.run(None, feeds)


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
