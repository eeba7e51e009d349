"""Run ONNX models on any GPU, through Vulkan or OpenCL."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anygpu.graph.errors import Error as Error

    from . import backend as backend
    from .comparison import compare as compare
    from .plugin import get_ep_name as get_ep_name
    from .plugin import get_library_path as get_library_path
    from .plugin import register as register
    from .runtimes import devices as devices
    from .session import InferenceSession as InferenceSession
    from .transfers import Tensor as Tensor

# Names load on first use, so that importing the package, as pytest does for its plugin, costs nothing.
_PUBLIC = {
    "Error": "graph.errors:Error",
    "InferenceSession": "session:InferenceSession",
    "Tensor": "transfers:Tensor",
    "backend": "backend:",
    "compare": "comparison:compare",
    "devices": "runtimes:devices",
    "get_ep_name": "plugin:get_ep_name",
    "get_library_path": "plugin:get_library_path",
    "register": "plugin:register",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'anygpu' has no attribute {name!r}")
    module, _, attribute = _PUBLIC[name].partition(":")
    loaded = importlib.import_module(f"anygpu.{module}")
    found = globals()[name] = getattr(loaded, attribute) if attribute else loaded
    return found


def __dir__() -> list[str]:
    return __all__
