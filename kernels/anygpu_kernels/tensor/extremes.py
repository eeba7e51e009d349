"""How far a whole tensor reaches below and above zero, found by the kernel that computes it, with atomics."""

from __future__ import annotations

from anygpu_kernels.context import capabilities, once
from anygpu_shaders.language import F32, Index, constant, thread_id, when

from .layout import Layout
from .lazy import LazyTensor, Width, view_of
from .movement import permute
from .steps import Extremes, TemplateKernel
from .storage import Storage, View, Writer


def extremes(x: LazyTensor) -> tuple[LazyTensor, LazyTensor]:
    """Two float32 scalars that are never negative. NaNs do not count."""
    storage = _cleared(Storage(F32, 2))
    if not x.is_empty:
        x = permute(x, x.layout.order)  # Alone, it is a kernel that goes through x in row-major order.
        Extremes([x], targets=[View(storage, Layout.dense(()).broadcast(x.shape))])
    below, above = (view_of(View(storage, Layout((), (), side)), F32, Width.EITHER) for side in (0, 1))
    return below, above


def _cleared(storage: Storage) -> Storage:
    """One kernel clears as many of a plan's pairs as it can bind."""
    kernels: list[TemplateKernel] = once(_cleared, list)
    view = View(storage, Layout.dense((2,)))
    if kernels and len(kernels[-1].targets) < capabilities().bindings - 1:
        kernels[-1].targets = [*kernels[-1].targets, view]
        storage.writers.append(kernels[-1])
    else:
        kernels.append(TemplateKernel([], "clear", 1, 32, _clear, takes_epilogue=False, targets=[view]))
    return storage


def _clear(_: Index, *writers: Writer) -> None:
    with when(thread_id() < 1):
        for write in writers:
            write([((side,), constant(0, F32)) for side in (0, 1)])
