"""The kernel that is being written, as tensors and template kernels see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from anygpu_kernels.context import Origin
from anygpu_shaders.language import Index, Memory, Scalar, Value

from .layout import Indices
from .storage import Storage


class Uniform(int):
    """The 32 bits of a number that a kernel reads from its parameters. Equal ones are still distinct."""


class KernelAccess(Protocol):
    """What a kernel's body may ask of its writer."""

    supplied: dict[Storage, Value]  # Values that a template kernel has put in place of storages.

    def read(self, storage: Storage, address: Callable[[], Index], type: Scalar | None = None) -> Value:
        """One element: from registers if this kernel computes it, or else from memory, as any `type`."""

    def uniform(self, word: Uniform) -> Value:
        """The word, as int32."""

    def memory(self, storage: Storage) -> Memory:
        """The storage's buffer."""

    def preload(self, elements: Sequence[tuple[Indices, Value | bool]], only_weights: bool) -> None:
        """Start the loads that the epilogue will make for these elements, each with its mask."""

    def check(self, condition: Value, origin: Origin, problem: str) -> None:
        """Report a fault where the condition is false."""


_kernel: ContextVar[KernelAccess] = ContextVar("kernel")
current_kernel = _kernel.get


def forbid_in_kernel() -> None:
    """Layers with different weights share a kernel, so its code must not follow a constant that it did not capture."""
    assert _kernel.get(None) is None, "read a constant's values before the kernel is written, and close over them"


@contextmanager
def writing(kernel: KernelAccess) -> Iterator[None]:
    token = _kernel.set(kernel)
    try:
        yield
    finally:
        _kernel.reset(token)
