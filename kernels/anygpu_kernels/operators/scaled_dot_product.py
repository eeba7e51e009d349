"""Scaled dot-product attention, which every attention operator comes down to."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.functions import inverse_root
from anygpu_graph.symbolic.sizes import Shape, derive, same
from anygpu_kernels.attention.cache import Append
from anygpu_kernels.attention.selection import fuse
from anygpu_kernels.attention.softmax import Attention, Band, Softmax, finite_shift
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, Width
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise
from anygpu_kernels.tensor.reduction import MAXIMUM, SUM, reduce
from anygpu_kernels.tensor.templates import blank
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, F16, Value, where

from .arguments import of_one_type


@dataclass(frozen=True, eq=False)
class ScaledDotProduct:
    """Queries, keys and values are (batch, heads, tokens, width). Several heads of queries may share one of keys."""

    q: LazyTensor
    k: LazyTensor
    v: LazyTensor
    masks: Sequence[LazyTensor]  # Bools that allow keys, or floats to add to scores.
    scale: float | None
    softcap: float = 0
    band: Band | None = None
    sinks: LazyTensor | None = None  # For each head, a score that takes weight and has no value.
    zeroes_masked: bool = False  # A query that may see no key gives zeros, not NaN.

    def __post_init__(self) -> None:
        q, k, v = self.q, self.k, self.v
        if not q.rank == k.rank == v.rank == 4 or q.shape[::3] != k.shape[::3] or k.shape[:3] != v.shape[:3]:
            raise Error(
                f"queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)} do not fit each other"
            )
        if k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
            raise Error(f"{q.shape[1]!r} heads of queries cannot share {k.shape[1]!r} heads of keys")
        if self.sinks and self.sinks.count != q.shape[1]:
            raise Error(f"it needs a sink for each of {q.shape[1]!r} heads, not {self.sinks.count!r}")
        of_one_type(q, k)

    @property
    def shape(self) -> Shape:
        """Of the scores."""
        return (*self.q.shape[:3], self.k.shape[2])

    def output(self, append: Append | None = None) -> LazyTensor:
        """The weighted values, from fused kernels if they fit. `append` has yet to write to the keys and values."""
        q, k, v = self._queries(), self._grouped(self.k), self._grouped(convert(self.v, self.q.dtype))
        products = blank((*q.shape[:-1], k.shape[-2]), q.dtype.register, width=Width.WHOLE)
        assert products.storage
        softmax = Softmax(self._scores(products)[-1], False, self.zeroes_masked, self.band, self._sinks())
        result = fuse(Attention(softmax, products.storage, q, k, v), self.q.dtype, append)
        if result is None:
            result = matmul(self._unfused()[-1], self.band.without_padding(v) if self.band else v)
        return reshape(result, [*self.shape[:3], v.shape[-1]])

    def stages(self) -> list[LazyTensor]:
        """The scaled products, the capped ones, the masked ones, and the softmax's weights."""
        return [reshape(each, self.shape) for each in self._unfused()]

    def _grouped(self, x: LazyTensor) -> LazyTensor:
        """Heads that share keys get an axis of their own, along which the keys are broadcast."""
        groups = self.k.shape[1]
        if same(groups, self.q.shape[1]):
            return x
        parts = [1, 1] if x.shape[1] == 1 else [groups, x.shape[1] // groups]
        return reshape(x, [x.shape[0], *parts, *x.shape[2:]])

    def _scaled(self, x: LazyTensor) -> LazyTensor:
        scale = derive(inverse_root, self.q.shape[3]) if self.scale is None else self.scale
        return pointwise(python.mul, x, from_array(scale, self.q.dtype.register), dtype=self.q.dtype)

    @property
    def _scales_queries(self) -> bool:
        """Whether the scale is applied to the queries, not to the scores. An unscaled product may overflow float16."""
        return self.q.dtype is F16

    def _queries(self) -> LazyTensor:
        return self._grouped(self._scaled(self.q) if self._scales_queries else self.q)

    def _sinks(self) -> LazyTensor | None:
        if self.sinks is None:
            return None
        return self._grouped(broadcast_to(reshape(self.sinks, [self.shape[1], 1, 1]), [*self.shape[:3], 1]))

    def _scores(self, products: LazyTensor) -> list[LazyTensor]:
        cap = self.softcap
        scaled = products if self._scales_queries else self._scaled(products)
        capped = pointwise(lambda x: maths.tanh(x * (1 / cap)) * cap, scaled, cost=COSTLY) if cap > 0 else scaled
        scores = capped
        for mask in [*self.masks, self.band.mask(*self.shape[2:])] if self.band else self.masks:
            scores = pointwise(_applied, scores, self._grouped(_of_rank_four(mask, self.shape)))
        return [scaled, capped, scores]

    def _unfused(self) -> list[LazyTensor]:
        products = matmul(self._queries(), swapped(self._grouped(self.k)), wide=not self._scales_queries)
        stages = self._scores(products)
        return [*stages, _softmax(stages[-1], self._sinks(), self.zeroes_masked)]


def _softmax(scores: LazyTensor, sinks: LazyTensor | None, zeroes_masked: bool) -> LazyTensor:
    def weight(score: Value, top: Value) -> Value:
        return maths.exp_nonpositive(score.to(top.type) - finite_shift(top))

    def share(weight: Value, total: Value) -> Value:
        return weight * (where(total != 0, 1 / total, 0) if zeroes_masked else 1 / total)

    axes = [scores.rank - 1]
    top = reduce(scores, axes, MAXIMUM)
    if sinks:
        top = pointwise(lambda largest, sink: maths.maximum(largest, sink.to(largest.type)), top, sinks)
    weights = pointwise(weight, scores, top, dtype=top.dtype, cost=2)
    total = reduce(weights, axes, SUM)
    if sinks:
        total = pointwise(python.add, total, pointwise(weight, sinks, top, dtype=top.dtype))
    return pointwise(share, weights, total, dtype=scores.dtype)


def _applied(score: Value, mask: Value) -> Value:
    return where(mask, score, -maths.INF) if mask.type is BOOL else score + mask.to(score.type)


def _of_rank_four(mask: LazyTensor, shape: Shape) -> LazyTensor:
    if mask.rank > 4 or any(size != goal and size != 1 for size, goal in zip(mask.shape[::-1], shape[::-1])):
        raise Error(f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(shape)}")
    return reshape(mask, [*[1] * (4 - mask.rank), *mask.shape])
