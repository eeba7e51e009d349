"""The plugin inside onnxruntime: devices, options, what it claims, and its errors."""

import dataclasses
import gc
import importlib.metadata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from plugin_support import ON_CPU, newest_partitions, placement, plugin_session, session_options, subgraph, through_cpu
from support import assert_same, build, i64, node, normal, on_onnxruntime
from text_models import parsed

import anygpu
from anygpu.execute.fallbacks import FallbackWarning
from anygpu.plugin import converting
from anygpu.plugin.session import PluginSession
from anygpu_kernels.operators import registry

NAME = "AnyGpuExecutionProvider"
X = {"x": normal(3, 4)}

pytestmark = pytest.mark.filterwarnings("ignore::anygpu.execute.fallbacks.FallbackWarning")


@pytest.fixture(autouse=True)
def registered():
    anygpu.register()


def affine(feeds=X):
    nodes = [node("Mul", "x w", "scaled", name="scale"), node("Tanh", "scaled", name="squash")]
    return build(nodes, feeds, {"w": normal(4, seed=1)}, dynamic={"x": {0: "rows"}})


def assert_runs(session, model, feeds, tolerance=None):
    for _ in range(3):  # onnxruntime plans its memory from the second run on.
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), tolerance)


def open_plainly(model, **options):
    """As a user would, with onnxruntime free to fall back."""
    return onnxruntime.InferenceSession(model.SerializeToString(), session_options(), providers=[(NAME, options)])


def our_devices():
    return {each.ep_metadata["device"]: each for each in onnxruntime.get_ep_devices() if each.ep_name == NAME}


# Devices and options


def test_each_device_shows_once_and_software_never_as_a_gpu():
    anygpu.register()
    assert anygpu.get_ep_name() == NAME in onnxruntime.get_available_providers()
    listed = [(e.ep_metadata["device"], e.device.type.name) for e in onnxruntime.get_ep_devices() if e.ep_name == NAME]
    expected = [(info.id, "GPU" if info.is_gpu else "CPU") for info in anygpu.devices()]
    assert sorted(each for each in listed if each != ("cpu", "CPU")) == sorted(expected)


@pytest.mark.parametrize("policy", ["DEFAULT", "PREFER_CPU", "PREFER_GPU", "MAX_EFFICIENCY"])
def test_no_policy_selects_a_software_driver(policy):
    options = session_options()
    options.set_provider_selection_policy(getattr(onnxruntime.OrtExecutionProviderDevicePolicy, policy))
    assert_runs(session := onnxruntime.InferenceSession(affine().SerializeToString(), options), affine(), X)
    is_ours = policy == "PREFER_GPU" and any(info.is_gpu for info in anygpu.devices())
    assert placement(session) == (([["Mul", "Tanh"]], []) if is_ours else ([], ["Mul", "Tanh"]))


def test_gpu_means_the_cpu_provider_where_there_is_none(monkeypatch):
    software = [info for info in anygpu.devices() if not info.is_gpu]
    monkeypatch.setattr("anygpu.device.discovery.devices", lambda api=None: software)
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    with pytest.warns(FallbackWarning, match="running on the CPU, because no GPU was found") as caught:
        session = open_plainly(affine(), device="gpu")
    assert len(caught) == 1
    assert placement(session) == ([], ["Mul", "Tanh"])
    assert_runs(session, affine(), {"x": normal(40_000, 4)})
    with pytest.raises(Fail, match="no GPU was found"):
        open_plainly(affine(), device="gpu", fallback=False)


def test_the_version_is_the_packages():
    assert {each.ep_metadata["version"] for each in our_devices().values()} == {importlib.metadata.version("anygpu")}


