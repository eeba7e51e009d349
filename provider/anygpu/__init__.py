"""Run ONNX models on any GPU, through Vulkan or OpenCL."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anygpu.device.discovery import devices as devices
    from anygpu.device.transfers import Tensor as Tensor
    from anygpu.tools.comparison import compare as compare
    from anygpu_graph.errors import Error as Error

    from . import backend as backend
    from .generation.generator import Generator as Generator
    from .plugin import get_ep_name as get_ep_name
    from .plugin import get_library_path as get_library_path
    from .plugin import register as register
    from .plugin.installing import install as install
    from .session import InferenceSession as InferenceSession

# Names load on first use, so that importing the package, as pytest does for its plugin, costs nothing.
_PUBLIC = {
    "Error": "anygpu_graph.errors:Error",
    "Generator": "anygpu.generation.generator:Generator",
    "InferenceSession": "anygpu.session:InferenceSession",
    "Tensor": "anygpu.device.transfers:Tensor",
    "backend": "anygpu.backend:",
    "compare": "anygpu.tools.comparison:compare",
    "devices": "anygpu.device.discovery:devices",
    "get_ep_name": "anygpu.plugin:get_ep_name",
    "get_library_path": "anygpu.plugin:get_library_path",
    "install": "anygpu.plugin.installing:install",
    "register": "anygpu.plugin:register",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'anygpu' has no attribute {name!r}")
    module, _, attribute = _PUBLIC[name].partition(":")
    loaded = importlib.import_module(module)
    found = globals()[name] = getattr(loaded, attribute) if attribute else loaded
    return found


def __dir__() -> list[str]:
    return __all__
