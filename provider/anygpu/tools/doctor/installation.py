"""The system and the Python packages, and what is wrong with them."""

from __future__ import annotations

import importlib
import os
import platform
from importlib import metadata
from typing import Any

from anygpu.plugin.abi import check_version
from anygpu_graph.errors import Error

PACKAGES = ("anygpu", "numpy", "onnx", "onnx-ir", "pyopencl", "vulkan")
VARIABLES = ("ANYGPU_DEVICE", "ANYGPU_LIMITS", "OCL_ICD_VENDORS", "VK_DRIVER_FILES", "VK_ICD_FILENAMES")


def describe_system() -> dict[str, Any]:
    versions = {name: next((each.version for each in metadata.distributions(name=name)), None) for name in PACKAGES}
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "packages": versions | {"onnxruntime": _imported_onnxruntime()[0]},
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }


def _imported_onnxruntime() -> tuple[str | None, str | None]:
    """Its version, or else why it cannot be imported. Uninstalling one of two builds leaves a folder with no code."""
    try:
        return importlib.import_module("onnxruntime").__version__, None
    except Exception as error:
        return None, f"onnxruntime cannot be imported ({error}): run `pip install --force-reinstall onnxruntime`"


def onnxruntime_unfit() -> str | None:
    """Why the plugin cannot work with the onnxruntime that is imported."""
    version, problem = _imported_onnxruntime()
    try:
        if version:
            check_version(version)
    except Error as error:
        return str(error)
    return problem


def onnxruntime_overwritten() -> str | None:
    """Each build of onnxruntime is a package of its own to pip, but they all install the same files."""
    builds = {each.name: each.version for each in metadata.distributions() if _is_a_build(each)}
    imported = _imported_onnxruntime()[0]
    # A nightly build's package has a suffix that its module's version lacks.
    if len(builds) < 2 and (not imported or all(version.startswith(imported) for version in builds.values())):
        return None
    installed = ", ".join(f"{name} {version}" for name, version in sorted(builds.items()))
    return (
        f"onnxruntime was overwritten by another build: pip lists {installed}, and {imported or 'none'} is "
        f"imported. Run `pip uninstall {' '.join(sorted(builds))}`, then install only one"
    )


def _is_a_build(distribution: metadata.Distribution) -> bool:
    """Packages such as onnxruntime-genai have folders of their own."""
    if not str(distribution.metadata["Name"]).startswith(("onnxruntime", "ort-nightly")):
        return False
    return distribution.files is None or any(path.parts[0] == "onnxruntime" for path in distribution.files)
