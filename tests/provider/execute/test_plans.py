"""Which runs share a plan, what plans share and free, and that compiling one holds up no other."""

import gc
import itertools
import pickle
import threading

import numpy as np
import onnx
import pytest
from allocations import Allocations
from conftest import DEVICES
from onnx import parser
from support import assert_same, build, check, i64, kernels_of, node, normal, on_onnxruntime, plans_of, single

import anygpu
from anygpu.compile import compiler
from anygpu.device.discovery import open_device
from anygpu.execute import program
from anygpu.execute.fallbacks import FallbackWarning
from anygpu_graph.errors import Error
from anygpu_kernels.operators import registry

DEVICE = DEVICES[0]


def parsed(text, **constants):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


@pytest.fixture
def traces(monkeypatch):
    """A list that grows by one for each segment that is compiled."""
    seen, compile_segment = [], compiler.compile_segment
    monkeypatch.setattr(compiler, "compile_segment", lambda *a, **k: seen.append(1) or compile_segment(*a, **k))
    return seen


def test_resized_images_of_one_volume_share_a_plan(traces):
    body = "{ m = GlobalAveragePool(x) scaled = Mul(x, m) y = Resize(scaled, , scales) }"
    model = parsed(f"g (float[1,1,H,W] x) => (float[?,?,?,?] y) {body}", scales=np.float32([1, 1, 2, 2]))
    session = anygpu.InferenceSession(model, DEVICE, fallback=False)
    for height, width in (200, 200), (20, 2000), (800, 50):
        feeds = {"x": normal(1, 1, height, width) + 1}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), 1e-4)
    assert len(traces) == 1


def test_sizes_that_decide_nothing_have_no_bucket(traces):
    model = parsed("g (float[N,3] x) => (int64[1] y) { s = Shape <end = 1> (x) y = Mul(s, s) }")
    session = anygpu.InferenceSession(model, DEVICE, fallback=False)
    assert [session.run(None, {"x": normal(n, 3)})[0][0] for n in (2, 70, 9000)] == [4, 4900, 81_000_000]
    assert len(traces) == 1


def test_buckets_with_the_same_kernels_share_a_plan(traces):
    session = anygpu.InferenceSession(parsed("g (float[N] x) => (float[N] y) { y = Neg(x) }"), DEVICE, fallback=False)
    for count in 5, 100, 600, 5, 100:
        assert_same(session.run(None, {"x": normal(count)}), [-normal(count)])
    assert len(traces) == 3 and len(plans_of(session)) == 1


def test_a_bucket_bounds_the_product_of_an_input_s_sizes(traces):
    model = parsed("g (float[B,L,4] x) => (float[B,L,4] y) { y = Tanh(x) }")
    session = anygpu.InferenceSession(model, DEVICE, fallback=False)
    for batch, length in (2, 250), (32, 3), (20, 20), (5, 13):
        assert_same(session.run(None, {"x": (x := normal(batch, length, 4))}), [np.tanh(x)])
    assert len(traces) == 1


def test_past_and_total_change_bucket_together(traces):
    text = """g (float[1,T,4] new, float[1,past,4] keys, float[1,past,4] values, float[1,total] mask) => (float[1,?,4] y) {
        k = Concat <axis = 1> (keys, new)  v = Concat <axis = 1> (values, new)  column = Unsqueeze(mask, last)
        scores = Mul(k, column)  p = Softmax <axis = 1> (scores)  y = Mul(p, v) }"""  # noqa: E501
    model = parsed(text, last=i64(2))
    session, changes = anygpu.InferenceSession(model, DEVICE, fallback=False), []
    for past in range(3, 70):
        feeds = {"new": normal(1, 1, 4), "keys": normal(1, past, 4), "values": normal(1, past, 4, seed=1)}
        feeds["mask"], before = normal(1, past + 1), len(traces)
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
        changes += [past + 1] * (len(traces) - before)
    assert changes == [4, 17, 65]