def test_every_way_of_choosing_a_device(device):
    info = anygpu.InferenceSession(affine(), device).device
    options = session_options(fallback=False)
    options.add_provider_for_devices([our_devices()[info.id]], {"precision": "fp16"})
    for precision, open_session in (
        ("fp16", lambda: onnxruntime.InferenceSession(affine().SerializeToString(), options)),
        ("fp32", lambda: open_plainly(affine(), device_id=our_devices()[info.id].device.device_id)),
        ("fp32", lambda: plugin_session(affine(), device)),
    ):
        assert_runs(session := open_session(), affine(), X, 2e-3)
        assert placement(session) == ([["Mul", "Tanh"]], [])
        (partition,) = newest_partitions()
        assert (partition.model.engine.device.info, partition.model.loader.options.precision) == (info, precision)


def test_the_environment_names_the_default_device(device, monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", device)
    assert_runs(session := open_plainly(affine()), affine(), X)
    assert placement(session) == ([["Mul", "Tanh"]], [])
    (partition,) = newest_partitions()
    assert partition.model.engine.device.info.id.startswith(device)


@pytest.mark.parametrize("names", [["first", "second"], "first, second"])
def test_options_reach_each_partition(device, names):
    model = build([node("Exp", "x", "a", name="first"), *through_cpu("a", "b"), node("Abs", "b", name="second")], X)
    session = plugin_session(model, device, ON_CPU, precision="fp16", keep_fp32=names, tune=True)
    options = [partition.model.loader.options for partition in newest_partitions()]
    assert sorted((*each.keep_fp32, each.tune) for each in options) == [("first", True), ("second", True)]
    assert_runs(session, model, X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "precision must be 'fp32' or 'fp16', not 'int3'"),
        ({"percision": "fp16"}, "there is no option 'percision'"),
        ({"device": "vulkan:99"}, "there is no device 'vulkan:99'"),
        ({"device": "metal"}, "there is no device 'metal'"),
        ({"memory_limit": "1 GB"}, "memory_limit must be a positive number of bytes"),
        ({"tune": "perhaps"}, "tune must be True or False"),
        ({"keep_fp32": "nobody"}, "keep_fp32 names no node that the model runs: 'nobody'"),
        ({"keep_fp32": "['open"}, "keep_fp32 must be a list"),
    ],
)
def test_a_bad_option_is_named_and_never_becomes_a_cpu_run(options, message):
    with pytest.raises(Fail, match=message):
        open_plainly(affine(), **options)


def test_a_fault_while_claiming_never_becomes_a_cpu_run(monkeypatch):
    monkeypatch.setattr("anygpu.plugin.provider.claim_for", lambda *_: 1 / 0)
    with pytest.raises(Fail, match="ZeroDivisionError"):
        open_plainly(affine())


# What is claimed


def test_nodes_left_to_onnxruntime_are_reported(device):
    model = build([node("Exp", "x", "a"), *through_cpu("a", "y")], X)
    with pytest.warns(FallbackWarning, match=r"2 of the model's nodes .*Optional") as caught:
        open_plainly(model, device=device)
    assert len(caught) == 1
    for refused in (model, build(through_cpu("x", "y"), X)):
        with pytest.raises(Fail, match=r"Optional node .* would run on the CPU, and fallback is off"):
            open_plainly(refused, device=device, fallback=False)
    with pytest.raises(Fail, match="fallback to CPU EP has been explicitly disabled"):
        plugin_session(model, device)


def test_a_node_stays_reported_when_the_graph_is_offered_again(device, monkeypatch):
    """onnxruntime gives the strings to its CPU provider, inlines the function that we leave, and asks again."""
    monkeypatch.setattr("anygpu.plugin.claiming._definition_runs", lambda *_: False)
    feeds = X | {"labels": i64(0, 3, 1)}
    model = build([node("Cast", "x", "text", to=8), node("NegativeLogLikelihoodLoss", "x labels")], feeds)
    with pytest.raises(Fail, match=r"Cast node .* would run on the CPU, and fallback is off"):
        open_plainly(model, device=device, fallback=False)


