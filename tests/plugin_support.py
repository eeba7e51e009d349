"""Opening an onnxruntime session on our provider, and finding where its nodes really run."""

import onnx
import onnxruntime

import anygpu
from anygpu.plugin import provider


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
        op_types = [node.op_type for node in part.get_nodes()]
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
