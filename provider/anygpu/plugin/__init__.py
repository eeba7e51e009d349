"""anygpu as an execution provider of onnxruntime, through its plugin interface."""

from __future__ import annotations

import importlib.util
import threading

from anygpu_graph.errors import Error

NAME = "AnyGpuExecutionProvider"
_lock = threading.RLock()


def get_ep_name() -> str:
    """The name to give in onnxruntime's `providers`."""
    return NAME


def get_library_path() -> str:
    """The library for `onnxruntime.register_execution_provider_library`. It works only in this process."""
    shim = importlib.util.find_spec(f"{__name__}._shim")
    if shim is None or shim.origin is None:
        raise Error(
            "the onnxruntime plugin was not built, because no C compiler worked when anygpu was installed: "
            "install one (Debian and Ubuntu: apt install gcc), then install anygpu again with pip's --no-cache-dir"
        )
    from .factory import attach

    with _lock:
        attach(shim.origin)
    return shim.origin


def register() -> None:
    """Make the provider known to onnxruntime, unless it already is."""
    import onnxruntime

    from .abi import check_version

    check_version(onnxruntime.__version__)
    with _lock:
        if all(device.ep_name != NAME for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(NAME, get_library_path())
