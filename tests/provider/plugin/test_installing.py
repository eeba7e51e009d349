"""install() and `anygpu exec`: programs that never name the provider."""

import logging
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession
from plugin_support import newest_partitions, placement, session_options
from support import assert_same, build, node, normal, single

import anygpu
from anygpu.execute.fallbacks import FallbackWarning
from anygpu.plugin import installing, partition

NAME, CPU = "AnyGpuExecutionProvider", "CPUExecutionProvider"
MODEL, FEEDS = single("Neg", normal(3, 4))
SOURCE, ANSWER = MODEL.SerializeToString(), [-FEEDS["x0"]]


@pytest.fixture(autouse=True)
def uninstalled_afterwards(monkeypatch):
    anygpu.register()  # install() alone would list one API's devices, for every later test in this process.
    monkeypatch.setattr(installing, "_installed", {})
    for method in ("_create_inference_session", "run"):
        monkeypatch.setattr(InferenceSession, method, getattr(InferenceSession, method))


@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"providers": [CPU]},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": (CPU,), "provider_options": [{}]},
        {"providers": [CPU, NAME]},
    ],
)
def test_we_come_first_however_providers_are_given(device, asked, caplog):
    anygpu.install("auto", "fp16")
    anygpu.install(device)
    with caplog.at_level(logging.INFO):
        session = InferenceSession(SOURCE, session_options(), **asked)
    assert session.get_providers() == [NAME, CPU]
    assert placement(session) == ([["Neg"]], [])
    assert_same(session.run(None, FEEDS), ANSWER)
    (line,) = caplog.messages
    assert line.startswith(f"anygpu: a model of {len(SOURCE)} bytes runs on ") and line.endswith(", fp32)")
    assert f"({device}" in line


def test_subclasses_and_set_providers(device):
    class Own(InferenceSession):
        def __init__(self):
            super().__init__(SOURCE, providers=[CPU])

    anygpu.install(device)
    (session := Own()).set_providers([CPU])
    assert session.get_providers() == [NAME, CPU]
    assert_same(session.run(None, FEEDS), ANSWER)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "metal"}, "no device 'metal'"), ({"precision": "int3"}, "precision"), ({"speed": 9}, "no option")],
)
def test_a_bad_option_is_an_error_at_once(options, message):
    with pytest.raises(anygpu.Error, match=message):
        anygpu.install(**options)
    assert InferenceSession(SOURCE).get_providers() == [CPU]


def test_with_no_gpu_the_program_runs_as_it_asked(monkeypatch):
    monkeypatch.setattr("anygpu.device.discovery.devices", lambda api=None: [])
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    anygpu.install()
    with pytest.warns(FallbackWarning, match="running on the CPU, because no GPU was found"):
        assert InferenceSession(SOURCE, providers=[CPU]).get_providers() == [CPU]
    anygpu.install(fallback=False)
    with pytest.raises(anygpu.Error, match="no GPU was found"):
        InferenceSession(SOURCE, providers=[CPU])


def test_a_model_that_we_cannot_take_runs_as_the_program_asked(device, tmp_path):
    anygpu.install(device)
    options = session_options()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")  # Our groups cannot be saved.
    with pytest.warns(FallbackWarning, match="cannot take a model of"):
        session = InferenceSession(SOURCE, options, [CPU])
    assert session.get_providers() == [CPU]
    assert_same(session.run(None, FEEDS), ANSWER)
    assert [each.op_type for each in onnx.load(tmp_path / "saved.onnx").graph.node] == ["Neg"]


@pytest.mark.filterwarnings("error")
def test_the_programs_own_mistakes_raise_what_it_expects(device):
    anygpu.install(device)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidProtobuf):
        InferenceSession(b"not a model")
    feeds = {"x": normal(5, 4), "i": np.array([4, 0])}
    session = InferenceSession(build([node("Gather", "x i")], feeds).SerializeToString(), session_options())
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="out of data bounds"):
        session.run(None, feeds | {"i": np.array([9, 0])})
    (group,) = newest_partitions()
    launches = group.model.main.launches
    assert_same(session.run(None, feeds), [feeds["x"][[4, 0]]])
    assert group.model.main.launches == launches + 1


def test_a_run_that_fails_only_with_us_moves_to_the_programs_providers(device, monkeypatch):
    def fail(*_):
        raise anygpu.Error("the device is out of memory")

    anygpu.install(device)
    session = InferenceSession(SOURCE, session_options())
    monkeypatch.setattr(partition.Partition, "compute", fail)
    with pytest.warns(FallbackWarning, match="cannot run .* because the device is out of memory") as caught:
        for _ in range(2):
            assert_same(session.run(None, FEEDS), ANSWER)
    assert len(caught) == 1


def test_our_own_references_and_fallbacks_stay_on_the_cpu(device, caplog):
    anygpu.install(device)
    nodes = [node("Neg", "x", "a"), node("Cast", "a", "text", to=8), node("Cast", "text", to=1)]
    feeds = {"x": np.float32([1, 2])}
    with caplog.at_level(logging.INFO):
        report = anygpu.compare(build(nodes, feeds), feeds, device)
    assert report.ok and report.cpu_nodes
    assert not [each for each in caplog.records if each.name == "anygpu.install"]


PROGRAM = """
import multiprocessing, sys

def work():
    import numpy as np
    from onnxruntime import InferenceSession
    session = InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    print(session.get_providers()[0], session.run(None, {"x0": np.ones((3, 4), np.float32)})[0].sum(), flush=True)

if __name__ == "__main__":
    assert "onnxruntime" not in sys.modules and sys.customized
    import onnxruntime
    for method in set(multiprocessing.get_all_start_methods()) - {"forkserver"}:
        (child := multiprocessing.get_context(method).Process(target=work)).start()
        child.join()
    sys.exit(int(sys.argv[2]))
"""


def test_exec_reaches_children_that_are_forked_or_spawned(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    (tmp_path / "app.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    device = anygpu.devices()[0].id
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])}
    command = [sys.executable, "-m", "anygpu.cli", "exec", "--device", device, sys.executable, "app.py", "--help", "7"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    children = 2 if hasattr(os, "fork") else 1
    assert (done.returncode, done.stdout) == (7, f"{NAME} -12.0\n" * children), done.stderr
    assert done.stderr.count("anygpu: 'model.onnx' runs on ") == children


def test_exec_of_a_missing_program(capsys):
    from anygpu.cli import main

    with pytest.raises(SystemExit, match="2"):
        main(["exec", "--", "no-such-program"])
    assert capsys.readouterr().err.startswith("error: cannot run 'no-such-program'")
