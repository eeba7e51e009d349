"""Calls `anygpu.install()` once the program has imported onnxruntime, and not before: most children never do.

Any Python that the command starts reads this file, so it imports only the standard library.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

OPTIONS = "ANYGPU_INSTALL"  # The variable that holds install's options, as JSON.


class OnnxruntimeWatcher:
    """A finder that leaves the finding to the others, and adds a step to onnxruntime's loader."""

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "onnxruntime":
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                install()

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def install() -> None:
    import json
    import warnings

    if importlib.util.find_spec("anygpu") is None:
        warnings.warn(f"anygpu is not installed for {sys.executable}, so its models are left alone", stacklevel=1)
        return
    import anygpu

    anygpu.install(**json.loads(os.environ.get(OPTIONS, "{}")))


def run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the system or the program may have its own."""
    folder = os.path.dirname(os.path.abspath(__file__))
    later = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, OnnxruntimeWatcher())
    run_hidden_sitecustomize()
