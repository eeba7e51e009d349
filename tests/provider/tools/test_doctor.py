"""`anygpu doctor`, on healthy drivers, and with its child process made to misbehave."""

import json
import os
import sys
import time

import onnxruntime
import pytest
from claims import claim
from conftest import DEVICES

import anygpu
from anygpu.cli import main
from anygpu.device.discovery import find_device
from anygpu.tools.doctor import child, examination, installation, isolation
from anygpu.tools.doctor.checks import CHECKS
from anygpu_shaders.ir.architectures import NVIDIA

# One check meets a device that adds 1 to its results, and another a driver that aborts.
SICK_CHILD = """
import os, sys, anygpu
from anygpu.tools.doctor import child
run = anygpu.InferenceSession.run
def wrong():
    anygpu.InferenceSession.run = lambda *given: [each + 1 for each in run(*given)]
    return child.CHECKS["gemv"]()
def crash():
    print("assertion failed in the driver", flush=True)
    os.abort()
child.CHECKS.update(wrong=wrong, crash=crash)
child.main(*sys.argv[1:])
"""
STAND_IN = """
import json, sys, time
for step in sys.argv[3:]:
    time.sleep(600 if step == "hang" else 0)
    with open(sys.argv[1], "a") as file:
        print(json.dumps({"status": "failed" if step == "open" else "ok"}), file=file)
sys.exit(7)
"""


@pytest.fixture
def doctor(capsys):
    def run(*options):
        with pytest.raises(SystemExit) as exit:
            main(["doctor", "--seconds", "900", *options])
        return exit.value.code, capsys.readouterr().out

    return run


@pytest.mark.skipif(not os.environ.get("ANYGPU_TEST_ALL"), reason="set ANYGPU_TEST_ALL=1")
def test_every_device_is_checked_and_timed(doctor, unguarded_memory):
    status, printed = doctor("--json")
    report = json.loads(printed)
    assert (status, report["ok"], report["complete"], report["faults"]) == (0, True, True, [])
    assert [each["id"] for each in report["devices"]] == [each.id for each in anygpu.devices()]
    for device in report["devices"]:
        assert list(device["checks"]) == ["open", *CHECKS, "plugin"]
        assert device["features"]["workgroup_size"] >= 128
        assert [each["value"] > 0 for each in device["speed"].values()] == [True] * 3


def test_a_gpus_matrix_units_are_reported_by_name(monkeypatch, tmp_path):
    units = {"matrix": NVIDIA.matrix, "integer_matrix": NVIDIA.integer_matrix}
    claim(monkeypatch, DEVICES[0], architecture=NVIDIA, **units)
    child.main(str(tmp_path / "results"), DEVICES[0], "open")
    features = json.loads((tmp_path / "results").read_text())["features"]
    assert [features[name] for name in ("architecture", *units)] == ["NVIDIA", *(each.name for each in units.values())]


def test_a_crash_and_a_wrong_result_are_findings(doctor, monkeypatch):
    info = find_device(DEVICES[0])
    listing = {"status": "ok", "messages": [], "devices": [vars(info) | {"is_gpu": info.is_gpu}]}
    monkeypatch.setattr(isolation, "CHILD", [sys.executable, "-c", SICK_CHILD])
    monkeypatch.setattr(examination, "APIS", [info.api])
    monkeypatch.setattr(examination, "_list_devices", lambda api, deadline: listing)
    monkeypatch.setattr(examination, "CHECKS", ["gemv", "crash", "wrong"])
    monkeypatch.setattr(examination, "SPEEDS", [])
    monkeypatch.setattr(installation, "onnxruntime_unfit", lambda: "the plugin is left out")
    status, printed = doctor()
    rows = {words[0]: " ".join(words[1:]) for words in map(str.split, printed.splitlines()) if words}
    assert status == 1 and rows["Driver:"] == info.driver
    assert rows["gemv"].startswith("ok") and rows["wrong"].startswith("wrong y: 136 of 136 elements differ")
    assert rows["crash"].startswith("crashed") and "assertion failed in the driver" in rows["crash"]
    assert rows["FAILED:"].startswith(f"crash on {info.id}, wrong on {info.id}.")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' loaders are set up in other ways")
def test_a_driver_that_does_not_load_is_named(doctor, monkeypatch, tmp_path):
    manifest = {"file_format_version": "1.0.0", "ICD": {"library_path": "libabsent.so", "api_version": "1.3.0"}}
    (tmp_path / "absent.json").write_text(json.dumps(manifest))
    (tmp_path / "absent.icd").write_text("libabsent.so\n")
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "absent.json"))
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    status, printed = doctor("--json")
    report = json.loads(printed)
    assert (status, report["ok"], report["devices"]) == (2, False, [])
    for driver in report["drivers"].values():
        assert "no driver is installed" in driver["detail"] and "libabsent.so" in driver["messages"][0]
    assert "no GPU was found: install" in report["advice"][-1]


@pytest.mark.parametrize(
    ("steps", "seconds", "statuses"),
    [
        (["hang", "later"], 0.5, {"hang": "timed out", "later": "timed out"}),
        (["first"], 300, {"first": "ok", "exit": "crashed"}),
        (["open", "later"], 300, {"open": "failed"}),
    ],
)
def test_a_hang_a_crash_at_exit_and_a_device_that_does_not_open(monkeypatch, steps, seconds, statuses):
    monkeypatch.setattr(isolation, "CHILD", [sys.executable, "-S", "-c", STAND_IN])
    results = isolation.take_steps("a device", steps, time.monotonic() + seconds).results
    assert {step: result["status"] for step, result in results.items()} == statuses


def install(site, name, version, folder):
    record = site / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (site / folder).mkdir()
    (site / folder / "__init__.py").touch()
    (record / "RECORD").write_text(f"{folder}/__init__.py,,\n")


def test_another_build_of_onnxruntime_is_noticed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    install(tmp_path, "onnxruntime-genai", "0.9.0", "onnxruntime_genai")
    assert not installation.onnxruntime_overwritten() and not installation.onnxruntime_unfit()
    install(tmp_path, "onnxruntime-directml", "1.24.4", "onnxruntime")
    monkeypatch.setattr(onnxruntime, "__version__", "1.24.4")
    assert "`pip uninstall onnxruntime onnxruntime-directml`" in installation.onnxruntime_overwritten()
    assert "needs onnxruntime 1.30 or later, but this is 1.24.4" in installation.onnxruntime_unfit()
    monkeypatch.delattr(onnxruntime, "__version__")
    assert "cannot be imported" in installation.onnxruntime_unfit()
