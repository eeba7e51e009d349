"""Finding Vulkan's loader on macOS, where Homebrew and the SDK put it outside the folders that dlopen searches."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DECLARATIONS = "vulkan._vulkancache"  # The binding's module that holds its `ffi`.


def macos_loaders() -> list[Path]:
    """The loaders that are installed, best first. MoltenVK has the same entry points, and works with no loader."""
    chosen = [os.environ.get("VULKAN_SDK"), sys.prefix, os.environ.get("HOMEBREW_PREFIX")]
    prefixes = [*filter(None, chosen), "/opt/homebrew", "/usr/local", "/opt/local"]
    paths = [Path(prefix, "lib", name) for name in ("libvulkan.1.dylib", "libMoltenVK.dylib") for prefix in prefixes]
    # An SDK's own loader finds no driver until its setup-env.sh has run, and that sets VULKAN_SDK.
    paths += sorted(Path.home().glob("VulkanSDK/*/macOS/lib/libMoltenVK.dylib"), reverse=True)
    return [path for path in paths if path.exists()]


class _Redirected:
    """An `ffi` that opens the first of some libraries that will load, in place of the one that it is asked for."""

    def __init__(self, ffi: Any, paths: Sequence[Path]) -> None:
        self._ffi, self._paths = ffi, paths

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ffi, name)

    def dlopen(self, name: str) -> Any:
        for path in self._paths:
            with contextlib.suppress(OSError):  # It may be built for the other kind of Mac.
                return self._ffi.dlopen(str(path))
        return self._ffi.dlopen(name)


def import_binding(paths: Sequence[Path]) -> None:
    """Import `vulkan` on one of these loaders. It has no option for that: as it is imported, it opens a bare name."""
    package = importlib.util.find_spec("vulkan")
    if not paths or "vulkan" in sys.modules or package is None or package.origin is None:
        return
    spec = importlib.util.spec_from_file_location(DECLARATIONS, Path(package.origin).with_name("_vulkancache.py"))
    assert spec and spec.loader
    declarations: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(declarations)
    ffi = declarations.ffi
    declarations.ffi = _Redirected(ffi, paths)
    sys.modules[DECLARATIONS] = declarations
    try:
        binding: Any = importlib.import_module("vulkan")
        binding.ffi = binding._vulkan.ffi = ffi
    finally:
        declarations.ffi = ffi
