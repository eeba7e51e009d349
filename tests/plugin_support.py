"""Opening an onnxruntime session on our provider, and finding where its nodes really run."""

import onnx
import onnxruntime
from onnx import helper, numpy_helper
from support import node

import anygpu
from anygpu.device.discovery import open_device
from anygpu.plugin import provider

ON_CPU = ("Optional", "OptionalGetElement")


def through_cpu(source, target):
    """Two nodes that have no kernels, and change nothing."""
    return [node("Optional", source, f"{target}.wrapped"), node("OptionalGetElement", f"{target}.wrapped", target)]


def subgraph(nodes, inputs, outputs, **constants):
    inputs, outputs = ([helper.make_tensor_value_info(*each) for each in side] for side in (inputs, outputs))
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    return helper.make_graph(nodes, "body", inputs, outputs, weights)


def session_options(fallback=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fallback)))
    return options


def placement(session):
    """The operator types of each group that we took, and those of the nodes that run on the CPU."""
    groups, on_cpu = [], []
    for part in session.get_provider_graph_assignment_info():
        op_types = [each.op_type for each in part.get_nodes()]
        if part.ep_name == anygpu.get_ep_name():
            groups.append(op_types)
        else:
            on_cpu += op_types
    return groups, on_cpu


def plugin_session(model, device, on_cpu=(), **options):
    """A session for a path or a ModelProto. All its nodes are ours, but for the operator types in `on_cpu`."""
    anygpu.register()
    session = onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model,
        session_options(fallback=bool(on_cpu)),
        providers=[(anygpu.get_ep_name(), {"device": device, **options})],
        enable_fallback=0,
    )
    groups, left = placement(session)
    assert groups
    assert set(left) == set(on_cpu)
    return session


def newest_partitions():
    """What runs each group of nodes, in the session that was opened last."""
    return list(provider._providers.values())[-1].partitions


def ep_device(device):
    anygpu.register()
    wanted = open_device(device).info.id
    return next(each for each in onnxruntime.get_ep_devices() if each.ep_metadata.get("device") == wanted)


def place_of(device):
    info = ep_device(device).memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)
    return "gpu", info.device_id, info.device_vendor_id


def on_device(device, array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, *place_of(device))


def run_bound(session, source, target, **others):
    """Run with `source` as x and `target` as y. Other inputs are arrays."""
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", source)
    for name, array in others.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", target)
    session.run_with_iobinding(binding)
