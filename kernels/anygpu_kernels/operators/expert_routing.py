"""Routing for a mixture of experts: which experts a token goes to, and arranging the rows for a grouped GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.symbolic.sizes import power_of_two_above, typical
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, narrow, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise, widened
from anygpu_kernels.tensor.reduction import SUM, reduce
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import for_each, writable_copy
from anygpu_shaders import maths
from anygpu_shaders.language import I32, Index, Value, where

from .scans import scan
from .sorting import best_positions

FEWEST_GROUPED = 2  # Up to this many routes for an average expert, sorting them saves less than it costs.
TILE_ROWS = 16, 64  # The least and the most.


def top_experts(logits: LazyTensor, k: int) -> LazyTensor:
    """Each token's best k experts, best first. Ties go to the later expert, as in onnxruntime."""
    count = logits.shape[1]
    from_end = best_positions(narrow(logits, 1, count - 1, count, -1), k, largest=True)
    return pointwise(lambda position: count - 1 - position, from_end)


def of_experts(x: LazyTensor, experts: LazyTensor) -> LazyTensor:
    """x[token, experts[token, choice]]."""
    return computed(experts.shape, x.dtype, lambda t, c: x[t, Index.of(experts[t, c], 0)], [x, experts])


def softmax_weights(logits: LazyTensor, experts: LazyTensor, among_chosen: bool) -> LazyTensor:
    """The chosen experts' probabilities, from a softmax over them alone, or over all."""
    chosen = of_experts(widened(logits), experts)
    best = narrow(chosen, 1, 0, 1)

    def exponentials(x: LazyTensor) -> LazyTensor:
        return pointwise(lambda value, largest: maths.exp(value - largest), x, best, cost=COSTLY)

    return normalised(exponentials(chosen), exponentials(chosen if among_chosen else widened(logits)))


def normalised(weights: LazyTensor, among: LazyTensor) -> LazyTensor:
    totals = reduce(among, [1], SUM)
    return pointwise(lambda weight, total: where(total == 0, 0, weight / total), weights, totals).stored()


@dataclass(frozen=True)
class Tiles:
    """The routes from tokens to experts, as the rows of tiles that have one expert each."""

    experts: LazyTensor  # Of each tile.
    tokens: LazyTensor  # Of each tile and row. A spare row repeats token 0.
    slots: LazyTensor  # For each token and choice, its row among those of all the tiles.

    def gather(self, x: LazyTensor) -> LazyTensor:
        """From (tokens, width) to (tiles, rows, width)."""
        tokens = self.tokens

        def element(tile: Index, row: Index, channel: Index) -> Value:
            return x[Index.of(tokens[tile, row], 0), channel]

        return computed((*tokens.shape, x.shape[1]), x.dtype, element, [x, tokens])

    def combine(self, results: LazyTensor, weights: LazyTensor) -> LazyTensor:
        """From (tiles, rows, width), each token's weighted sum. It is a gather, so the order of the sum is fixed."""
        slots, rows = self.slots, reshape(results, [self.tokens.count, results.shape[2]])

        def element(token: Index, choice: Index, channel: Index) -> Value:
            return rows[Index.of(slots[token, choice], 0), channel] * weights[token, choice]

        terms = computed((*slots.shape, rows.shape[1]), weights.dtype, element, [rows, slots, weights])
        return reduce(terms, [1], SUM, results.dtype)


def tiles_for(experts: LazyTensor, count: int) -> Tiles:
    """A few routes are a tile each, for a GEMV. Many are sorted by expert, so that its weights are read once a tile."""
    routes, k = experts.count, experts.shape[1]
    if typical(routes) > FEWEST_GROUPED * count:
        least, most = TILE_ROWS
        return _sorted(
            experts.stored(), count, min(max(power_of_two_above(typical(routes) // count) // 2, least), most)
        )
    tokens = computed((routes, 1), I32, lambda route, _: (route // k).to(I32))
    slots = computed(experts.shape, I32, lambda token, choice: (token * k + choice).to(I32))
    return Tiles(reshape(experts, [routes]), tokens, slots)


def _sorted(experts: LazyTensor, count: int, rows: int) -> Tiles:
    """A counting sort. The number of tiles is the most that any routing needs, so the host need not see this one."""
    tokens, k = experts.shape[0], int(experts.shape[1])
    tiles = (tokens * k + count * (rows - 1)) // rows

    def is_routed(expert: Index, token: Index) -> Value:
        flags = [(experts[token, choice] == expert.to(I32)).to(I32) for choice in range(k)]
        return sum(flags[1:], flags[0])

    ranks = scan(computed((count, tokens), I32, is_routed, [experts], cost=k), 1, SUM)
    needed = computed((count,), I32, lambda e: (Index.of(ranks[e, tokens - 1] + rows - 1, 0) // rows).to(I32), [ranks])
    ends = scan(needed, 0, SUM)

    def slot(token: Index, choice: Index) -> Value:
        expert = Index.of(experts[token, choice], 0)
        return (ends[expert] - needed[expert]) * rows + ranks[expert, token] - 1

    def is_past(tile: Index, expert: Index) -> Value:
        """Spare tiles count as the last real one, so that they read no other expert."""
        return ((ends[expert] <= tile.to(I32)) & (ends[expert] < ends[count - 1])).to(I32)

    def place(route: Sequence[Index], write: Writer) -> None:
        write([(divmod(Index.of(slots[route], 0), rows), route[0].to(I32))])

    slots = computed(experts.shape, I32, slot, [experts, ends, needed, ranks]).stored()
    sources = writable_copy(broadcast_to(from_array(0, I32), [tiles, rows]))
    for_each("route", [slots], [sources], slots.shape, place)
    owners = reduce(computed((tiles, count), I32, is_past, [ends]), [1], SUM)
    return Tiles(reshape(owners, [tiles]), sources, slots)
