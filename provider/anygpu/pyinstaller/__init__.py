"""PyInstaller's hooks for anygpu. It finds this folder through an entry point."""

import importlib.util
import os
from typing import Any


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]


def pre_find_module_path(api: Any) -> None:
    """An editable install is found by an import hook, which PyInstaller does not ask."""
    spec = importlib.util.find_spec(api.module_name)
    if spec and spec.origin:
        api.search_dirs = [os.path.dirname(os.path.dirname(spec.origin))]