def test_an_attribute_that_only_onnxruntime_knows_is_ignored_at_its_default(device, monkeypatch):
    gelu = registry.OPERATORS["com.microsoft", "QuickGelu"]
    known = [each for each in gelu.signature.parameters.values() if each.name != "alpha"]
    older = dataclasses.replace(gelu, signature=gelu.signature.replace(parameters=known))
    monkeypatch.setitem(registry.OPERATORS, ("com.microsoft", "QuickGelu"), older)
    converting._defaults.cache_clear()
    try:
        plugin_session(build([node("QuickGelu", "x", domain="com.microsoft")], X), device)
        with pytest.raises(Fail, match="the attribute 'alpha' is not supported"):
            open_plainly(build([node("QuickGelu", "x", domain="com.microsoft", alpha=3.0)], X), fallback=False)
    finally:
        converting._defaults.cache_clear()


def test_what_a_kernel_objects_to_while_planning_is_a_reported_fallback(device, monkeypatch):
    def objecting(*inputs, **attributes):
        raise anygpu.Error("it cannot take this shape")

    tanh = dataclasses.replace(registry.OPERATORS["", "Tanh"], function=objecting)
    monkeypatch.setitem(registry.OPERATORS, ("", "Tanh"), tanh)
    session = open_plainly(affine(), device=device)
    with pytest.warns(FallbackWarning, match="Tanh"):
        assert_runs(session, affine(), X)
    with pytest.raises(Fail, match="it cannot take this shape"):
        open_plainly(affine(), device=device, fallback=False).run(None, X)


def test_groups_are_as_large_as_is_valid(device):
    nodes = [node("Exp", "x", "a"), node("Abs", "x", "beside"), *through_cpu("a", "b"), node("Add", "a b", "c")]
    nodes += [node("DequantizeLinear", "q step", "w"), node("Mul", "c w", "y"), node("Neg", "beside", "z")]
    model = build(nodes, X, {"q": np.arange(4, dtype=np.int8), "step": np.float32(0.5)})
    session = plugin_session(model, device, ON_CPU)
    groups = sorted(map(sorted, placement(session)[0]))
    assert groups == [["Abs", "Exp", "Neg"], ["Add", "DequantizeLinear", "Mul"]]
    assert_runs(session, model, X)


def test_functions_and_operators_that_onnx_defines_by_others(device):
    body = [node("Exp", "a", "e"), node("Sub", "e a", "b")]
    function = helper.make_function("local", "Own", ["a"], ["b"], body, [helper.make_opsetid("", 21)])
    feeds = X | {"labels": i64(0, 3, 1)}
    model = build([node("Own", "x", "a", domain="local"), node("SoftmaxCrossEntropyLoss", "a labels")], feeds)
    model.functions.append(function)
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert_runs(plugin_session(model, device), model, feeds)


def test_attributes_of_every_kind_and_omitted_values(device):
    feeds = {"x": normal(1, 1, 3, 4), "shape": i64(2, 3)}
    nodes = [node("Resize", "x _ scales", "a", mode="linear"), node("LeakyRelu", "a", "b", alpha=0.25)]
    nodes += [node("Transpose", "b", perm=[3, 1, 0, 2])]
    nodes += [node("ConstantOfShape", "shape", "z", value=numpy_helper.from_array(i64(7)))]
    model = build(nodes, feeds, {"scales": np.float32([1, 1, 2, 2])})
    assert_runs(plugin_session(model, device), model, feeds)


def test_strings_stay_with_onnxruntime(device):
    feeds = {"words": np.array(["b", "a", "?"], object)}
    keys = helper.make_tensor("keys", TensorProto.STRING, [2], [b"a", b"b"])
    encode = node("LabelEncoder", "words", "x", domain="ai.onnx.ml", keys_tensor=keys, values_floats=[1.0, 2.0])
    nodes = [encode, node("Exp", "x"), node("Concat", "words more", "all", axis=0)]
    model = build(nodes, feeds, {"more": np.array(["c"], object)})
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 4))
    assert_runs(plugin_session(model, device, ["LabelEncoder", "Concat"]), model, feeds)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_if(device, is_mixed):
    """The branches read an input and a weight from outside, and each has a weight of its own under one name."""

    def branch(op_type, seed):
        nodes = [node(op_type, "a w", "b"), *(through_cpu("b", "c") if is_mixed else [node("Neg", "b", "c")])]
        return subgraph([*nodes, node("Mul", "c own", "d")], [], [("d", 1, None)], own=normal(40, seed=seed))

    feeds = {"x": normal(3, 40), "flag": np.array(True)}
    choice = node("If", "flag", "chosen", then_branch=branch("Add", 2), else_branch=branch("Sub", 3))
    model = build([node("Exp", "x", "a"), choice, node("Abs", "chosen")], feeds, {"w": normal(40)}, outputs=["y"])
    session = plugin_session(model, device, ["If", *ON_CPU] if is_mixed else ())
    assert len(newest_partitions()) == (6 if is_mixed else 1)
    for flag in (True, False):
        assert_runs(session, model, feeds | {"flag": np.array(flag)})