def test_a_known_size_runs_while_another_thread_compiles(monkeypatch):
    model = parsed("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    session, compile_segment = check(DEVICE, model, {"x": normal(5)}), compiler.compile_segment
    started, may_finish = threading.Event(), threading.Event()

    def held_up(*arguments, **keywords):
        started.set()
        assert may_finish.wait(60), "the other run waited for this compile"
        return compile_segment(*arguments, **keywords)

    monkeypatch.setattr(compiler, "compile_segment", held_up)
    results = []
    (other := threading.Thread(target=lambda: results.extend(session.run(None, {"x": normal(1)})))).start()
    assert started.wait(60)
    assert_same(session.run(None, {"x": normal(9)}), [-normal(9)])
    may_finish.set()
    other.join()
    assert_same(results, [-normal(1)])


def test_overridden_defaults_share_the_weights():
    text = "g (int64 x, float a, float b) => (float[2048] y) { h = Gather(w, x) y = Sum(h, a, b) }"
    model = parsed(text, w=normal(8, 2048), a=np.float32(1), b=np.float32(2))
    session = anygpu.InferenceSession(model, DEVICE, fallback=False)
    for names in "", "a", "b", "ab":
        feeds = {"x": np.array(1)} | dict.fromkeys(names, np.array(5, np.float32))
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert len(session._engine.plans) == 4 and len(session._engine.weights) == 1


def test_an_evicted_plan_frees_what_it_alone_held(monkeypatch):
    """Each count of rows folds a table of its own."""
    monkeypatch.setattr(program, "MOST_VARIANTS", 2)
    text = """g (float[N,1] x, int64[1] axis) => (float[?,?] y) {
        own = ReduceSum(table, axis)  both = Add(shared, own)  y = Mul(x, both) }"""
    model = parsed(text, table=normal(3, 4, 5), shared=normal(3, 4, 5, seed=1))
    session = anygpu.InferenceSession(model, DEVICE, fallback=False)
    for axis in 0, 1, 2, -1, -2, -3:
        feeds = {"x": normal(1, 1), "axis": i64(axis)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
        held = {weight for plan in plans_of(session) for weight in plan.executable.weights}
        assert len(session._engine.plans) <= 2 and len(session._engine.weights) == len(held)


def test_arithmetic_on_static_shapes_stays_on_the_host():
    text = """g (float[1,6] x) => (float[?,?] y) {
        s = Shape(x)  n = Gather(s, one)  half = Div(n, two)  wanted = Concat <axis = 0> (two, half)
        r = Reshape(x, wanted)  y = Neg(r) }"""
    session = check(DEVICE, parsed(text, one=i64(1), two=i64(2)), {"x": normal(1, 6)})
    assert len(plans_of(session)) == 1 and kernels_of(session) == ["pointwise"]


def test_repeated_squaring_of_a_size_is_quick():
    chain = " ".join(f"v{n + 1} = Mul(v{n}, v{n})" for n in range(40))
    model = parsed(f"g (float[N] x) => (int64[1] v40) {{ s = Shape(x) v0 = Div(s, two) {chain} }}", two=i64(2))
    session = check(DEVICE, model, {"x": normal(3)})
    for count in 4, 6:  # These wrap.
        assert_same(session.run(None, feeds := {"x": normal(count)}), on_onnxruntime(model, feeds))


def test_a_scalar_input_may_be_fed_as_a_vector(device):
    text = "g (float[4] x, int64 rate) => (float[4] y) { high = Equal(rate, limit) y = Where(high, x, zero) }"
    check(device, parsed(text, limit=np.int64(16000), zero=np.float32(0)), {"x": normal(4), "rate": i64(16000)})


@pytest.fixture
def fussy_negation(monkeypatch):
    """Neg's kernel objects to odd lengths."""
    found = registry.OPERATORS["", "Neg"]

    def fussy(x):
        if x.shape[0] % 2:
            raise Error("it takes no odd length")
        return found.function(x)

    monkeypatch.setitem(registry.OPERATORS, ("", "Neg"), type(found)(**vars(found) | {"function": fussy}))
    return parsed("g (float[N] x) => (float[N] y) { a = Abs(x) [negation] b = Neg(a) y = Exp(b) }")


def test_what_a_kernel_objects_to_falls_back_for_those_inputs_alone(fussy_negation):
    session, steps = anygpu.InferenceSession(fussy_negation, DEVICE), []
    with pytest.warns(FallbackWarning, match="Neg"):
        assert_same(session.run(None, {"x": normal(5)}), [np.exp(-abs(normal(5)))])
    assert [(each.name, each.reason) for each in session.cpu_nodes] == [("negation", "it takes no odd length")]
    session._engine.observe = lambda step, frame: steps.append(type(step).__name__)
    for count in 6, 7:
        assert_same(session.run(None, {"x": normal(count)}), [np.exp(-abs(normal(count)))])
    assert [name == "CpuNodes" for name in steps] == [False, False, True, False]
    with pytest.raises(anygpu.Error, match="Neg node 'negation': it takes no odd length"):
        check(DEVICE, fussy_negation, {"x": normal(5)})


def test_a_kernel_beyond_the_device_s_limits_falls_back(monkeypatch):
    monkeypatch.setenv("ANYGPU_LIMITS", "bindings=4,binding_bytes=4096")
    model = parsed("g (float[3000] x, float[3] z) => (float[3000] y, float[3] w) { w = Abs(z) [big] y = Neg(x) }")
    session, feeds = anygpu.InferenceSession(model, DEVICE), {"x": normal(3000), "z": normal(3)}
    with pytest.warns(FallbackWarning):
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert [each.name for each in session.cpu_nodes] == ["big"]


def test_what_onnxruntime_refuses_too_is_our_error_and_leaves_no_trace(recwarn):
    model = parsed("g (float[N] a, float[M] b) => (float[?] y) { n = Neg(a) [sum] y = Add(n, b) }")
    session = anygpu.InferenceSession(model, DEVICE)
    for count in 4, 5:
        with pytest.raises(anygpu.Error, match=rf"Add node 'sum': the shapes \[3\] and \[{count}\] do not broadcast"):
            session.run(None, {"a": normal(3), "b": normal(count)})
    assert_same(session.run(None, {"a": normal(3), "b": normal(3)}), [np.zeros(3, np.float32)])
    assert not session.cpu_nodes and not recwarn


def test_donated_tensors_are_gone_and_others_are_not(device):
    session = check(device, *single("Add", normal(3), normal(3)))
    a, b = session.upload(normal(3)), session.upload(normal(3, seed=1))
    for feeds, names, cause in ({"x0": a, "x1": b}, ["x"], "'x'"), ({"x0": a, "x1": a}, ["x0"], "another input"):
        with pytest.raises(anygpu.Error, match=cause):
            session.run_on_device(None, feeds, donate=names)
    with pytest.raises(anygpu.Error, match="shape"):
        session.run_on_device(None, {"x0": a, "x1": normal(4)}, donate=["x0"])
    (total,) = session.run_on_device(None, {"x0": a, "x1": b}, donate=["x0"])
    assert_same([total.numpy(), b.numpy()], [normal(3) + normal(3, seed=1), normal(3, seed=1)])
    for use in a.numpy, lambda: session.run(None, {"x0": a, "x1": b}):
        with pytest.raises(anygpu.Error, match="was donated"):
            use()


def test_memory_limit(device, monkeypatch, unguarded_memory):
    text = "g (float[N,64] x) => (float[N,64] y) { a = Exp(x) t = ReduceMax(a, rows) y = Div(a, t) }"
    opened, limit = open_device(device), 1 << 20
    monkeypatch.setattr(opened, "allocate", counter := Allocations(opened))
    session = anygpu.InferenceSession(parsed(text, rows=i64(0)), device, fallback=False, memory_limit=limit)
    peaks = []
    session._engine.observe = lambda *_: peaks.append(counter.now)
    for rows in itertools.chain(range(600, 1100, 37), [2, 1050]):
        x = normal(rows, 64)
        assert_same(session.run(None, {"x": x}), [np.exp(x - x.max(0))])
    assert limit // 2 < max(peaks) <= limit
    for attempt in lambda: session.run(None, {"x": normal(3000, 64)}), lambda: session.upload(normal(5000, 64)):
        with pytest.raises(anygpu.Error, match="memory_limit of 1,048,576 bytes"):
            attempt()
    gc.collect()
    assert_same(session.run(None, {"x": x}), [np.exp(x - x.max(0))])
    for bad in 0, -1, 1.5, "1 GB", True:
        with pytest.raises(anygpu.Error, match="memory_limit must be"):
            anygpu.InferenceSession(parsed(text, rows=i64(0)), device, memory_limit=bad)


@pytest.mark.parametrize("is_described", [False, True])
def test_metadata_is_onnxruntime_s(is_described):
    import onnxruntime

    model, _ = single("Neg", normal(3))
    if is_described:
        model.producer_name, model.domain, model.model_version = "maker", "example", 7
        model.doc_string, model.graph.doc_string = "of the model", "of the graph"
        onnx.helper.set_model_props(model, {"character": "a\nb", "名": ""})
    ours = anygpu.InferenceSession(model, DEVICE).get_modelmeta()
    theirs = onnxruntime.InferenceSession(model.SerializeToString()).get_modelmeta()
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


def test_a_pickle_refuses_external_data_that_has_changed(tmp_path):
    feeds = {"x": normal(300)}
    model = build([node("Add", "x w")], feeds, {"w": normal(300)})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    stored = pickle.dumps(anygpu.InferenceSession(tmp_path / "m.onnx", DEVICE, memory_limit=1 << 24))
    assert_same(pickle.loads(stored).run(None, feeds), [2 * feeds["x"]])
    (tmp_path / "w.bin").write_bytes(bytes(1200))
    with pytest.raises(anygpu.Error, match="has changed since"):
        pickle.loads(stored)
