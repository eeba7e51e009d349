import io
import json
import os
import pickle
import re
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from faults import at_one_element, chain, named, plant
from support import assert_same, build, i64, node, normal, on_onnxruntime

from anygpu import progress
from anygpu.cli import generating, main
from anygpu_graph.importing.loading import load

HOSTILE = "<script>alert(1)</script>\x1b[31m[bold]/../x"


@pytest.fixture
def anygpu_(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that holds model.onnx and inputs.npz, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANYGPU_DEVICE", DEVICES[0])
    model, feeds = chain()
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", **feeds)

    def call(command):
        with pytest.raises(SystemExit) as stopped:
            main(command.split())
        return stopped.value.code, *capsys.readouterr()

    return call


def as_json(result, status=0):
    assert result[0] == status, result
    return json.loads(result[1], parse_constant=pytest.fail)


def test_devices(anygpu_, device):
    assert any(each["id"].startswith(device) for each in as_json(anygpu_("devices --json")))


def test_compare_warp(anygpu_, device):
    status, out, _ = anygpu_(f"compare warp --device {device} --no-fallback")
    assert status == 0 and "PASS" in out and "seeded random values" in out and "none on the CPU" in out


def test_run_reads_each_kind_of_input(anygpu_, tmp_path):
    model, feeds = chain()
    np.save("x.npy", feeds["x"])
    (tmp_path / "data").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(feeds["x"]), "data/input_0.pb")
    for number, flags in enumerate(["--inputs inputs.npz", "--inputs x.npy", "--input x=x.npy", "--inputs data"]):
        assert as_json(anygpu_(f"run model.onnx {flags} --output {number}.npz --json"))["generated_inputs"] == []
        assert_same([np.load(f"{number}.npz")["y"]], on_onnxruntime(model, feeds))


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run missing.onnx", "No such file"),
        ("compare wrap", "built-in models are: warp"),
        ("run inputs.npz", "not an ONNX model"),
        ("bench model.onnx --device cuda", "no device 'cuda'"),
        ("run model.onnx --input z=short.npy", "no input 'z'"),
        ("run model.onnx --input x=short.npy", "must have the shape"),
        ("run model.onnx --input x=double.npy", "must have the type"),
        ("run model.onnx --input short.npy", "NAME=FILE.npy"),
        ("run model.onnx --inputs bomb.pickle", "pickles are refused"),
        ("run model.onnx --inputs bomb.npz", "pickles are refused"),
        ("run model.onnx --inputs damaged.npy", "not a whole .npy"),
        pytest.param(f"run model.onnx --output {'x' * 300}", "too long", id="long_name"),
        ("bench model.onnx --tolerance nan", "finite number"),
        ("run model.onnx --inputs .", "no input_0.pb"),
        ("run warp --dim width=3", "it has 'N', 'C', 'H', 'W'"),
        ("run warp --dim H=-3", "whole number"),
        ("run model.onnx --output nowhere/out.npz", "folder does not exist"),
        ("run model.onnx --inputs inputs.npz --output inputs.npz", "reads that file"),
        ("compare model.onnx --save-repro .", "already holds a model"),
        ("compare model.onnx --precision fp16 --keep-fp32 nothing", "names no node that the model runs: 'nothing'\n"),
        ("inspect model.onnx --dump .", "holds other files"),
    ],
)
def test_bad_input_gets_one_line(anygpu_, tmp_path, command, cause):
    np.save("short.npy", normal(3))
    (tmp_path / "damaged.npy").write_bytes((tmp_path / "short.npy").read_bytes().replace(b"}", b"("))
    np.save("double.npy", normal(1, 2, 8, 8, dtype=np.float64))
    np.savez("bomb.npz", x=np.array([Bomb()]))
    (tmp_path / "bomb.pickle").write_bytes(pickle.dumps(Bomb()))
    status, out, err = anygpu_(command)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
    assert not os.path.exists("exploded")