@pytest.mark.parametrize("is_mixed", [False, True])
def test_loop(device, is_mixed):
    nodes = [node("Mul", "state w", "a"), *(through_cpu("a", "b") if is_mixed else [node("Neg", "a", "b")])]
    nodes += [node("Add", "b x", "next"), node("Abs", "next", "row"), node("Identity", "on", "still")]
    inputs = [("turn", TensorProto.INT64, []), ("on", TensorProto.BOOL, []), ("state", 1, [3, 4])]
    body = subgraph(nodes, inputs, [("still", TensorProto.BOOL, []), ("next", 1, [3, 4]), ("row", 1, [3, 4])])
    feeds = X | {"count": np.array(4)}
    model = build([node("Loop", "count yes x", "last rows", body=body)], feeds, {"w": normal(4), "yes": np.array(True)})
    session = plugin_session(model, device, ["Loop", *ON_CPU] if is_mixed else ())
    assert len(newest_partitions()) == (2 if is_mixed else 1)
    assert_runs(session, model, feeds)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_what_stays_on_the_cpu_inside_a_loop_is_listed(device, is_mixed):
    """The sequence is the model's output. In a mixed body, a group takes what does not touch it."""
    middle = "o = Optional(a) b = OptionalGetElement(o)" if is_mixed else "b = Abs(a)"
    model = parsed(f"""g (float[3,4] x, int64 count) => (seq(float[3,4]) rows) {{
        none = SequenceEmpty()
        rows = Loop(count, "", none) <body = b (int64 n, bool go, seq(float[3,4]) s) => (bool on, seq(float[3,4]) t) {{
            on = Identity(go) a = Neg(x) {middle} t = SequenceInsert(s, b) }}> }}""")
    session = PluginSession(model, device)
    inside = {*ON_CPU} if is_mixed else {"Identity", "Neg", "Abs"}
    assert sorted(each.op_type for each in session.cpu_nodes) == sorted(
        {"SequenceEmpty", "SequenceInsert", *([] if is_mixed else ["Loop"]), *inside}
    )
    assert len(session.run(None, X | {"count": np.array(2)})[0]) == 2


def test_bodies_that_share_a_name_are_each_listed(device):
    loop = """<body = b (int64 n, bool go, seq(float[3,4]) s) => (bool on, seq(float[3,4]) t) {
        on = Identity(go) o = Optional(x) b = OptionalGetElement(o) t = SequenceInsert(s, b) }>"""
    model = parsed(f"""g (float[3,4] x, int64 count) => (seq(float[3,4]) rows) {{
        none = SequenceEmpty() some = Loop(count, "", none) {loop} rows = Loop(count, "", some) {loop} }}""")
    listed = [each.op_type for each in PluginSession(model, device).cpu_nodes]
    assert listed.count("SequenceInsert") == listed.count("Optional") == 2


def test_sequence_map(device):
    body = subgraph([node("Neg", "u", "v")], [("u", 1, [None])], [("v", 1, [None])])
    nodes = [node("SplitToSequence", "x", "rows", keepdims=0), node("SequenceMap", "rows", "mapped", body=body)]
    model = build([*nodes, node("ConcatFromSequence", "mapped", axis=0)], X)
    assert_runs(open_plainly(model, device=device), model, X)


