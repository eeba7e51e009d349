"""An onnxruntime session on the plugin, as an application would make it, for the tools that check or time one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from anygpu.device.discovery import find_device
from anygpu.execute.fallbacks import CpuNode
from anygpu.execute.signature import names_in
from anygpu_graph.errors import Error
from anygpu_graph.weights.model_file import ModelSource

from . import NAME, register


class PluginSession:
    """It takes `anygpu.InferenceSession`'s arguments, and raises `anygpu.Error`. onnxruntime's optimiser is on."""

    def __init__(
        self, model: ModelSource, device: str = "auto", *, keep_fp32: Iterable[str] = (), **options: Any
    ) -> None:
        import onnxruntime

        from .provider import newest

        self.device = find_device(device)
        register()
        options = {name: value for name, value in options.items() if value is not None}
        options |= {"device": self.device.id, "keep_fp32": sorted(names_in(keep_fp32, "keep_fp32"))}
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        settings.add_session_config_entry("anygpu.install", "0")
        source = model if isinstance(model, (str, bytes, os.PathLike)) else model.SerializeToString()
        with _as_our_error():
            self._session = onnxruntime.InferenceSession(source, settings, [(NAME, options)], enable_fallback=0)
        provider = newest()
        assert provider
        self._provider = provider

    @property
    def cpu_nodes(self) -> list[CpuNode]:
        return self._provider.cpu_nodes

    @property
    def plans_loaded(self) -> int:
        return sum(each.model.loader.plans_loaded for each in self._provider.partitions)

    def _prepare(self, feeds: Mapping[str, Any]) -> bool:
        """Load the first plan for such inputs, and run nothing. Return whether a run would need no other."""
        groups = self._provider.partitions
        if len(groups) != 1 or not feeds.keys() >= set(groups[0].input_names):
            return False
        model = groups[0].model
        return model.main.prepare(model.frame([feeds[name] for name in groups[0].input_names]))

    def get_inputs(self) -> list[Any]:
        return self._session.get_inputs()

    def get_outputs(self) -> list[Any]:
        return self._session.get_outputs()

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        with _as_our_error():
            return self._session.run(output_names, dict(input_feed))


@contextlib.contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Error(our_message(error) or f"onnxruntime: {' '.join(str(error).split())}") from None


def our_message(error: Exception) -> str | None:
    """What we said, if this error of onnxruntime's began in one of our callbacks. Ctrl-C becomes itself again."""
    _, found, message = str(error).rpartition("anygpu: ")
    if found and message.startswith("KeyboardInterrupt"):
        raise KeyboardInterrupt from None
    return " ".join(message.split()) if found else None
