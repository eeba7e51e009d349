"""compare, bench, compile and the pytest helper, on the plugin."""

import json

import numpy as np
import onnx
import pytest
from plugin_support import newest_partitions, plugin_session
from support import assert_same, build, node, normal, on_onnxruntime

import anygpu
from anygpu.cli import main
from anygpu.plugin import contents
from anygpu.testing import assert_matches_onnxruntime

X = {"x": normal(3, 4)}
MODEL = build([node("Abs", "x", "a", name="first"), node("ReduceSum", "a", name="sum")], X, dynamic={"x": {0: "n"}})


def cli(capsys, tmp_path, *arguments):
    onnx.save(MODEL, tmp_path / "model.onnx")
    with pytest.raises(SystemExit) as left:
        main([*arguments, str(tmp_path / "model.onnx"), "--plugin", "--json"])
    return left.value.code, json.loads(capsys.readouterr().out)


def test_a_fault_of_the_plugin_alone_is_found_only_through_it(device, monkeypatch, capsys, tmp_path):
    assert assert_matches_onnxruntime(MODEL, {"x": X["x"].tolist()}, device, plugin=True)
    read = contents.read
    monkeypatch.setattr(contents, "read", lambda *arguments: (None, read(*arguments)[1] * np.float32(2)))
    assert anygpu.compare(MODEL, X, device)
    assert anygpu.compare(MODEL, X, device, plugin=True).first_difference.name == "first"
    assert cli(capsys, tmp_path, "compare", "--device", device)[0] == 1
    status, data = cli(capsys, tmp_path, "bench", "--device", device, "--runs", "1")
    assert (status, data["results"][0]["name"], data["results"][0]["ok"]) == (1, "anygpu plugin", False)


def test_nodes_left_to_onnxruntime_are_in_the_report(device):
    feeds = {"x": np.float32([1, 2])}
    model = build([node("Neg", "x", "a"), node("Cast", "a", "text", to=8), node("Cast", "text", to=1)], feeds)
    assert [each.op_type for each in anygpu.compare(model, feeds, device, plugin=True).cpu_nodes] == ["Cast"] * 2
    with pytest.raises(anygpu.Error, match=r"^Cast node .* would run on the CPU, and fallback is off"):
        assert_matches_onnxruntime(model, feeds, device, plugin=True)


def test_compile_fills_the_plugins_cache(device, capsys, tmp_path, shared_executables):
    status, data = cli(capsys, tmp_path, "compile", "--device", device, "--dim", "n=1..100")
    assert status == 0 and data["plans"] > 1
    session = plugin_session(MODEL, device)
    for rows in (1, 7, 100):
        assert_same(session.run(None, feeds := {"x": normal(rows, 4)}), on_onnxruntime(MODEL, feeds))
    assert newest_partitions()[0].model.loader.compiler is None
