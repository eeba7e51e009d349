"""Builds the plugin's library. It is plain C that links to nothing, so one wheel serves every version of Python.

    python setup.py build_ext --inplace                    # In a clone, with no network.
    ANYGPU_PLATFORM=win_amd64 pip wheel --no-deps .        # For another platform, as scripts/wheels does.

With no C compiler, and for another platform, the compiler is Zig's, which pip fetches for the build alone.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE = "provider/anygpu/plugin/shim.c"
SUFFIXES = {"win32": ".dll", "darwin": ".dylib"}  # Elsewhere it is .so.
# By a wheel's platform tag: its `sys.platform`, and Zig's name for it.
TARGETS = {
    "win_amd64": ("win32", "x86_64-windows-gnu"),
    "win_arm64": ("win32", "aarch64-windows-gnu"),
    "macosx_11_0_arm64": ("darwin", "aarch64-macos.11.0"),
    "manylinux_2_17_x86_64": ("linux", "x86_64-linux-gnu.2.17"),
    "manylinux_2_17_aarch64": ("linux", "aarch64-linux-gnu.2.17"),
}
PLATFORM = os.environ.get("ANYGPU_PLATFORM")
if PLATFORM and PLATFORM not in TARGETS:
    sys.exit(f"ANYGPU_PLATFORM is {PLATFORM!r}, but must be one of: {', '.join(TARGETS)}")
SYSTEM, ZIG_TARGET = TARGETS[PLATFORM] if PLATFORM else (sys.platform, "native")
SUFFIX = SUFFIXES.get(SYSTEM, ".so")


def arguments(output: str | Path) -> list[str]:
    flags = ["-shared", "-Os", "-ffreestanding", "-fno-stack-protector"]
    if SYSTEM == "win32":
        flags += ["-s", "-nostdlib", "-Wl,--entry=anygpu_entry"]
    elif SYSTEM != "darwin":  # Apple's linker insists on libSystem.
        flags += ["-s", "-nostdlib", "-fPIC"]
    return [*flags, SOURCE, "-o", str(output)]


def system_compiler() -> list[str] | None:
    """It is tried, since one may be there and not work. On a Mac, `cc` may only offer to install the real one."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        try:
            if sys.platform == "darwin":
                subprocess.run(["xcode-select", "--print-path"], check=True, capture_output=True)
            subprocess.run([*compiler, *arguments(Path(folder, f"_shim{SUFFIX}"))], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return None
    return compiler


COMPILER = None if PLATFORM or SYSTEM == "win32" else system_compiler()
ZIG = [sys.executable, "-m", "ziglang", "cc", "-target", ZIG_TARGET, "-mcpu=baseline"]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + SUFFIX

    def build_extensions(self) -> None:
        output = Path(self.get_ext_fullpath(self.extensions[0].name))
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:  # A linker for Windows writes other files beside its output.
            built = Path(folder, output.name)
            subprocess.run([*(COMPILER or ZIG), *arguments(built)], check=True)
            self.copy_file(str(built), str(output))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", PLATFORM or super().get_tag()[2]


setup(
    ext_modules=[Extension("anygpu.plugin._shim", [SOURCE])],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
    setup_requires=[] if COMPILER else ["ziglang"],
)
