"""What the fused attention kernels know of a softmax, and the online softmax that they share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.symbolic.sizes import Dim, same
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.storage import Storage
from anygpu_shaders import maths
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.language import BOOL, I32, Index, Value, Variable, as_index, constant, masked, where
from anygpu_shaders.language.values import call

FARTHEST = 1 << 29  # Positions and windows are held within this, so that their sums fit in int32.


@dataclass(frozen=True, eq=False)
class Band:
    """The keys that each query may see: a causal mask, a window and a length. Kernels skip what lies outside it.

    `first` and `live` are sizes, or tensors with an entry for each sequence.
    """

    first: LazyTensor | Dim  # The position of the first query among the keys.
    live: LazyTensor | Dim  # Keys from this one on are padding.
    behind: int | None = None  # How far a query sees on each side of itself.
    ahead: int | None = None

    @property
    def tensors(self) -> list[LazyTensor]:
        return [each for each in (self.first, self.live) if isinstance(each, LazyTensor)]

    def mask(self, queries: Dim, keys: Dim) -> LazyTensor:
        """Bools of shape (sequences or 1, 1, queries, keys)."""

        def element(sequence: Index, head: Index, query: Index, key: Index) -> Value:
            here = _entry(self.first, sequence) + query
            allowed = key < _entry(self.live, sequence)
            if self.behind is not None:
                allowed &= key >= here - min(self.behind, FARTHEST)
            if self.ahead is not None:
                allowed &= key <= here + min(self.ahead, FARTHEST)
            return allowed

        sequences = self.tensors[0].shape[0] if self.tensors else 1
        return computed([sequences, 1, queries, keys], BOOL, element, self.tensors, cost=0)

    def span(self, sequence: Index, first_query: Index, last_query: Index, keys: Dim) -> tuple[Index, Index]:
        """Inside a kernel, the first key that one of these queries sees, and the one after the last."""
        first, end = _entry(self.first, sequence), _entry(self.live, sequence).clamp(0, keys)
        if self.ahead is not None:
            end = (first + last_query + min(self.ahead, FARTHEST) + 1).clamp(0, end)
        if self.behind is None:
            return Index(), end
        return (first + first_query - min(self.behind, FARTHEST)).clamp(0, end), end

    def without_padding(self, x: LazyTensor) -> LazyTensor:
        """Values of shape (sequences, ..., keys, width), with zeros for padding, which may hold anything."""
        if not isinstance(self.live, LazyTensor):
            return x

        def element(*indices: Index) -> Value:
            with masked(inside := indices[-2] < _entry(self.live, indices[0])):
                value = x[indices]
            return value if x.storage else where(inside, value, 0)

        return computed(x.shape, x.dtype, element, [x, self.live], cost=0, order=x.layout.order)


def _entry(source: LazyTensor | Dim, sequence: Index) -> Index:
    if not isinstance(source, LazyTensor):
        return as_index(source)
    return Index.of(source[sequence].to(I32), -FARTHEST, FARTHEST)


@dataclass(frozen=True, eq=False)
class Softmax:
    """Marks a softmax along the last axis."""

    scores: LazyTensor
    zeroes_nan: bool = False  # A row whose weights are NaN gives zeros.
    zeroes_masked: bool = False  # So does one that is wholly masked by minus infinity, but other NaNs stay.
    band: Band | None = None  # Scores outside it are minus infinity.
    sinks: LazyTensor | None = None  # One more score for each row, (..., queries, 1), whose value is zero.

    @property
    def key(self) -> str:
        """What decides a kernel, apart from its tensors."""
        reach = self.band and (self.band.behind, self.band.ahead)
        return f"{self.zeroes_nan} {self.zeroes_masked} {reach} {bool(self.sinks)}"

    def normalised(self, row: Sequence[Index], top: Value, total: Value, sums: Sequence[Value]) -> list[Value]:
        """Inside a kernel, a row's results, from its largest score, its total weight and its weighted sums."""
        share = constant(1, total.type)
        if self.sinks:
            sink = self.sinks[(*row, 0)].to(total.type)
            shift = finite_shift(larger(top, sink))
            share = maths.exp_nonpositive(top - shift)
            total = total * share + maths.exp_nonpositive(sink - shift)
        results = [value * (share / total) for value in sums]
        if self.zeroes_nan or self.zeroes_masked:
            return [where(total > 0 if self.zeroes_nan else total != 0, value, 0) for value in results]
        return results


@dataclass(frozen=True, eq=False)
class Attention:
    """softmax(scores) v, where the scores are pointwise in `product`, which is q k."""

    softmax: Softmax
    product: Storage
    queries: LazyTensor
    keys: LazyTensor
    values: LazyTensor

    @property
    def row_axes(self) -> int:
        """How many axes count the queries that meet the same keys: two, where heads share them."""
        strides = [x.layout.strides[-3] if x.rank > 3 and x.storage else 1 for x in (self.keys, self.values)]
        return 2 if all(same(stride, 0) for stride in strides) else 1

    @property
    def heads(self) -> Sequence[Dim]:
        return self.queries.shape[: -1 - self.row_axes]

    @property
    def rows(self) -> Sequence[Dim]:
        return self.queries.shape[-1 - self.row_axes : -1]


def larger(a: Value, b: Value) -> Value:
    """The maximum of two scores. It may drop a NaN, which that score's weight then carries."""
    return call(Opcode.MAX, a, b)


def finite_shift(top: Value) -> Value:
    """What to subtract from a row's scores. It keeps the weights of a wholly masked row at zero."""
    return where(top == -maths.INF, 0, top)


def weigh(scores: Sequence[Value], top: Value, maximum: Variable, total: Variable) -> tuple[list[Value], Value]:
    """One step of an online softmax, whose maximum becomes `top`: the weights, and the factor for the earlier ones."""
    shift = finite_shift(top)
    factor = maths.exp_nonpositive(maximum.value - shift)
    weights = [maths.exp_nonpositive(score - shift) for score in scores]
    maximum.value = top
    total.value = sum(weights, total.value * factor)
    return weights, factor
