"""A session's options."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu_graph.errors import Error


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    fallback: bool = True
    tune: bool = False
    keep_fp32: frozenset[str] = frozenset()
    memory_limit: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in ("fp32", "fp16"):
            raise Error(f"precision must be 'fp32' or 'fp16', not {self.precision!r}")
        limit = self.memory_limit
        if limit is not None and (isinstance(limit, bool) or not hasattr(limit, "__index__") or limit <= 0):
            raise Error(f"memory_limit must be a positive number of bytes, not {limit!r}")
