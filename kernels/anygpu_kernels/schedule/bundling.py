"""Bundles: copies of several storages in one, for a step that reads more than a kernel can bind."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from anygpu_graph.symbolic.sizes import Dim, ceil_div, typical
from anygpu_kernels.context import Origin, capabilities
from anygpu_kernels.tensor.access import current_kernel
from anygpu_kernels.tensor.layout import Layout
from anygpu_kernels.tensor.lazy import view_of
from anygpu_kernels.tensor.steps import TemplateKernel
from anygpu_kernels.tensor.storage import Storage, View, Writer
from anygpu_shaders.language import U32, Index, Memory, thread_id, when

THREADS = 64
Places = dict[Storage, tuple[Storage, Dim]]  # A storage's bundle, and its start there in 16-byte vectors.


def bundle(storages: Collection[Storage], excess: int, origin: Origin) -> Places:
    """Put the smallest storages in one, so that they take `excess` fewer bindings. Empty if that cannot be done."""
    starts: dict[Storage, Dim] = {}
    whole, freed = Storage(U32, 0), 0
    for storage in sorted(storages, key=lambda each: (typical(each.bytes), each.age)):
        starts[storage], freed = whole.count // 4, freed + storage.windows
        whole.count += 4 * ceil_div(storage.bytes, 16)
        if freed - whole.windows >= excess:
            break
    else:
        return {}
    if any(storage.windows + whole.windows > capabilities().bindings for storage in starts):
        return {}
    for storage, start in starts.items():
        vectors, source = ceil_div(storage.bytes, 16), View(storage, Layout.dense((storage.count,)))
        target, body = View(whole, Layout.dense((whole.count,))), partial(_copy, storage, start, vectors)
        reads = [view_of(source, storage.type)]
        count = ceil_div(vectors, THREADS)
        TemplateKernel(reads, "bundle", count, THREADS, body, takes_epilogue=False, targets=[target], origin=origin)
    return {storage: (whole, start) for storage, start in starts.items()}


def _copy(storage: Storage, start: Dim, vectors: Dim, workgroup: Index, write: Writer) -> None:
    vector = workgroup * THREADS + thread_id()
    words: Memory = current_kernel().memory(storage).as_type(U32)
    with when(vector < vectors):
        write([(((vector + start) * 4 + lane,), words[vector * 4 + lane]) for lane in range(4)])