def test_odd_names_in_options_files_and_a_narrow_encoding(anygpu_, monkeypatch):
    feeds = {"a=b": normal(3)}
    np.save("c=d.npy", feeds["a=b"])
    for file, output in ("odd.onnx", "出力"), ("null.onnx", "y\0z"):
        onnx.save(build([node("Neg", ["a=b"], [output])], feeds), file)
    assert "cannot hold" in anygpu_("run null.onnx --output out.npz")[2] and not os.path.exists("out.npz")
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert anygpu_("run odd.onnx --input a=b=c=d.npy --output out.npz")[0] == 0
    assert_same([np.load("out.npz")["出力"]], [-feeds["a=b"]])
    assert rb"\u51fa" in pipe.buffer.getvalue() and rb"\u2500" not in pipe.buffer.getvalue()


def test_a_failed_write_keeps_the_old_output(anygpu_, tmp_path, monkeypatch):
    def fill_the_disk(file, *_, **__):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "out.npz").write_text("old")
    monkeypatch.setattr(np, "save", fill_the_disk)
    status, _, err = anygpu_("run model.onnx --output out.npz")
    assert status == 2 and "No space left" in err
    assert (tmp_path / "out.npz").read_text() == "old"
    assert sorted(os.listdir()) == ["inputs.npz", "model.onnx", "out.npz"]


def test_a_difference_gives_status_one_and_a_repro_that_fails_too(anygpu_, monkeypatch):
    plant(monkeypatch, "Tanh", at_one_element(lambda y: y * np.nan))
    report = as_json(anygpu_("compare model.onnx --save-repro piece --json"), 1)
    assert report["first_difference"]["name"] == "squash" and report["outputs"][0]["error"] is None
    assert as_json(anygpu_("compare piece/model.onnx --inputs piece --json"), 1)["node_count"] == 1


def test_bench_times_and_checks_each_provider(anygpu_, monkeypatch):
    results = {each["name"]: each for each in as_json(anygpu_("bench model.onnx --runs 3 --json"))["results"]}
    for name in ("anygpu", "anygpu, data on the device", "onnxruntime CPU"):
        assert results[name]["ok"] and 0 < results[name]["low"] <= results[name]["median"] <= results[name]["high"]
    plant(monkeypatch, "Tanh", at_one_element(lambda y: y * np.nan))
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)  # Once is enough: it takes a process.
    status, out, _ = anygpu_("bench model.onnx --runs 1")
    assert status == 1 and "DIFFERS" in out


def test_inspect_shows_fusion_fallback_and_sources(anygpu_, device, tmp_path):
    model, _ = chain()
    model.graph.node.append(named("Cast", "y", "text", to=8))
    model.graph.output[0].name = "text"
    onnx.save(model, "model.onnx")
    found = as_json(anygpu_(f"inspect model.onnx --device {device} --dump kernels --json"))
    (kernel,) = found["kernels"]
    assert [each["name"] for each in kernel["nodes"]] == ["magnitude", "root", "squash", "gate", "y"]
    assert [(each["name"], "string" in each["reason"]) for each in found["cpu_nodes"]] == [("text", True)]
    assert found["memory"]["inputs_and_outputs"] == 2 * 128 * 4
    (source,) = (tmp_path / "kernels").glob("000_*")
    assert (
        source.read_bytes().startswith(b"\x03\x02\x23\x07") if "vulkan" in device else "__kernel" in source.read_text()
    )


def test_profile_counts_work_and_writes_a_trace(anygpu_, device, tmp_path):
    onnx.save(build([named("MatMul", "x w", "product")], {"x": normal(16, 32)}, {"w": normal(32, 16)}), "model.onnx")
    (kernel,) = as_json(anygpu_(f"profile model.onnx --device {device} --trace trace.json --json"))["kernels"]
    assert kernel["flops"] == 2 * 16 * 32 * 16 and kernel["bytes"] >= 4 * (2 * 512 + 256)
    assert kernel["gflop_per_s"] == pytest.approx(kernel["flops"] / kernel["seconds"] / 1e9)
    (span,) = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert span["dur"] > 0 and span["args"]["nodes"] == ["product"]


def test_names_stay_text(anygpu_, monkeypatch, tmp_path):
    onnx.save(build([node("Tanh", ["x"], [HOSTILE], name=HOSTILE)], {"x": normal(1, 1, 8, 8)}), "model.onnx")
    plant(monkeypatch, "Tanh", at_one_element(lambda y: y + 1))
    for command in ("compare --html compare.html", "profile --html profile.html", "inspect --dump kernels", "run"):
        _, out, _ = anygpu_(f"{command} model.onnx")
        assert "\x1b" not in out and "\\x1b[31m[bold]" in out
    pages = [(tmp_path / f"{name}.html").read_text("utf-8") for name in ("compare", "profile")]
    for page in pages:
        assert "<script" not in page and "&lt;script&gt;" in page and "<svg" in page
        assert not re.search('(src|href)="(?!data:)', page)
    assert "data:image/png" in pages[0]


