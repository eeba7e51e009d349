"""Programs and pickles from earlier releases keep working. The records here are never rewritten."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from released import surface
from support import check, normal, single

import anygpu

FOLDER = Path(__file__).parent
RELEASED = json.loads((FOLDER / "c07dd9f.json").read_text())
LIMITS = (
    "least,group_size,group_count,shared_bytes,bindings,binding_bytes,subgroup_size,tile,tile_layout_known,"
    "buffer_addresses,narrow_stores,int64,float64,preserves_special_floats,rounds_halves,"
    "bindings=4,binding_bytes=1048576,group_count=100"
)


def test_signatures_only_gain_optional_parameters():
    current = surface.signatures()
    for name, released in RELEASED["signatures"].items():
        positional = [each for each in released or () if each[1] == "POSITIONAL_OR_KEYWORD"]
        parameters = current[name] or []
        assert parameters[: len(positional)] == positional, name
        assert all(each in parameters for each in released or ()), name
        assert all(each in released or each[2] or each[1].startswith("VAR") for each in parameters), name


def test_flags():
    current = surface.flags()
    for command, released in RELEASED["flags"].items():
        assert set(released) <= set(current[command])


@pytest.mark.parametrize("command", RELEASED["json"])
def test_json_keys(command):
    assert set(RELEASED["json"][command]) <= set(surface.json_keys(command, DEVICES[0]))


def test_the_command_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "anygpu.cli", "devices", "--json"], capture_output=True, check=True)
    assert [each["id"] for each in json.loads(done.stdout)] == [each.id for each in anygpu.devices()]


def test_words_of_anygpu_limits(monkeypatch):
    monkeypatch.setenv("ANYGPU_LIMITS", LIMITS)
    check(DEVICES[0], *single("Neg", normal(3)))


@pytest.mark.parametrize("source", ["bytes", "proto", "path"])
def test_pickled_sessions(source, tmp_path, monkeypatch):
    """Each holds y = x + [1, 2, 3], under fp16 with fallback off and the node `add` kept in float32."""
    monkeypatch.setenv("ANYGPU_DEVICE", DEVICES[0])
    monkeypatch.chdir(tmp_path)
    text = "g (float[3] x) => (float[3] y) <float[3] w = {1, 2, 3}> { [add] y = Add(x, w) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}'), "model.onnx")
    stored = bytes.fromhex(json.loads((FOLDER / "c07dd9f_pickles.json").read_text())[source])
    session = pickle.loads(stored)
    assert isinstance(session, anygpu.InferenceSession)
    options = session._options
    assert (options.precision, options.fallback, options.keep_fp32) == ("fp16", False, {"add"})
    np.testing.assert_array_equal(session.run(None, {"x": np.ones(3, np.float32)})[0], [2, 3, 4])
