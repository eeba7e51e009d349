"""Layers share a kernel if they compute the same, and only then. conftest.py also rewrites each shared kernel."""

import os

import numpy as np
import onnx
import pytest
from random_graphs import RandomGraph, compiles_slowly, mismatch
from support import build, check, i64, node, normal

import anygpu
from anygpu_kernels.codegen.fingerprint import fingerprint
from anygpu_kernels.codegen.reuse import KernelCache
from anygpu_kernels.context import Context, planning
from anygpu_kernels.schedule.fusion import schedule
from anygpu_kernels.tensor.lazy import computed
from anygpu_shaders.language import F32, Capabilities

f32 = np.float32


@pytest.fixture
def kernels(monkeypatch):
    """The kernel of each dispatch that is planned, by its place among the distinct ones."""
    found, numbers, call_for = [], {}, KernelCache.call_for

    def noting(cache, group):
        dispatch = call_for(cache, group)
        found.append(numbers.setdefault(id(dispatch.kernel), len(numbers)))
        return dispatch

    monkeypatch.setattr(KernelCache, "call_for", noting)
    return found


# An operator, and its constants and attributes: first as two layers have them, and then as a third does.
NEAR_MISSES = {
    "an attribute": ("LeakyRelu", ([], {"alpha": 0.5}), ([], {"alpha": 0.25})),
    "a constant": ("Mul", ([f32(2)], {}), ([f32(3)], {})),
    "the sign of zero": ("Div", ([f32(0.0)], {}), ([f32(-0.0)], {})),
    "an axis": ("Softmax", ([], {"axis": 0}), ([], {"axis": 1})),
    "an offset": ("Slice", ([i64(0), i64(3)], {}), ([i64(1), i64(4)], {})),
    "a mode": ("Pad", ([i64(1, 1, 1, 1)], {"mode": "edge"}), ([i64(1, 1, 1, 1)], {"mode": "reflect"})),
    "a broadcast": ("Add", ([normal(6, 1)], {}), ([normal(1, 6)], {})),
    "a template's loop": ("CumSum", ([np.int64(1)], {"exclusive": 0}), ([np.int64(1)], {"exclusive": 1})),
    "an epilogue": ("Gemm", ([normal(6, 6)], {"alpha": 2.0}), ([normal(6, 6)], {"alpha": 3.0})),
}


@pytest.mark.parametrize("difference", NEAR_MISSES)
def test_a_layer_that_differs_gets_its_own_kernel(device, kernels, difference):
    op_type, usual, other = NEAR_MISSES[difference]
    nodes, feeds, constants = [], {}, {}
    for layer, (arrays, attributes) in enumerate((usual, usual, other)):
        own = {f"c{layer}_{n}": array for n, array in enumerate(arrays)}
        nodes.append(node(op_type, " ".join([f"x{layer}", *own]), f"y{layer}", **attributes))
        feeds[f"x{layer}"] = normal(6, 6, seed=layer)
        constants |= own
    check(device, build(nodes, feeds, constants), feeds)
    assert kernels == [0, 0, 1]


def test_reading_one_tensor_twice_is_not_reading_two(device, kernels):
    feeds = {name: normal(9, seed=seed) for seed, name in enumerate("abcde")}
    nodes = [node("Mul", "a a", "y0"), node("Mul", "b c", "y1"), node("Mul", "e d", "y2")]
    check(device, build(nodes, feeds), feeds)
    assert kernels == [0, 1, 1]


def test_a_shared_kernel_blames_the_node_at_fault(device, kernels):
    feeds = {"x0": normal(5, 3), "x1": normal(5, 3, seed=1), "i0": i64(0, 4), "i1": i64(1, 2)}
    nodes = [node("Gather", f"x{n} i{n}", f"y{n}", name=f"lookup{n}") for n in range(2)]
    session = check(device, build(nodes, feeds), feeds)
    assert kernels == [0, 0]
    for n in range(2):
        with pytest.raises(anygpu.Error, match=f"lookup{n}"):
            session.run(None, feeds | {f"i{n}": i64(0, 9)})


@pytest.mark.parametrize("seed", range(100, 140 if os.environ.get("ANYGPU_TEST_ALL") else 104))
def test_a_random_graph_beside_a_twin_with_one_constant_changed(device, seed):
    if compiles_slowly(device) and seed % 20:
        pytest.skip("PoCL compiles slowly, so it takes a sample")
    graph = RandomGraph(seed)
    model = graph.model(graph.outputs)
    twin = onnx.compose.add_prefix_graph(model.graph, "twin.")
    floats = [each for each in twin.initializer if each.data_type == onnx.TensorProto.FLOAT and not each.dims]
    for tensor in floats[:1]:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * f32(2), tensor.name))
    feeds = {prefix + name: array for name, array in graph.feeds(0).items() for prefix in ("", "twin.")}
    twin.MergeFrom(model.graph)  # The twin comes first, so its kernels are the ones on offer.
    model.graph.CopyFrom(twin)
    session = anygpu.InferenceSession(model, device, graph.precision, fallback=False)
    results = session.run([value.name for value in graph.outputs], feeds)
    assert not any(mismatch(result, value, 0) for value, result in zip(graph.outputs, results))


def key_with(captured):
    """The key of a kernel whose one function closes over this object."""
    with planning(Context(Capabilities(), lambda key, count: 0)):
        (group,) = schedule([computed((4,), F32, lambda index: captured).as_output()])
        found = fingerprint(group)
    return found and found.key


def adder(number):
    return lambda x: x + number


def test_keys_tell_apart_objects_that_python_calls_equal_or_prints_alike():
    table = np.zeros(2000, f32)
    changed = np.where(np.arange(2000) == 1000, f32(1), table)
    objects = [1, 1.0, True, f32(1), "1", 0.0, -0.0, ((1,), 2), ((1, 2),), [(1,), 2], {1: 2}, {2: 1}, abs, min]
    objects += [table, changed, table.view(np.int32), table.reshape(2, -1), adder(1), adder(2), lambda x: x + 1]
    keys = list(map(key_with, objects))
    assert None not in keys
    assert len(set(keys)) == len(objects)
    assert key_with([adder(1), table.copy()]) == key_with([adder(1), table])


def test_a_group_that_holds_an_unknown_object_has_no_key():
    assert key_with(iter([1])) is None