@pytest.mark.parametrize(("columns", "as_bytes"), [(4, False), (6000, True)])
def test_ort_format_with_nodes_on_the_cpu(device, tmp_path, columns, as_bytes):
    """onnxruntime inserts no copies into such a model, so its own nodes read our inputs and results in place."""
    feeds = {"x": np.round(normal(3, columns) * 9)}
    nodes = [node("Abs", "x", "a"), node("Cast", "a", "a.text", to=8), node("Cast", "a.text", "b", to=1)]
    nodes += [node("Cast", "x", "x.text", to=8), node("Cast", "x.text", "c", to=1), node("Sum", "a b c", "d")]
    nodes += [node("Neg", "d", "e"), node("Cast", "e", "e.text", to=8), node("Cast", "e.text", "f", to=1)]
    nodes += [node("Add", "e f")]
    model, options = build(nodes, feeds, outputs=["y", "a"]), session_options()
    options.optimized_model_filepath = str(path := tmp_path / "model.ort")
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    source = path.read_bytes() if as_bytes else path
    session = onnxruntime.InferenceSession(source, session_options(), [(NAME, {"device": device})])
    assert len(newest_partitions()) == 2
    assert_runs(session, model, feeds)


def test_an_input_with_a_default(device):
    model = affine()
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [4]))
    session = plugin_session(model, device)
    assert_runs(session, model, X)
    assert_runs(session, model, X | {"w": normal(4, seed=5)})


# Weights


@pytest.mark.parametrize("is_external", [False, True])
def test_a_weight_is_a_view_that_goes_to_the_device_once(device, is_external, tmp_path):
    feeds, weight = {"x": normal(500, 600)}, normal(500, 600, seed=1)
    model = build([node("Mul", "x w", "a"), *through_cpu("a", "b"), node("Add", "b w")], feeds, {"w": weight})
    expected = on_onnxruntime(model, feeds)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=is_external)
    session = plugin_session(tmp_path / "model.onnx", device, ON_CPU)
    gc.collect()
    assert_same(session.run(None, feeds), expected)
    first, second = (each.model.plans[0] for each in newest_partitions())
    assert first._weights == second._weights and len(first.engine.weights) == 1
    on_host = first._buffers.build(first.executable.weights[0])
    assert not on_host.flags.owndata
    np.testing.assert_array_equal(on_host.reshape(weight.shape), weight)


def test_add_initializer_replaces_a_weight(device):
    def product(w):
        return build([node("MatMul", "x w", "a"), node("Add", "a b")], X, {"w": w, "b": normal(3, 400, seed=2)})

    model = product(normal(4, 400))
    for seed in (3, 4):
        options, replacement = session_options(fallback=False), normal(4, 400, seed=seed)
        options.add_initializer("w", value := onnxruntime.OrtValue.ortvalue_from_numpy(replacement))
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, [(NAME, {"device": device})])
        assert_runs(session, product(value.numpy()), X)


# Running


def test_dynamic_shapes_share_kernels(device):
    session = plugin_session(affine(), device)
    (partition,) = newest_partitions()
    for rows in (5, 9, 6, 11):
        assert_runs(session, affine(), {"x": normal(rows, 4)})
    assert len(partition.model.plans) == 1
    for rows in (0, 1, 40_000):
        assert_runs(session, affine(), {"x": normal(rows, 4)})


def test_outputs_that_need_no_kernel(device):
    model = build([node("Shape", "x", "shape"), node("Flatten", "x", axis=0)], X, dynamic={"x": {0: "rows"}})
    assert_runs(plugin_session(model, device), model, X)


def test_threads_on_several_sessions(device):
    sessions, weight = [plugin_session(affine(), device) for _ in range(2)], normal(4, seed=1)

    def work(seed):
        for turn in range(30):
            x = normal(2 + turn % 3 * 10_000, 4, seed=seed)
            assert_same(sessions[seed % 2].run(None, {"x": x}), [np.tanh(x * weight)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
