"""Writing new keys and values into a cache. If the cache was donated, nothing else of it is touched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu_graph.symbolic.sizes import Dim, divides, same
from anygpu_kernels.tensor.growth import lengthened
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import replaced
from anygpu_kernels.tensor.steps import Copy
from anygpu_kernels.tensor.storage import View, Writer
from anygpu_kernels.tensor.templates import for_each, writable_copy
from anygpu_shaders.language import Index, Value, constant, masked, where


@dataclass(frozen=True, eq=False)
class Append:
    """New keys and values, (batch, heads, tokens, width), which go into `caches` at each sequence's start."""

    caches: Sequence[LazyTensor]
    new: Sequence[LazyTensor]
    starts: LazyTensor

    def start(self, sequence: Index) -> Index:
        return Index.of(self.starts[sequence], 0)

    def launch(self) -> None:
        """Write them in kernels of their own."""
        for cache, new in zip(self.caches, self.new):
            write_rows(cache, new, 2, lambda place: self.start(place[0]) + place[2], [self.starts])


def write_rows(
    cache: LazyTensor,
    new: LazyTensor,
    axis: int,
    position: Callable[[Indices], Index],
    reads: Sequence[LazyTensor | None],
) -> None:
    """Add a kernel that writes each element of `new` to a writable cache, at position(its indices) along `axis`."""
    lanes = next(n for n in (8, 4, 2, 1) if n == 1 or (divides(n, new.shape[-1]) and axis != new.rank - 1))

    def body(indices: Indices, write: Writer) -> None:
        places = [replaced(indices, -1, indices[-1] * lanes + lane) for lane in range(lanes)]
        write([(replaced(place, axis, position(place)), new[place]) for place in places])

    for_each("append", [new, *reads], [cache], replaced(new.shape, -1, new.shape[-1] // lanes), body)


def writable_cache(past: LazyTensor | None, like: LazyTensor, kept: LazyTensor, capacity: Dim) -> LazyTensor:
    """A cache for a kernel to amend, with the first `kept` rows of each sequence's past.

    The other rows are zeros in a copy. A donated past with enough room is not copied, so they stay as they are.
    """

    def element(*indices: Index) -> Value:
        if past is None:
            return constant(0, like.dtype)
        with masked(is_kept := indices[2] < Index.of(kept[indices[0]], 0)):
            value = past[indices]
        return where(is_kept, value, 0)

    content = computed(replaced(like.shape, 2, capacity), like.dtype, element, [past, kept])
    if past and same(past.shape[2], capacity):
        return writable_copy(content, past)
    grown = past and lengthened(past, 2, content.shape)
    if not (grown and grown.storage):
        return writable_copy(content)
    Copy([content], targets=[View(grown.storage, grown.layout)])
    return grown
