"""What differs on Windows: the plugin's DLL, names of files, files that are in use, consoles, and child processes.

scripts/vendors/wine runs this on the wheel. On a real Windows machine, run it with pytest.
"""

import gc
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import anygpu
from anygpu.tools.doctor.checks import CHECKS

MODEL, FEEDS, _ = CHECKS["gemv"]()
WARM_START = """
import sys, numpy, anygpu
session = anygpu.InferenceSession("model.onnx", "vulkan", fallback=False)
numpy.save("y.npy", session.run(None, dict(numpy.load("feeds.npz")))[0])
print("anygpu_kernels" in sys.modules)
"""
RUN_COMMANDS = """
import json, sys
from anygpu.cli import main
for arguments in json.loads(sys.argv[1]):
    try:
        main(arguments)
    except SystemExit as exit:
        print("exit status", exit.code)
        assert not exit.code
"""
UNCHANGED_PROGRAM = "import onnxruntime; print(onnxruntime.InferenceSession('model.onnx').get_providers()[0])"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model with external data, where no 8-bit code page can name it."""
    folder = tmp_path / "modèle 模型"
    folder.mkdir()
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path / "кэш"))
    monkeypatch.setenv("ANYGPU_DEVICE", "vulkan")
    onnx.save(CHECKS["gemv"]().model, folder / "model.onnx", save_as_external_data=True, location="weights.data")
    np.savez(folder / "feeds.npz", **FEEDS)
    return folder


def assert_right(found):
    session = onnxruntime.InferenceSession(MODEL.SerializeToString(), providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(found, session.run(None, FEEDS)[0], atol=1e-4)


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.decode(errors="replace").strip()


def test_this_is_the_wheel_on_windows():
    assert sys.platform == "win32" and anygpu.get_library_path().endswith(r"site-packages\anygpu\plugin\_shim.dll")


@pytest.mark.parametrize("api", ["vulkan", "opencl"])
def test_a_session_lets_go_of_its_files(folder, api):
    session = anygpu.InferenceSession(folder / "model.onnx", api, fallback=False)
    assert_right(session.run(None, FEEDS)[0])
    os.remove(folder / "model.onnx")
    del session
    gc.collect()
    shutil.rmtree(folder)


@pytest.mark.parametrize("api", ["vulkan", "opencl"])
def test_the_plugin(folder, api):
    anygpu.register()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [(anygpu.get_ep_name(), {"device": api})]
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers, enable_fallback=0)
    assert_right(session.run(None, FEEDS)[0])


def test_a_second_process_starts_from_the_cache(folder):
    for compiles in ("True", "False"):
        assert python(folder, "-c", WARM_START) == compiles
        assert_right(np.load(folder / "y.npy"))


def test_an_unchanged_program(folder):
    command = "-m", "anygpu.cli", "exec", "--", sys.executable, "-c", UNCHANGED_PROGRAM
    assert python(folder, *command) == anygpu.get_ep_name()


def test_the_commands_in_a_pipe(folder):
    """One process runs them all, since each takes long to start under Wine."""
    model = str(folder / "model.onnx")
    commands = [
        ["run", model, "--inputs", "feeds.npz", "--output", "résultat 結果.npz"],
        ["compare", model, "--json", "--html", "report.html"],
        ["inspect", model],
        ["profile", model, "--runs", "1"],
        ["bench", model, "--runs", "1"],
        ["compile", model],
        ["--help"],
    ]
    printed = python(folder, "-c", RUN_COMMANDS, json.dumps(commands)).split("exit status 0")
    _, compared, inspected, profiled, timed, _, helped, _ = printed
    assert_right(np.load(folder / "résultat 結果.npz")["y"])
    assert json.loads(compared)["ok"] and (folder / "report.html").exists()
    assert "MatMul" in inspected and "MatMul" in profiled and "reference" in timed and "doctor" in helped
