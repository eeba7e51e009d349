"""A model as the loader takes it: enough to find it in the cache, and a way to parse it if it is not there."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anygpu_graph.weights.buffers import Buffers


@dataclass(frozen=True)
class Source:
    digest: str | None  # Of all that `load` gives, but for the contents of `buffers`. With None, nothing is cached.
    buffers: Buffers
    load: Callable[[], Any]  # Gives a new onnx-ir model, whose large constants are views of `buffers`.
    overridden: frozenset[str] = frozenset()  # The inputs whose defaults runs will replace.
    limits: Mapping[str, int] = field(default_factory=dict)  # Dynamic dimensions that have one bucket, up to a size.
    dump: Callable[[str, str], object] | None = None  # Given each stage's name and text. It turns the cache off.
