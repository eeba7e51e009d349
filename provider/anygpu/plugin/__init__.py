"""anygpu as an execution provider of onnxruntime, through its plugin interface."""

from __future__ import annotations

import sys
import threading
from pathlib import Path

from anygpu_graph.errors import Error

NAME = "AnyGpuExecutionProvider"
LIBRARY = Path(__file__).with_name("_shim" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so"))
_lock = threading.RLock()


def get_ep_name() -> str:
    """The name to give in onnxruntime's `providers`."""
    return NAME


def get_library_path() -> str:
    """The library for `onnxruntime.register_execution_provider_library`. It works only in this process."""
    return _attached(None)


def register() -> None:
    """Make the provider known to onnxruntime, unless it already is."""
    register_for(None)


def register_for(api: str | None) -> None:
    """Listing only one API's devices spares loading the other's drivers. The `device` option can still name them."""
    import onnxruntime

    from .abi import check_version

    check_version(onnxruntime.__version__)
    with _lock:
        if all(device.ep_name != NAME for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(NAME, _attached(api))


def _attached(api: str | None) -> str:
    if not LIBRARY.is_file():
        raise Error(f"the plugin's library is missing from {str(LIBRARY)!r}: install anygpu again with pip")
    from .factory import attach

    with _lock:
        attach(str(LIBRARY), api)
    return str(LIBRARY)
