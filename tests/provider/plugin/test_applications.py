"""Libraries from PyPI, unchanged, under `anygpu exec`, and a program that PyInstaller has frozen.

They need the `applications` extra, so they run with ANYGPU_TEST_ALL=1. Inputs are tiny, for software drivers' sake.
"""

import importlib.metadata
import json
import os
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from packaging.requirements import Requirement
from support import build, node, normal

pytestmark = pytest.mark.skipif(os.environ.get("ANYGPU_TEST_ALL") != "1", reason="slow: set ANYGPU_TEST_ALL=1")

RAPIDOCR = """
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR
image = Image.new("RGB", (128, 64), "white")
ImageDraw.Draw(image).text((12, 14), "Hello", "black", ImageFont.load_default(32))
ocr = RapidOCR(params={"Det.limit_side_len": 64, "Global.use_cls": False, "Rec.rec_img_shape": [3, 48, 128]})
result = ocr(image)
print(json.dumps([result.txts, result.scores]))
"""
MAGIKA = """
from magika import Magika
result = Magika().identify_bytes(b"import sys\\n\\ndef main():\\n    for line in sys.stdin:\\n        print(line)\\n")
print(json.dumps([[str(result.output.label)], [result.score]]))
"""
SILERO = """
import torch
from silero_vad import load_silero_vad
model, time = load_silero_vad(onnx=True), torch.arange(2048) / 16000
audio = torch.sin(900 * time) * torch.sin(5000 * time * (1 + time))
print(json.dumps([[], [model(chunk, 16000).item() for chunk in audio.split(512)]]))
"""
FASTEMBED = """
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
name = "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(name, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=name), dim=384)
if __name__ == "__main__":
    rows = TextEmbedding(name, lazy_load=True).embed(["A cat sleeps.", "Rates rose again."], batch_size=1, parallel=2)
    print(json.dumps([[], [row.tolist() for row in rows]]))
"""


def run(command, folder):
    """The checkers have tests of their own, and would triple the time."""
    environment = os.environ | {"ANYGPU_CHECK_MEMORY": "0", "VK_INSTANCE_LAYERS": ""}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.parametrize(
    ("program", "words", "sessions"),
    [(RAPIDOCR, ["Hello"], 2), (MAGIKA, ["python"], 1), (SILERO, [], 1), (FASTEMBED, [], 2)],
    ids=["rapidocr", "magika", "silero-vad", "fastembed"],
)
def test_a_library_gives_its_usual_answer_wholly_on_the_device(program, words, sessions, tmp_path):
    (tmp_path / "app.py").write_text("import json" + program)
    through_exec = [sys.executable, "-m", "anygpu.cli", "exec", "--device", DEVICES[0], "--no-fallback", "--"]
    usual, ours = (run([*prefix, sys.executable, "app.py"], tmp_path) for prefix in ([], through_exec))
    (usual_words, usual_numbers), (our_words, our_numbers) = (json.loads(each.stdout) for each in (usual, ours))
    assert our_words == usual_words == words
    np.testing.assert_allclose(our_numbers, usual_numbers, atol=1e-4)
    lines = [line for line in ours.stderr.splitlines() if "anygpu: " in line]
    assert len(lines) >= sessions and all(f"({DEVICES[0]}" in line for line in lines), lines


SERVER = """
import json, os, numpy as np, onnxruntime
def opened():
    return onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
session = opened() if os.environ.get("OPEN_AT_IMPORT") else None
def app(environ, start_response):
    global session
    session = session or opened()
    y = session.run(None, {"x": np.ones((2, 4), np.float32)})[0]
    start_response("200 OK", [])
    return [json.dumps([os.getpid(), y.tolist()]).encode()]
"""


def ask(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(300)
        client.connect(path)
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return json.loads(client.makefile("rb").read().partition(b"\r\n\r\n")[2])


@pytest.mark.parametrize("opens_at_import", [False, True])
def test_gunicorn_preloads_and_forks(device, opens_at_import, tmp_path, monkeypatch):
    """Each worker serves one request. One that inherits its session cannot use the driver, and says so."""
    weight = normal(4, 3)
    onnx.save(build([node("MatMul", "x w")], {"x": normal(2, 4)}, {"w": weight}), tmp_path / "model.onnx")
    (tmp_path / "server.py").write_text(SERVER)
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    monkeypatch.setenv("OPEN_AT_IMPORT", "1" if opens_at_import else "")
    with socket.create_server("socket", family=socket.AF_UNIX) as listener, open("log", "w") as log:
        command = [
            sys.executable,
            "-m",
            "anygpu.cli",
            "exec",
            "--device",
            device,
            "--",
            sys.executable,
            "-m",
            "gunicorn",
        ]
        command += ["--preload", "--workers=2", "--max-requests=1", "--timeout=300", f"--bind=fd://{listener.fileno()}"]
        command += ["--no-control-socket", "server:app"]
        with subprocess.Popen(command, stderr=log, pass_fds=[listener.fileno()]) as server:
            try:
                workers, answers = zip(*(ask("socket") for _ in range(3)))
            finally:
                server.terminate()
    assert server.returncode == 0 and len({server.pid, *workers}) == 4
    np.testing.assert_allclose(answers, np.broadcast_to(weight.sum(0), (3, 2, 3)), atol=1e-5)
    text = Path("log").read_text()
    counts = text.count(f"({device}"), text.count("FallbackWarning: "), text.count("runs on CPUExecutionProvider")
    assert counts == ((1, 3, 3) if opens_at_import else (3, 0, 0)), text


FROZEN = """
import sys, numpy as np, onnxruntime, anygpu
feeds = {"x": np.ones((2, 4), np.float32)}
for device in sys.argv[1:]:
    anygpu.install(device, fallback=False)
    own = anygpu.InferenceSession("model.onnx", device, fallback=False)
    for session in onnxruntime.InferenceSession("model.onnx"), own:
        print(session.run(None, feeds)[0].sum())
print("compiled" if "anygpu_kernels" in sys.modules else "cached")
"""


def link_with_requirements(name, folder):
    distribution = importlib.metadata.distribution(name)
    for top in {path.parts[0] for path in distribution.files} - {"..", "__pycache__"}:
        if not (folder / top).is_symlink():
            (folder / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link_with_requirements(requirement.name, folder)


def users_python(folder):
    """An environment with no test tools, which PyInstaller would take minutes to analyse. torch is only a stand-in."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for name in ("anygpu", "pyinstaller"):
        link_with_requirements(name, packages)
    (packages / "torch.py").touch()
    (packages / "huggingface_hub.py").write_text("import torch")
    return Path(sysconfig.get_path("scripts", "venv", {"base": str(folder)}), "python")


def test_pyinstaller_needs_no_flags_and_the_cache_outlives_the_process(tmp_path):
    model = build([node("MatMul", "x w", "a"), node("Softmax", "a")], {"x": normal(2, 4)}, {"w": normal(4, 1) * 3})
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "app.py").write_text(FROZEN)
    run([users_python(tmp_path / "venv"), "-m", "PyInstaller", "app.py"], tmp_path)
    bundled = (tmp_path / "build/app/PYZ-00.toc").read_text()
    assert "'onnx_ir'" in bundled and "'torch'" not in bundled
    for state in ("compiled", "cached"):
        assert run([tmp_path / "dist/app/app", *DEVICES], tmp_path).stdout.split() == ["2.0"] * 2 * len(DEVICES) + [
            state
        ]
