"""Building small models, and checking them against onnxruntime with fallback off."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import anygpu
from anygpu.device import transfers

IS_SHRUNK = bool(os.environ.get("ANYGPU_LIMITS"))
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def scaled(*shape, depth, seed=1):
    return normal(*shape, seed=seed) / np.float32(depth**0.5)


def i64(*values):
    return np.array(values, np.int64)


def node(op_type, inputs, outputs="y", **attributes):
    """Names may be given as one string with spaces; "_" leaves an input or output out."""
    inputs, outputs = ([n.strip("_") for n in x.split()] if isinstance(x, str) else x for x in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def build(nodes, feeds, constants=None, opset=21, dynamic=None, outputs=None):
    """A model whose outputs are the values that no node reads. `dynamic` maps an input to {axis: name}."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [(dynamic or {}).get(name, {}).get(axis, size) for axis, size in enumerate(array.shape)],
        )
        for name, array in feeds.items()
    ]
    read = {name for each in nodes for name in each.input}
    outputs = outputs or [name for each in nodes for name in each.output if name and name not in read]
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def single(op_type, *arrays, opset=21, **attributes):
    """The model and the feeds for one node."""
    feeds = {f"x{number}": array for number, array in enumerate(arrays)}
    return build([node(op_type, list(feeds), **attributes)], feeds, opset=opset), feeds


def on_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def on_reference(model, feeds):
    """For what onnxruntime lacks or gets wrong."""
    return ReferenceEvaluator(model).run(None, feeds)


def assert_same(found, expected, tolerance=None):
    """Shapes, types and integers exactly; floats within `tolerance`, both relative and absolute."""
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.name in TOLERANCES:
            bound = tolerance or TOLERANCES[ours.dtype.name]
            np.testing.assert_allclose(ours.astype(np.float64), theirs.astype(np.float64), rtol=bound, atol=bound)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(device, model, feeds, tolerance=None, reference=on_onnxruntime, **options):
    """Run with fallback off, compare, and return the session."""
    session = anygpu.InferenceSession(model, device, fallback=False, **options)
    assert_same(session.run(None, feeds), reference(model, feeds), tolerance)
    return session


def plans_of(session):
    return session._model.plans


def kernels_of(session):
    """The names of the kernels in all the session's plans."""
    if IS_SHRUNK:
        pytest.skip("a device with few bindings fuses less")
    executables = [plan.executable for plan in plans_of(session)]
    return [each.kernels[dispatch.kernel].name for each in executables for dispatch in each.dispatches]


def waits_in_a_run(session, feeds, monkeypatch):
    session.run(None, feeds)
    device, waits = session._engine.device, []
    wait = device.wait
    monkeypatch.setattr(device, "wait", lambda ticket=None: waits.append(ticket) or wait(ticket))
    # A wait is left out if the work is seen to be done already, which depends on the device's speed.
    monkeypatch.setattr(transfers, "wait_for_downloads", lambda device, ticket: device.wait(ticket))
    session.run_on_device(None, feeds)
    monkeypatch.undo()
    return len(waits)
