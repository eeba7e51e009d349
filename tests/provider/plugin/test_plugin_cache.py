"""The plugin and the disk cache: a warm start needs no compiler, and is never stale."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto
from plugin_support import newest_partitions, session_options, subgraph
from support import assert_same, build, node, normal, on_onnxruntime

import anygpu
from anygpu.executable import cache, codec
from anygpu.plugin import claiming, claims

pytestmark = pytest.mark.usefixtures("shared_executables")
X = {"x": normal(2, 300)}

CHILD = """
import sys, numpy as np, onnxruntime, anygpu
anygpu.install(sys.argv[1], fallback=False)
session, feeds = onnxruntime.InferenceSession("model.onnx"), dict(np.load("feeds.npz"))
np.save("found.npy", [session.run(None, feeds | {"flag": np.array(flag)})[0] for flag in (True, False)])
print(*sorted({"onnx", "onnx_ir", "anygpu_kernels", "anygpu.compile.compiler"} & sys.modules.keys()))
"""


def test_a_second_process_imports_no_compiler(device, tmp_path):
    """The branches capture several values, which onnxruntime keeps in hash tables."""

    def branch(op_type, seed):
        nodes = [node(op_type, "a w", "c"), node("Sum", "c own b x", "d")]
        return subgraph(nodes, [], [("d", TensorProto.FLOAT, None)], own=normal(300, seed=seed))

    feeds = X | {"flag": np.array(True)}
    choice = node("If", "flag", then_branch=branch("Mul", 2), else_branch=branch("Sub", 3))
    model = build([node("Exp", "x", "a"), node("Abs", "x", "b"), choice], feeds, {"w": normal(300)}, outputs=["y"])
    expected = [on_onnxruntime(model, X | {"flag": np.array(flag)})[0] for flag in (True, False)]
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    np.savez(tmp_path / "feeds.npz", **X)
    for imported in ("anygpu.compile.compiler anygpu_kernels onnx onnx_ir\n", "\n"):
        command = [sys.executable, "-c", CHILD, device]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout) == (0, imported), done.stderr
        assert_same(list(np.load(tmp_path / "found.npy")), expected)


def variant(used=0, folded=0, small=0, alpha=0.5, op_type="Add"):
    nodes = [node("Mul", "x used", "a"), node("ReduceMax", "folded", "top"), node("Sum", "a top small", "b")]
    nodes += [node("LeakyRelu", "b", "c", alpha=alpha), node(op_type, "c x")]
    constants = {"used": normal(300, seed=used), "folded": normal(400, seed=folded), "small": normal(1, seed=small)}
    return build(nodes, X, constants)


def compiles(model, device, **options):
    """Check the model's result, and say whether the compiler was needed. onnxruntime leaves the folding to us."""
    anygpu.register()
    settings = session_options(fallback=False)
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = [(anygpu.get_ep_name(), {"device": device, **options})]
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers)
    assert_same(session.run(None, X), on_onnxruntime(model, X))
    return newest_partitions()[0].model.loader.compiler is not None


def test_whatever_the_compiler_saw_is_in_the_key_and_no_other_weight(device):
    assert compiles(variant(), device)
    assert not compiles(variant(), device)
    assert not compiles(variant(used=1), device)
    for change in ({"folded": 1}, {"small": 1}, {"alpha": 0.25}, {"op_type": "Sub"}):
        assert compiles(variant(**change), device)
    assert compiles(variant(), device, precision="fp16")


def test_a_claim_that_rests_on_a_weight_follows_its_values(device, monkeypatch):
    def by_value(node, capabilities):
        is_refused = node.op_type == "Mul" and node.inputs[1].const_value.numpy()[0] > 0
        return "its weight begins above zero" if is_refused else None

    monkeypatch.setattr(claiming, "unsupported_reason", by_value)
    assert normal(300, seed=4)[0] < 0 < normal(300, seed=1)[0]
    compiles(variant(used=4), device)
    with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
        compiles(variant(used=1), device)


@pytest.mark.parametrize("groups", [((0, 1, 2, 3, 9),), ((0, 0, 1, 2, 3),), ((0, 1),), ((), (0, 1, 2, 3, 4)), None])
def test_an_unsound_claim_is_made_again(device, monkeypatch, groups):
    entry = (
        b"junk" if groups is None else codec.encode(claims._Entry(claims.Claim(groups, (), True), (), cache.key_of()))
    )
    monkeypatch.setattr(claims, "module_key", lambda *_: "claim")
    cache.write("claim", entry)
    compiles(variant(), device)
    assert codec.decode(claims._Entry, cache.read("claim")).claim.groups == ((0, 1, 2, 3, 4),)
