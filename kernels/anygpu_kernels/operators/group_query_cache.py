"""GroupQueryAttention's caches: where each sequence stands in them, sliding windows, and quantised entries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim, key_of
from anygpu_kernels.attention.cache import Append, writable_cache
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import context, once
from anygpu_kernels.quantized.weight import unpacked_fields
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import narrow, replaced, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders import maths
from anygpu_shaders.language import F32, I8, I32, U8, U32, Index, Value, as_index, masked, where

from .arguments import of_one_type


@dataclass(frozen=True, eq=False)
class Extents:
    """Where each sequence stands, as int32 tensors of shape (batch,). All but `position` count rows of the cache."""

    start: LazyTensor  # Of its first new token.
    end: LazyTensor
    position: LazyTensor  # Of its first new token in the whole sequence.


@dataclass(frozen=True, eq=False)
class Cache:
    """A node's past keys and values, with `held` rows, on their way to caches of `capacity` rows."""

    pasts: Sequence[LazyTensor | None]
    held: Dim
    capacity: Dim
    tokens: Dim
    total: Dim
    is_shared: bool  # Another layer has written this step's rows already.
    window: int | None  # If given, only so many positions must be kept, and older ones are dropped in batches.

    @staticmethod
    def of(pasts: Sequence[LazyTensor | None], k: LazyTensor, tokens: Dim, total: Dim, window: int | None) -> Cache:
        held, other = (past.shape[2] if past and past.rank == 4 else 0 for past in pasts)
        if held != other:
            raise Error(f"its past has {held!r} keys but {other!r} values")
        if window is None and total < tokens:
            raise Error(f"total_sequence_length is {total!r}, but there are {tokens!r} new tokens")
        if window is None:
            capacity = held if held >= total else total
        elif 0 < window <= held:
            capacity = held + tokens  # A step may read rows that it evicts, so it works in a longer copy.
        else:
            raise Error(f"sliding_window_cache needs a local_window_size from 1 to the cache's {held!r} rows")
        return Cache(pasts, held, capacity, tokens, total, bool(k.shape[2] != tokens), window)

    def extents(self, last: LazyTensor, counts: LazyTensor | None) -> Extents:
        """Check the lengths and store them, once for all layers. A misfit becomes zero, and fails the run."""
        origin, is_prompt = context().origin, bool(self.total == self.tokens)
        lasts, valid_rows = reshape(last, [last.count]), counts and reshape(counts, [counts.count])

        def element(sequence: Index, field: Index) -> Value:
            length = lasts[sequence].to(I32) + 1
            # A first prompt is padded on the right. Later tokens follow each sequence's own past.
            count = length if is_prompt else Value(as_index(self.tokens).op)
            count = valid_rows[sequence].to(I32) if valid_rows else count
            position = length - count
            valid = (count >= 0) & (count <= self.tokens) & (position >= 0) & (length <= self.total)
            if self.window is None:
                valid &= (length if self.is_shared else position) <= self.held
                valid &= position <= self.capacity - self.tokens
            check(valid, origin, "seqlens_k does not fit the cache")
            first, end = (Index.of(where(valid, value, 0), 0) for value in (position, length))
            dropped = self._dropped(end if self.is_shared else first)
            return where(field < 1, first - dropped, where(field < 2, end - dropped, first))

        def make() -> Extents:
            table = computed([last.count, 3], I32, element, [lasts, valid_rows], checks=True).stored()
            return Extents(*(reshape(narrow(table, 1, field, 1), lasts.shape) for field in range(3)))

        sizes = key_of([self.held, self.capacity, self.tokens, self.total])
        return once(("extents", last, counts, sizes, self.is_shared, self.window), make)

    def _dropped(self, length: Index) -> Index:
        """How many of the first `length` positions are no longer in the cache."""
        if self.window is None:
            return Index()
        batch = self.held - self.window + 1
        return Index.of(where(length > self.window, length - self.window, 0), 0) // batch * batch

    def updated(self, new: Sequence[LazyTensor], extents: Extents) -> tuple[list[LazyTensor], Append | None]:
        """The caches that this step attends to, and the rows that are yet to be written to them."""
        for past, rows in zip(self.pasts, new):
            if past and (past.rank != 4 or replaced(past.shape, 2, 0) != replaced(rows.shape, 2, 0)):
                raise Error(f"a cache of shape {list(past.shape)} does not fit new entries of shape {list(rows.shape)}")
            of_one_type(*filter(None, (past, rows)))
        kept = extents.end if self.is_shared else extents.start
        caches = [writable_cache(past, rows, kept, self.capacity) for past, rows in zip(self.pasts, new)]
        return caches, None if self.is_shared else Append(caches, new, extents.start)

    def present(self, caches: Sequence[LazyTensor], extents: Extents) -> list[LazyTensor]:
        """The node's outputs, from the updated caches."""
        if self.window is None:
            return list(caches)
        return [self._slid(cache, past, extents) for cache, past in zip(caches, self.pasts) if past]

    def _slid(self, cache: LazyTensor, past: LazyTensor, extents: Extents) -> LazyTensor:
        tensors = extents.start, extents.end, extents.position

        def element(sequence: Index, head: Index, row: Index, channel: Index) -> Value:
            start, end, position = (Index.of(x[sequence]) for x in tensors)
            source = row + self._dropped(position + end - start) - position + start
            with masked(is_kept := source < end):
                value = cache[sequence, head, source, channel]
            return where(is_kept, value, 0)

        result = computed(past.shape, past.dtype, element, [cache, *tensors]).stored()
        assert result.storage
        result.storage.replaces = past.storage
        return result


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a cache holds its values: as they are, or divided by a scale and rounded to 8 or 4 bits."""

    scale: LazyTensor | None = None  # It broadcasts to (batch, heads, tokens, width).
    bits: int = 0

    @staticmethod
    def of(kind: str, scale: LazyTensor | None, bits: int, like: LazyTensor) -> Encoding:
        if kind == "NONE":
            return Encoding()
        shape = [1, like.shape[1], 1, like.shape[3]] if kind == "PER_CHANNEL" else []
        if scale is None or bits not in (4, 8) or scale.count != (shape[1] * shape[3] if shape else 1):
            raise Error(f"a cache quantised {kind} needs 4 or 8 bits, and scales of shape {shape or [1]}")
        return Encoding(reshape(scale, shape), bits)

    def encoded(self, x: LazyTensor) -> LazyTensor:
        """Codes of 4 bits are kept with 8 added, two to a byte."""
        if self.scale is None:
            return x
        limit = 1 << self.bits - 1

        def code(value: Value, scale: Value) -> Value:
            steps = where(scale == 0, value, maths.divide(value, scale))
            return maths.clamp(maths.round_even(steps), -limit, limit - 1).to(I32)

        codes = pointwise(code, x, self.scale, dtype=I8, cost=6)
        if self.bits == 8:
            return codes

        def byte(*indices: Index) -> Value:
            low, high = (codes[replaced(indices, 3, 2 * indices[3] + side)] + limit for side in range(2))
            return (low | high << 4).to(U32)

        return computed(replaced(x.shape, 3, x.shape[3] // 2), U8, byte, [codes])

    def decoded(self, cache: LazyTensor, like: LazyTensor) -> LazyTensor:
        if self.scale is None:
            return cache
        zero = 8 if self.bits == 4 else 0
        codes = unpacked_fields(cache, 4, like.shape[3]) if zero else cache
        result = pointwise(
            lambda code, scale: (code.to(I32) - zero).to(F32) * scale, codes, self.scale, dtype=like.dtype
        )
        result.stays_lazy = True
        return result
