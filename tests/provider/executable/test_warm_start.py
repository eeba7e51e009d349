"""A second process runs from the cache alone, and no state of the cache or of the model's files can fool it."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from onnx import parser
from support import assert_same, build, check, i64, node, normal, on_onnxruntime, plans_of

import anygpu
from anygpu.executable import cache, codec, store, verifier
from anygpu.executable.executable import Executable
from anygpu.executable.printer import executable_text

pytestmark = pytest.mark.usefixtures("shared_executables")

COMPILER = ("onnx", "onnx_ir", "onnxruntime", "sympy", "anygpu_kernels", "anygpu.compile", "anygpu_shaders.targets")
STEERED = """<ir_version: 9, opset_import: ["": 18]>
g (float[N,4] x, int64 count, bool flag) => (float[?,4] y, float[?,?,4] rows, float[?,4] scanned, float[?,?] larger) {
    last, rows = Loop(count, flag, x) <body = b (int64 i, bool go, float[N,4] s) => (bool on, float[N,4] t, float[N,4] r) {
        on = Identity(go)  t = Tanh(s)  r = Neg(t) }>
    y = If(flag) <then_branch = t () => (float[?,4] o) { o = Abs(last) }, else_branch = e () => (float[?,4] p) { p = Neg(x) }>
    scanned = Scan(x) <num_scan_inputs = 1, body = c (float[4] row) => (float[4] out) { out = Exp(row) }>
    image = Unsqueeze(x, axes)  resized = Resize <mode = "linear"> (image, , scales)  larger = Squeeze(resized, axes)
}"""  # noqa: E501
CHILD = """
import json, sys, numpy as np, anygpu
session = anygpu.InferenceSession(sys.argv[1], sys.argv[2], fallback=False)
np.savez(sys.argv[3], *session.run(None, dict(np.load(sys.argv[3]))))
print(json.dumps(list(sys.modules)))
"""


def has_compiled(session):
    return session._model.loader.compiler is not None


def test_a_second_process_imports_no_compiler(device, tmp_path):
    model = parser.parse_model(STEERED)
    constants = {"axes": i64(0, 1), "scales": np.float32([1, 1, 1.5, 2])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    onnx.save(model, path := tmp_path / "model.onnx")
    feeds = {"x": normal(5, 4), "count": np.array(3), "flag": np.array(True)}
    assert has_compiled(check(device, path, feeds, reference=lambda *_: on_onnxruntime(model, feeds)))
    np.savez(exchange := tmp_path / "data.npz", **(feeds := feeds | {"x": normal(7, 4, seed=1)}))
    done = subprocess.run([sys.executable, "-c", CHILD, path, device, exchange], capture_output=True, check=True)
    assert not set(COMPILER) & set(json.loads(done.stdout))
    assert_same(list(np.load(exchange).values()), on_onnxruntime(model, feeds))


def layer(seed):
    """A weight that is only packed, some that are folded or read while tracing, and a shape."""
    constants = {"w": normal(32, 16, seed=seed), "a": normal(16, seed=seed), "b": normal(1, 16, seed=seed + 1)}
    constants |= {name: abs(normal(16, seed=seed + n)) + 1 for n, name in enumerate(["scale", "bias", "mean", "var"])}
    constants["big"] = normal(40, 16)
    constants["shape"] = i64(-1, 2 + 2 * (seed % 2))
    nodes = [
        node("MatMul", "x w", "h"),
        node("ReduceMax", "big", "most", keepdims=0),
        node("Sum", "a b most", "c"),
        node("Add", "h c", "s"),
    ]
    nodes += [node("BatchNormalization", "s scale bias mean var", "n"), node("Reshape", "n shape")]
    return constants, nodes


FEEDS = {"x": normal(6, 32)}


def save(path, constants, nodes, is_external):
    """It keeps the sizes and the times of the files that it replaces."""
    before = {file: file.stat() for file in path.parent.glob("model.*")}
    path.with_suffix(".data").unlink(missing_ok=True)
    model = build(nodes, FEEDS, constants)
    expected = on_onnxruntime(model, FEEDS)
    onnx.save(model, path, save_as_external_data=is_external, location="model.data", size_threshold=0)
    for file, status in before.items():
        assert file.stat().st_size == status.st_size
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    return expected


@pytest.mark.parametrize("is_external", [False, True], ids=["embedded", "external"])
def test_a_rewritten_file_is_noticed(is_external, tmp_path):
    path, (constants, nodes), (others, _) = tmp_path / "model.onnx", layer(0), layer(5)

    def run():
        expected = save(path, constants, nodes, is_external)
        return check(DEVICES[0], path, FEEDS, 1e-4, reference=lambda *_: expected)

    assert has_compiled(run()) and not has_compiled(run())
    for name in "a", "var", "shape", "w":
        constants[name] = others[name]
        assert has_compiled(run()) == (name != "w" or not is_external), name  # Nothing was derived from w.
    for name, is_folded in ("w", False), ("big", True):  # One element, beyond the sample that is in the key.
        constants[name][-1, -1] += 9
        assert has_compiled(run()) == is_folded, name


def test_options_and_limits_are_in_the_key(monkeypatch):
    model = build(layer(0)[1], FEEDS, layer(0)[0])
    assert [has_compiled(check(DEVICES[0], model, FEEDS, 1e-4)) for _ in range(2)] == [True, False]
    assert has_compiled(anygpu.InferenceSession(model, DEVICES[0], "fp16"))
    assert has_compiled(anygpu.InferenceSession(model, DEVICES[0], "fp16", keep_fp32=["MatMul_0"]))
    monkeypatch.setenv("ANYGPU_LIMITS", "bindings=5")
    assert has_compiled(anygpu.InferenceSession(model, DEVICES[0]))
    monkeypatch.setattr("anygpu.executable.keys.code_digest", lambda: "another release")
    assert has_compiled(anygpu.InferenceSession(model, DEVICES[0]))


def test_a_large_computed_weight_is_an_entry_of_its_own(shared_executables):
    feeds, half = {"x": normal(200, 200)}, normal(200, 200, dtype=np.float16)
    model = build([node("Cast", "half", "w", to=1), node("Add", "x w")], feeds, {"half": half})
    assert [has_compiled(check(DEVICES[0], model, feeds)) for _ in range(2)] == [True, False]
    (entry,) = [each for each in shared_executables.iterdir() if each.stat().st_size == 160_000 + cache.DIGEST_BYTES]
    entry.unlink()
    assert [has_compiled(check(DEVICES[0], model, feeds)) for _ in range(2)] == [True, False]


def test_each_entry_may_be_damaged_cut_short_or_foreign(shared_executables):
    model = build(layer(0)[1], FEEDS, layer(0)[0])
    check(DEVICES[0], model, FEEDS, 1e-4)
    entries = {path: path.read_bytes() for path in shared_executables.iterdir()}
    for (path, sound), other in zip(entries.items(), [*list(entries.values())[1:], b"pickle"]):
        for content in sound[: len(sound) // 2], sound[:-1] + b"?", other:
            path.write_bytes(content)
            check(DEVICES[0], model, FEEDS, 1e-4)
        cache.write(path.stem, other[cache.DIGEST_BYTES :])  # Its checksum holds, but it is something else.
        check(DEVICES[0], model, FEEDS, 1e-4)
    assert not has_compiled(check(DEVICES[0], model, FEEDS, 1e-4))


def test_unseeded_random_numbers_differ_between_sessions():
    model = build([node("RandomNormal", "", "a", shape=[8]), node("RandomNormal", "", "b", shape=[8])], {})
    sessions = [anygpu.InferenceSession(model, DEVICES[0], fallback=False)]
    draws = sessions[0].run(None, {})
    sessions.append(anygpu.InferenceSession(model, DEVICES[0], fallback=False))
    draws += sessions[1].run(None, {})
    assert not has_compiled(sessions[1]) and len({each.tobytes() for each in draws}) == 4


def mutated(item, rng):
    """The JSON with one item, somewhere, replaced, dropped or repeated."""
    if isinstance(item, (list, dict)) and item and rng.random() < 0.93:
        copy, key = item.copy(), rng.choice(list(item) if isinstance(item, dict) else range(len(item)))
        copy[key] = mutated(item[key], rng)
        return copy
    if isinstance(item, list) and item and rng.random() < 0.5:
        return rng.choice([item[:-1], item + item[-1:], item[::-1]])
    return rng.choice([-1, -3, 0, 1, 7, 4096, 2**31, 10**30, 0.5, None, True, "", "O", "__import__", [], [1, 2], {}])


def in_range(executable):
    """Follow every reference, as the runtime will."""
    assert executable_text(executable)
    tensors = len(executable.slots) + len(executable.weights)
    for dispatch in executable.dispatches:
        assert executable.kernels[dispatch.kernel] and dispatch.kernel >= 0
        assert all(-2 <= binding.tensor < tensors for binding in dispatch.bindings)
    numbers = executable.sizes.run([3] * min(executable.sizes.arguments, 99))
    assert numbers is None or len(numbers) == len(executable.sizes.results)


def test_the_parser_survives_fuzzing(shared_executables):
    feeds = {"x": normal(5, 32), "i": i64(1, 2)}
    nodes = [node("MatMul", "x w", "h"), node("Gather", "h i"), node("Shape", "h", "s")]
    session = check(DEVICES[0], build(nodes, feeds, {"w": normal(32, 16)}, dynamic={"x": {0: "n"}}), feeds, 1e-4)
    (plan,), loader = plans_of(session), session._model.loader
    contents = [store.Entry(each, None, ()) for each in (plan.executable, loader.module)]
    contents.append(store.Index(loader._store.read_variants(0, 0)))
    rng, outcomes = random.Random(0), []
    for content in contents:
        data = codec.encode(content)
        end = 8 + int.from_bytes(data[:8], "little")
        for _ in range(700):
            text = json.dumps(mutated(json.loads(data[8:end]), rng)).encode()
            changed = bytearray(len(text).to_bytes(8, "little") + text + data[end:])
            if rng.random() < 0.2:
                changed[rng.randrange(8 + len(text))] = rng.randrange(256)
                del changed[rng.choice([len(changed), rng.randrange(len(changed))]) :]
            outcomes.append(is_accepted(type(content), bytes(changed)))
    assert 0.02 < np.mean(outcomes) < 0.5


def is_accepted(kind, data):
    try:
        found = codec.decode(kind, data)
        for each in found.variants if kind is store.Index else ():
            verifier.verify_guards(each.guards)
        if kind is store.Entry and isinstance(found.content, Executable):
            verifier.verify_executable(found.content, 256)
        elif kind is store.Entry:
            verifier.verify_module(found.content)
    except ValueError:
        return False
    if kind is store.Entry and isinstance(found.content, Executable):
        in_range(found.content)
    return True
