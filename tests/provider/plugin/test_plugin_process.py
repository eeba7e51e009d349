"""The plugin and its process: registering, Ctrl-C, exit, and machines that lack something."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import DEVICES

import anygpu

PRELUDE = """
import sys, numpy as np, onnxruntime, anygpu
from support import single
x = np.arange(12, dtype=np.float32).reshape(3, 4)
large = np.ones((600, 500), np.float32)
def open_session(x, **options):
    model = single("Neg", x)[0].SerializeToString()
    return onnxruntime.InferenceSession(model, providers=[(anygpu.get_ep_name(), {"device": sys.argv[1], **options})])
"""


def run_script(script, device, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])} | environment
    command = [sys.executable, "-P", "-c", PRELUDE + script, device]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_registering_by_hand_and_exiting_with_everything_alive(device):
    script = """
import ctypes
onnxruntime.register_execution_provider_library("mine", anygpu.get_library_path())
anygpu.register()
open_session(x).run(None, {"x0": x})
onnxruntime.unregister_execution_provider_library("mine")
anygpu.register()
plain, cyclic, leaked = open_session(x), open_session(large), open_session(large)
cyclic.itself, results = cyclic, [plain.run(None, {"x0": x}), cyclic.run(None, {"x0": large})]
ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
info = onnxruntime.get_ep_devices()[-1].memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)
on_device = onnxruntime.OrtValue.ortvalue_from_numpy(large, "gpu", info.device_id, info.device_vendor_id)
sys.late = open_session(x), results, on_device
print(plain.get_providers()[0], results[0][0].sum())
"""
    done = run_script(script, device)
    assert (done.returncode, done.stdout, done.stderr) == (0, "AnyGpuExecutionProvider -66.0\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="it needs an interval timer")
def test_ctrl_c_never_yields_a_wrong_result(device):
    script = """
import random, signal, time, timeit
onnxruntime.set_default_logger_severity(4)
ignored = []  # Python itself drops an interrupt that strikes in a destructor.
sys.unraisablehook = lambda failure: failure.exc_type is KeyboardInterrupt and ignored.append(KeyboardInterrupt)
anygpu.register()
random.seed(0)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for array in x, large:
    session, inside = open_session(array), 0
    seconds = min(timeit.repeat(lambda: session.run(None, {"x0": array}), number=1))
    for turn in range(100):
        given, result = array + turn, None
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, seconds))
            result = session.run(None, {"x0": given})
            for _ in range(10_000):
                if ignored:
                    raise ignored.pop()
                time.sleep(0.001)
            sys.exit("an interrupt was lost")
        except KeyboardInterrupt:
            pass
        except Exception as error:
            assert "KeyboardInterrupt" in str(error), error
            inside += 1
        assert result is None or np.array_equal(result[0], -given)
        assert np.array_equal(session.run(None, {"x0": -given})[0], given)
    assert inside
"""
    done = run_script(script, device)
    assert done.returncode == 0, done.stderr[-3000:]


def test_with_no_device_a_session_runs_on_the_cpu_and_says_what_to_install(tmp_path):
    nothing = {
        "VK_DRIVER_FILES": str(tmp_path / "none.json"),
        "OCL_ICD_VENDORS": str(tmp_path),
        "OCL_ICD_FILENAMES": "",
    }
    script = """
anygpu.register()
print(open_session(large).run(None, {"x0": large})[0].sum())
open_session(x, fallback=False)
"""
    done = run_script(script, "auto", **nothing)
    assert (done.returncode, done.stdout) == (1, "-300000.0\n")
    assert done.stderr.count("FallbackWarning: running on the CPU, because no Vulkan or OpenCL device was found") == 1
    assert "anygpu: no Vulkan or OpenCL device was found: install" in done.stderr


@pytest.mark.skipif(set(DEVICES) != {"vulkan", "opencl"}, reason="it needs both APIs")
def test_install_loads_one_apis_drivers_until_the_other_is_named():
    script = """
anygpu.install("vulkan", fallback=False)
onnxruntime.InferenceSession(single("Neg", x)[0].SerializeToString())
print("pyopencl" in sys.modules, open_session(large).run(None, {"x0": large})[0].sum())
"""
    done = run_script(script, "opencl")
    assert done.stdout == "False -300000.0\n", done.stderr
    assert "(vulkan:" in done.stderr and "(opencl:" in done.stderr


def test_an_old_onnxruntime_is_an_error(monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.24.4")
    with pytest.raises(anygpu.Error, match=r"needs onnxruntime 1.30 or later, but this is 1.24.4.*directml"):
        anygpu.register()


def test_a_host_that_has_not_started_the_python_side_gets_an_error():
    script = f"import onnxruntime; onnxruntime.register_execution_provider_library('a', {anygpu.get_library_path()!r})"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "works only in a Python process that has called anygpu.register()" in done.stderr


def test_a_vendor_id_above_two_to_the_31(device):
    script = """
import dataclasses
from anygpu.plugin import factory
found = [dataclasses.replace(info, vendor_id=0xA867_0000) for info in anygpu.devices(sys.argv[1])]
factory.devices, factory.find_device = lambda api: found.copy(), lambda name: found[0]
anygpu.register()
print([hex(e.device.vendor_id) for e in onnxruntime.get_ep_devices() if e.ep_metadata.get("device") == found[0].id])
"""
    assert run_script(script, device).stdout == "['0xa8670000']\n"


def test_without_the_shim_the_error_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr("anygpu.plugin.LIBRARY", tmp_path / "_shim.so")
    with pytest.raises(anygpu.Error, match=r"library is missing.*install anygpu again"):
        anygpu.get_library_path()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_use_after_fork_is_an_error(device):
    script = """
import os, signal, pytest
from plugin_support import on_device
onnxruntime.set_default_logger_severity(4)
anygpu.register()
arrays = x, large, np.ones((900, 500), np.float32)
sessions, value = list(map(open_session, arrays)), on_device(sys.argv[1], large)
attempts = [lambda s=s, a=a: np.array_equal(s.run(None, {"x0": a})[0], -a) for s, a in zip(sessions, arrays)]
attempts += [lambda: value.numpy().all(), lambda: on_device(sys.argv[1], large), lambda: open_session(x)]
assert all(attempt() for attempt in attempts)
if (child := os.fork()) == 0:
    signal.alarm(30)
    for attempt in attempts:
        with pytest.raises(Exception, match="do not survive fork"):
            attempt()
    sys.exit(7)
assert (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 7, status
assert all(attempt() for attempt in attempts)
"""
    done = run_script(script, device)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_with_install_a_session_made_before_a_fork_goes_on_in_the_child(device):
    script = """
import os, signal, pytest
onnxruntime.set_default_logger_severity(4)
anygpu.install(sys.argv[1])
model = single("Neg", large)[0].SerializeToString()
session = onnxruntime.InferenceSession(model)
session.run(None, {"x0": large})
if (child := os.fork()) == 0:
    signal.alarm(60)
    for make in lambda: session, lambda: onnxruntime.InferenceSession(model):
        with pytest.warns(UserWarning, match="do not survive fork"):
            assert np.array_equal(make().run(None, {"x0": large})[0], -large)
    sys.exit(7)
assert (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 7, status
"""
    done = run_script(script, device)
    assert done.returncode == 0, done.stderr[-3000:]
