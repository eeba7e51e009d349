"""Bad models and inputs raise anygpu.Error, naming the cause. Odd ones that are sound just work."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from onnx import TensorProto, helper, numpy_helper
from support import assert_same, build, check, i64, node, normal, single

import anygpu

X = normal(3, 4)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 12345\n"


@pytest.fixture
def one_device():
    """For what happens before a device is involved."""
    return DEVICES[0]


def refused(model, device, cause, feeds=None, **options):
    with pytest.raises(anygpu.Error, match=cause) as caught:
        anygpu.InferenceSession(model, device, **{"fallback": False} | options).run(None, feeds or {"x": X})
    assert "\n" not in str(caught.value)


def of(*nodes, **constants):
    return build(list(nodes), {"x": X}, constants, outputs=["y"])


def changed(model, change):
    change(model)
    return model


def plus_weight():
    return of(node("Add", "x w"), w=2 * X)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (POINTER, "Git LFS pointer"),
        (plus_weight().SerializeToString()[:60], "cut short"),
        (b"<html>Not found</html>", "not an ONNX model"),
    ],
    ids=["empty", "pointer", "truncated", "page"],
)
def test_a_file_that_is_no_model(one_device, tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    refused(tmp_path / "model.onnx", one_device, cause)
    refused(content, one_device, cause)


def test_a_path_that_holds_no_model(one_device, tmp_path):
    for path in tmp_path / "none.onnx", tmp_path, "a\0b":
        refused(path, one_device, "cannot read")
    refused(5, one_device, "a model is a path")


def save_external(folder, location="weights.bin"):
    """The model's file. It names `location`, though its weights go to weights.bin."""
    folder.mkdir(exist_ok=True)
    model = plus_weight()
    (folder / "weights.bin").write_bytes(bytes(3) + model.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset=3, length=X.nbytes)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "模型.onnx").write_bytes(model.SerializeToString())
    return folder / "模型.onnx"


def test_external_data_in_a_non_ascii_folder_and_in_a_cache_of_links(device, tmp_path):
    path = save_external(tmp_path / "modèles de l'été")
    (links := tmp_path / "snapshot").mkdir()
    for file in path.parent.iterdir():
        (links / file.name).symlink_to(file)
    for source in str(path), links / path.name:
        assert_same(anygpu.InferenceSession(source, device, fallback=False).run(None, {"x": X}), [3 * X])


def test_bad_external_data(one_device, tmp_path):
    path, data = save_external(tmp_path / "a"), tmp_path / "a" / "weights.bin"
    refused(path.read_bytes(), one_device, "'weights.bin', so it must be given as a path")
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "link.bin").symlink_to(data)
    for location in "../a/weights.bin", str(data), "link.bin":
        refused(save_external(tmp_path / "b", location), one_device, "outside the model's folder")
    for content, cause in (bytes(40), "cut short"), (b"", "cut short"), (POINTER, "Git LFS pointer"):
        data.write_bytes(content)
        refused(path, one_device, cause)
    data.unlink()
    refused(path, one_device, "'weights.bin' is missing")