def test_generated_inputs_suit_a_decoder():
    feeds = {"input_ids": i64(0)[None], "attention_mask": i64(0)[None], "past.key": normal(1, 2, 1, 4)}
    dynamic = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {1: "total"}, "past.key": {2: "past"}}
    nodes = [node("Cast", "input_ids", "ids", to=6), node("Gather", "table ids")]
    inputs = load(build(nodes, feeds, {"table": normal(5, 4)}, dynamic=dynamic)).graph.inputs
    sizes = generating.choose_sizes(inputs, {}, {"new": 60, "past": 3}, {})
    made = generating.generate(inputs, {}, sizes, None)
    assert set(made["input_ids"].ravel()) == set(range(5))
    assert made["attention_mask"].tolist() == [[1] * 63] and made["past.key"].shape == (1, 2, 3, 4)


def test_unsuitable_generated_inputs_are_named(anygpu_):
    onnx.save(build([node("Reshape", "x shape")], {"x": normal(11, 13), "shape": i64(13, 11)}), "model.onnx")
    status, _, err = anygpu_("run model.onnx")
    assert status == 2 and "'shape'" in err and "--input" in err
    assert as_json(anygpu_("run model.onnx --input shape=[13,11] --json"))["outputs"][0]["shape"] == [13, 11]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY", 0)
    for _ in progress.track(range(200 if is_terminal else 5), "Tuning"):
        time.sleep(0 if stream.getvalue() else 0.02)
    assert "Tuning" in stream.getvalue() if is_terminal else not stream.getvalue()


def python(*arguments, folder, drivers=True):
    variables = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES")
    (folder / "empty").mkdir(exist_ok=True)
    hidden = {} if drivers else dict.fromkeys(variables, str(folder / "empty")) | {"ANYGPU_DEVICE": ""}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | hidden, cwd=folder, capture_output=True, text=True, timeout=120)


def test_with_no_device_only_a_default_run_goes_on(tmp_path):
    script = """if True:
        import sys, anygpu.cli
        for command in sys.argv[1:]:
            try:
                anygpu.cli.main(command.split())
            except SystemExit as stopped:
                print("status", stopped.code)
    """
    failing = ["devices", "compare warp", "bench warp", "run warp --no-fallback", "run warp --device vulkan"]
    result = python("-c", script, *failing, "run warp", folder=tmp_path, drivers=False)
    assert re.findall(r"status (\d)", result.stdout) == ["2"] * 5 + ["0"]
    lines = [each for each in result.stderr.splitlines() if "apt install" in each]
    assert [each.partition(":")[0] for each in lines] == ["error"] * 5 + ["warning"]
    assert "ran on the CPU" in result.stdout and "Traceback" not in result.stderr


def test_the_plugin_is_light_and_runs_a_test_on_each_device(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Other plugins may import anything.
    (tmp_path / "test_light.py").write_text(
        "import sys, anygpu.testing\n"
        "def test_light(): assert not {'onnx', 'onnxruntime', 'vulkan', 'pyopencl', 'numpy'} & set(sys.modules)\n"
    )
    (tmp_path / "test_devices.py").write_text("def test_device(anygpu_device): assert ':' in anygpu_device\n")
    run = ["-m", "pytest", "-v", "-p", "anygpu.pytest_plugin"]
    assert python(*run, "test_light.py", folder=tmp_path).returncode == 0
    everywhere = python(*run, "test_devices.py", folder=tmp_path).stdout
    assert "[vulkan:0] PASSED" in everywhere and "[opencl:0] PASSED" in everywhere
    narrowed = python(*run, "test_devices.py", "--anygpu-device=opencl", "--anygpu-device=vulkan:99", folder=tmp_path)
    assert "[opencl:0] PASSED" in narrowed.stdout and "[vulkan:0]" not in narrowed.stdout
    assert narrowed.returncode == 1 and "there is no device 'vulkan:99'" in narrowed.stdout
