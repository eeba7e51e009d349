"""Building the plugin's library: with the system's compiler, with none, and for other platforms."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ("graph", "kernels", "models", "provider", "shaders", "scripts")
FILES = ("MANIFEST.in", "README.md", "pyproject.toml", "setup.py")
# Each library's name, the start of its file, and the bytes of its header that name the processor.
LIBRARIES = {
    "win_amd64": ("_shim.dll", b"MZ", b"PE\0\0\x64\x86"),
    "win_arm64": ("_shim.dll", b"MZ", b"PE\0\0\x64\xaa"),
    "macosx_11_0_arm64": ("_shim.dylib", b"\xcf\xfa\xed\xfe", b"\xfe\x0c\0\0\x01"),
    "manylinux_2_17_x86_64": ("_shim.so", b"\x7fELF", b"\x03\0\x3e\0\x01"),
    "manylinux_2_17_aarch64": ("_shim.so", b"\x7fELF", b"\x03\0\xb7\0\x01"),
}
USE_THE_PLUGIN = """
import sys, anygpu
from plugin_support import plugin_session
from support import assert_same, normal, single
model, feeds = single("Neg", normal(5))
assert_same(plugin_session(model, "auto").run(None, feeds), [-feeds["x0"]])
assert anygpu.get_library_path().startswith(sys.argv[1])
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests name Linux's files")
downloads_zig = pytest.mark.skipif(not os.environ.get("ANYGPU_TEST_ALL"), reason="set ANYGPU_TEST_ALL=1")


@pytest.fixture
def clone(tmp_path):
    for name in SOURCES:
        shutil.copytree(ROOT / name, tmp_path / "clone" / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in FILES:
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def use_the_plugin(site):
    search_path = os.pathsep.join([str(site), str(ROOT / "tests")])
    run(sys.executable, "-c", USE_THE_PLUGIN, site, cwd=site, PYTHONPATH=search_path)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_systems_compiler_is_enough(clone):
    pytest.importorskip("setuptools", minversion="77")
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=clone, PIP_NO_INDEX="1")
    assert ctypes.CDLL(str(clone / "provider/anygpu/plugin/_shim.so")).ReleaseEpFactory(None) == 0


@downloads_zig
def test_pip_installs_a_working_plugin_with_no_compiler(clone, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, ".", cwd=clone, PATH="", CC="")
    use_the_plugin(site)


@downloads_zig
def test_each_wheel_holds_its_own_library(clone, tmp_path):
    run("scripts/wheels", cwd=clone, PYTHON=sys.executable)
    for tag, (name, magic, processor) in LIBRARIES.items():
        (path,) = clone.glob(f"dist/anygpu-*-py3-none-{tag}.whl")
        with zipfile.ZipFile(path) as wheel:
            assert [each for each in wheel.namelist() if "_shim" in each] == [f"anygpu/plugin/{name}"]
            library = wheel.read(f"anygpu/plugin/{name}")
            assert library.startswith(magic) and processor in library[:256] and b"CreateEpFactories" in library
            if tag == f"manylinux_2_17_{platform.machine()}":
                wheel.extractall(tmp_path / "site")
    use_the_plugin(tmp_path / "site")