def calling(bodies):
    """A model that calls function 0. Function n calls each function in bodies[n], or negates if there are none."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    model = of(node("f0", "x", domain="local"))
    model.opset_import.append(opsets[1])
    for number, called in enumerate(bodies):
        nodes = [node(f"f{n}", f"v{i}", f"v{i + 1}", domain="local") for i, n in enumerate(called)]
        nodes = nodes or [node("Neg", "v0", "v1")]
        model.functions.append(helper.make_function("local", f"f{number}", ["v0"], [f"v{len(nodes)}"], nodes, opsets))
    return model


def nested_ifs(depth):
    model = of(node("Neg", "x"), c=True)
    inner = model.graph
    for level in range(depth):
        name = inner.output[0].name
        other = helper.make_graph([node("Abs", "x", f"e{level}")], "else", [], [onnx.ValueInfoProto(name=f"e{level}")])
        then = helper.make_graph([node("Neg", "x", f"t{level}")], "then", [], [onnx.ValueInfoProto(name=f"t{level}")])
        inner.node[0].CopyFrom(node("If", "c", name, else_branch=other, then_branch=then))
        inner = inner.node[0].attribute[1].g
    return model


def huge_sparse(model):
    values, indices = numpy_helper.from_array(X[0], "s"), numpy_helper.from_array(i64(0, 1, 2, 3))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [10**6, 10**6]))


def first_weight(**fields):
    def change(model):
        for name in fields:
            model.graph.initializer[0].ClearField(name)
        model.graph.initializer[0].MergeFrom(TensorProto(**fields))

    return changed(plus_weight(), change)


MALFORMED = {
    "has a cycle": of(node("Add", "x b", "a"), node("Neg", "a", "b"), node("Neg", "b")),
    "reads 'z', which nothing": of(node("Neg", "z")),
    "computes its output 'y'": of(node("Neg", "x", "z")),
    "needs opset 999": build([node("Neg", "x")], {"x": X}, opset=999),
    "needs opset -1": build([node("Neg", "x")], {"x": X}, opset=-1),
    "domain 'nowhere', for which": of(node("Neg", "x", domain="nowhere")),
    "Nonsense.*has no kernel": of(node("Nonsense", "x")),
    "input 'B' is missing": of(node("Add", "x")),
    "input 'A' is missing": of(node("Add", "_ x")),
    "has 2 inputs": of(node("Neg", "x x")),
    "has 2 outputs": of(node("Neg", "x", "z y")),
    "attribute 'axis' is missing": of(node("Concat", "x x")),
    "attribute 'then_branch' is missing|attribute 'else_branch' is missing": of(node("If", "c"), c=True),
    "'axis' must be of type INT, not STRING": of(node("Softmax", "x", axis="last")),
    "'alpha' must be of type FLOAT, not FLOATS": of(node("Elu", "x", alpha=[1.0, 2.0])),
    "one type, not float and int64": of(node("Neg", "x", "n"), node("Add", "n w"), w=i64(1, 2, 3, 4)),
    "Softmax node": of(node("Softmax", "x", axis=7)),
    "Transpose node": of(node("Transpose", "x", perm=[0, 0])),
    "Cast node|malformed": of(node("Cast", "x", to=777)),
    "Add node": of(node("Add", "x w"), w=normal(5)),
    "Reshape node": of(node("Reshape", "x s"), s=i64(5, 5)),
    "Reshape node.*100 axes": of(node("Reshape", "x s"), s=i64(*[1] * 99, 12)),
    "even for an empty tensor": of(node("Expand", "x s"), s=i64(0, 2**30, 2**30, 3, 4)),
    "Conv node": of(node("Conv", "x w", strides=[0]), w=normal(3)),
    "MaxPool node": of(node("MaxPool", "x", kernel_shape=[2, 2, 2])),
    "Pad node": of(node("Pad", "x p", mode="sideways"), p=i64(1, 1, 1, 1)),
    "Range node": of(node("Range", "a b c"), a=0, b=5, c=0),
    "constant 'w' is malformed": first_weight(raw_data=bytes(8)),
    "'w' is malformed.*-3": first_weight(dims=[-3, 4]),
    "malformed": first_weight(data_type=99),
    "type its input 'x' has": changed(plus_weight(), lambda model: model.graph.input[0].ClearField("type")),
    "function 'f0' calls itself": calling([[1], [0]]),
    "more than 30 deep": calling([[n + 1] for n in range(2000)] + [[]]),
    "nests subgraphs": nested_ifs(31),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_model(one_device, cause):
    refused(MALFORMED[cause], one_device, cause)


@pytest.mark.filterwarnings("ignore::anygpu.execute.fallbacks.FallbackWarning")
def test_an_unknown_operator_is_named_with_fallback_on(one_device):
    refused(of(node("Nonsense", "x", domain="com.microsoft")), one_device, "Nonsense", fallback=True)


def test_nesting_up_to_the_limit_works(one_device):
    for model in nested_ifs(30), calling([[n + 1] for n in range(29)] + [[]]):
        session = anygpu.InferenceSession(model.SerializeToString(), one_device, fallback=False)
        assert_same(session.run(None, {"x": X}), [-X])


def test_damaged_bytes_raise_nothing_else(one_device):
    nodes = [node("Add", "x w", "a"), node("Transpose", "a", "t", perm=[1, 0]), node("Reshape", "t s")]
    sound, generator, errors = of(*nodes, w=X[0], s=i64(2, 6)).SerializeToString(), np.random.default_rng(0), 0
    for position in range(len(sound)):
        damaged = sound[:position] + bytes([generator.integers(256)]) + sound[position + 1 :]
        try:
            anygpu.InferenceSession(damaged, one_device, fallback=False).run(None, {"x": X})
        except anygpu.Error:
            errors += 1
    assert errors > len(sound) // 2


def try_what_is_too_large(device):
    """Runs in a process of its own, with a cap on memory."""
    import resource

    feeds = {"x": X, "shape": i64(2, 3, 4)}
    expand = node("Expand", "x shape", "large")
    sessions = [check(device, build(nodes, feeds), feeds) for nodes in ([expand], [expand, node("ReduceSum", "large")])]
    negating = check(device, build([node("Neg", "x")], {"x": X}, dynamic={"x": {0: "n"}}), {"x": X})
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
    for session in sessions:
        for size in 10**9, 2**58:
            with pytest.raises(anygpu.Error, match=r"Expand node.*too large"):
                session.run(None, feeds | {"shape": i64(size, 3, 4)})
        assert np.isclose(session.run(None, feeds)[0].sum(), 2 * X.sum(), atol=1e-4)
    if not negating.device.is_gpu:  # Its memory is under the cap too, so it really runs out.
        with pytest.raises(anygpu.Error, match="out of memory"):
            sessions[0].run(None, feeds | {"shape": i64(25_000_000, 3, 4)})
        assert sessions[0].run(None, feeds)[0].shape == (2, 3, 4)
    for attempt in negating.upload, lambda x: negating.run(None, {"x": x}):
        with pytest.raises(anygpu.Error, match="too large"):
            attempt(np.broadcast_to(X[0], (2**30, 4)))
    assert_same(negating.run(None, {"x": X}), [-X])
    refused(calling([[n + 1] * 4 for n in range(25)] + [[]]), device, "with its functions written out")
    refused(changed(plus_weight(), huge_sparse), device, "sparse constants have")
    refused(of(node("ConstantOfShape", "s", "c"), node("ReduceMax", "c"), s=i64(10**6, 10**6)), device, "too large")
    refused(of(node("Range", "a b c"), a=0, b=2**40, c=1), device, "too large")
    refused(of(node("Add", "a b"), a=normal(10**5, 1), b=normal(10**5)), device, "too large")


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
def test_what_cannot_fit_is_refused_before_it_is_allocated(device):
    script = f"import test_bad_models; test_bad_models.try_what_is_too_large({device!r})"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def test_bad_inputs_leave_the_session_usable(device):
    session = check(device, plus_weight(), {"x": X})
    for outputs, feeds, cause in [
        (None, {}, "'x' is missing"),
        (None, {"x": X, "z": X}, "no input 'z'"),
        (None, [X], "must be a dictionary"),
        (None, {"x": X.astype(np.float64)}, "type float32, not float64"),
        (None, {"x": X[0]}, r"shape \[3, 4\], not \[4\]"),
        (None, {"x": X.T}, r"shape \[3, 4\], not \[4, 3\]"),
        (None, {"x": None}, "must be an array"),
        (None, {"x": "text"}, "must be an array"),
        (None, {"x": [[1.0], [2.0, 3.0]]}, "must be an array"),
        (["z"], {"x": X}, "no output 'z'"),
        ("y", {"x": X}, "give a list"),
        (5, {"x": X}, "must be names"),
        (None, {"x": X.astype(np.dtypes.StringDType())}, "type float32, not String"),
    ]:
        with pytest.raises(anygpu.Error, match=cause):
            session.run(outputs, feeds)
        assert_same(session.run(None, {"x": -X}), [X])


def test_outputs_are_named_by_any_collection(one_device):
    session = check(one_device, build([node("Neg", "x"), node("Abs", "x", "z")], {"x": X}), {"x": X})
    for names in iter("zy"), np.array(["z", "y"]):
        assert_same(session.run(names, {"x": X}), [np.abs(X), -X])
    assert_same(session.run([], {"x": X}), [-X, np.abs(X)])


def test_other_bad_arguments(one_device):
    session = anygpu.InferenceSession(plus_weight(), one_device, keep_fp32=None)
    for attempt, cause in [
        (lambda: session.upload(None), "not this NoneType"),
        (lambda: anygpu.InferenceSession(plus_weight(), one_device, keep_fp32=[1]), "keep_fp32 must be names"),
        (lambda: anygpu.backend.run_model(plus_weight(), [X, X], one_device), "2 inputs were given"),
        (lambda: anygpu.devices("cuda"), "no API 'cuda'"),
    ]:
        with pytest.raises(anygpu.Error, match=cause):
            attempt()


def test_a_default_is_overridden_in_the_model_that_the_session_was_made_from(one_device, tmp_path, monkeypatch):
    feeds = {"x": X, "w": -2 * X}
    model = build([node("Add", "x w")], feeds, {"w": X})
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    moved, replaced, edited = (anygpu.InferenceSession(m, one_device) for m in ("model.onnx", "model.onnx", model))
    monkeypatch.chdir(tmp_path.parent)
    model.graph.node[0].CopyFrom(node("Max", "x w x"))
    for session in pickle.loads(pickle.dumps(moved)), moved, edited:
        assert_same(session.run(None, feeds), [-X])
    onnx.save(model, tmp_path / "model.onnx")
    assert_same(replaced.run(None, feeds), [-X])
    with pytest.raises(anygpu.Error, match="has changed since"):
        pickle.loads(pickle.dumps(replaced))
    assert_same(replaced.run(None, {"x": X}), [2 * X])


@pytest.mark.parametrize("rows", [5, 2200], ids=["small", "uploaded_in_pieces"])
def test_arrays_of_every_layout(device, rows):
    x = normal(rows, 1000)
    session = check(device, *single("Neg", x))
    read_only = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    strided, repeated = np.repeat(x, 2, axis=1)[:, ::2], np.broadcast_to(x[0], x.shape)
    for given in np.asfortranarray(x), x[::-1, ::-1], strided, repeated, read_only, x.astype(">f4"):
        for fed in given, session.upload(given):
            assert np.array_equal(session.run(None, {"x0": fed})[0], -given)


def test_odd_names(device):
    names = ["入力 /*\n", '"); }#\\', "../{0}%s\x1b[2J", "_" * 5000]
    nodes = [helper.make_node("Add", names[:2], [names[2]], names[1]), helper.make_node("Neg", [names[2]], [names[3]])]
    feeds = {names[0]: X}
    check(device, build(nodes, feeds, {names[1]: X[0]}, dynamic={names[0]: {0: "n) or (1"}}), feeds)


def hiding_places(tensor):
    """Functions that put a tensor somewhere in a model."""
    inner = helper.make_graph([], "inner", [], [], [tensor])
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(i64(0, 1, 2)), [3])

    def as_default(value):
        function = helper.make_function("local", "F", ["p"], ["q"], [node("Neg", "p", "q")], [])
        function.attribute_proto.append(helper.make_attribute("a", value))
        return lambda model: model.functions.append(function)

    def as_attribute(value):
        return lambda model: model.graph.node[0].attribute.append(helper.make_attribute("a", value))

    yield from map(as_default, (tensor, [tensor], inner, sparse))
    yield from map(as_attribute, (tensor, [tensor], inner, [inner], sparse, [sparse]))
    yield lambda model: model.graph.sparse_initializer.append(sparse)
    yield lambda model: model.training_info.add().algorithm.CopyFrom(inner)


def test_no_tensor_reads_outside_the_folder(one_device, tmp_path):
    (tmp_path / "outside.bin").write_bytes(bytes(12))
    (path := tmp_path / "model" / "m.onnx").parent.mkdir()
    tensor = TensorProto(name="hidden", data_type=TensorProto.FLOAT, dims=[3], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=str(tmp_path / "outside.bin"))
    for hide in hiding_places(tensor):
        hide(model := plus_weight())
        path.write_bytes(model.SerializeToString())
        refused(path, one_device, "outside the model's folder")
        refused(model, one_device, "must be given as a path")
