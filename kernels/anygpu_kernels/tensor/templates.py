"""Template kernels, which arrange their own threads: for work that is neither pointwise nor a reduction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from anygpu_graph.symbolic.sizes import Dim, ceil_div, product, same
from anygpu_kernels.context import capabilities
from anygpu_shaders.language import Index, Scalar, Value, as_index, thread_id, unravel, when

from .access import current_kernel
from .layout import Indices, Layout
from .lazy import LazyTensor, Width, fit, view_of
from .steps import Copy, TemplateKernel
from .storage import Storage, View, Writer


def blank(
    shape: Sequence[Dim], dtype: Scalar, order: Sequence[int] | None = None, width: Width = Width.EITHER
) -> LazyTensor:
    """A tensor in memory, for a kernel to write."""
    layout = Layout.dense(tuple(shape), order)
    type = LazyTensor(dtype, layout, width=width).storage_type
    return view_of(View(Storage(type, product(shape)), layout), dtype, width)


def writable_copy(x: LazyTensor, original: LazyTensor | None = None) -> LazyTensor:
    """A copy, for a kernel to amend. Nothing may read it before that kernel has been launched.

    If x was donated, the kernel may get x itself. Likewise an `original`, which must do as well as x would.
    """
    result, original = blank(x.shape, x.dtype, x.layout.order), original or x
    view, source = _view(result), original.storage
    is_whole = source and source.type is view.storage.type and same(source.count, original.count)
    if is_whole and original.layout.same_as(Layout.dense(original.shape, x.layout.order)) and original.shape == x.shape:
        view.storage.replaces = source
    if not x.is_empty:
        Copy([x], targets=[view], origin=x.origin)
    return result


def launch(
    name: str,
    reads: Sequence[LazyTensor | None],
    targets: Sequence[LazyTensor],
    workgroups: Dim,
    workgroup_size: int,
    body: Callable[..., None],
    *,
    takes_epilogue: bool = False,
    checks: bool = False,
    flops: Dim = 0,
    supplies: Mapping[LazyTensor, Sequence[Storage]] | None = None,
) -> None:
    """Add a kernel that runs body(workgroup number, *writers), with a Writer for each target.

    With `takes_epilogue`, the body must write every element of its one target exactly once.
    With `checks`, it may call `check`.
    """
    operands = [tensor for tensor in reads if tensor is not None]
    if workgroups == 0 or all(target.is_empty for target in targets):
        return
    supplies = supplies or {}
    fit([each for each in operands if each not in supplies], len(targets))
    views = list(map(_view, targets))
    TemplateKernel(
        operands, name, workgroups, workgroup_size, body, takes_epilogue, flops, supplies, checks, targets=views
    )


def for_each(
    name: str,
    reads: Sequence[LazyTensor | None],
    targets: Sequence[LazyTensor],
    shape: Sequence[Dim],
    body: Callable[..., None],
    *,
    checks: bool = False,
) -> None:
    """Add a kernel that runs body(indices, *writers) in one thread for each element of `shape`."""
    threads, count = min(128, capabilities().workgroup_size), product(shape)

    def workgroup_body(number: Index, *writers: Writer) -> None:
        position = number * threads + thread_id()
        with when(position < count):
            body(unravel(position, shape), *writers)

    launch(name, reads, targets, ceil_div(count, threads), threads, workgroup_body, checks=checks)


def update(target: LazyTensor, indices: Indices, change: Callable[[Value], Value]) -> None:
    """Inside a kernel, atomically replace an element of one of its targets by change(element)."""
    assert target.storage
    current_kernel().memory(target.storage).update(target.layout.address(tuple(map(as_index, indices))), change)


def exchange(target: LazyTensor, indices: Indices, value: Value, if_larger: bool = False) -> Value:
    """Inside a kernel, atomically replace a 32-bit element of one of its targets, and return the old one."""
    assert target.storage
    address = target.layout.address(tuple(map(as_index, indices)))
    return current_kernel().memory(target.storage).exchange(address, value, if_larger)


def _view(tensor: LazyTensor) -> View:
    assert tensor.storage
    return View(tensor.storage, tensor.layout)
