"""Flash attention: softmax(f(q k)) v in one kernel, for any pointwise f.

No pattern of nodes is matched. A product asks whether its left factor is a softmax of something
computed pointwise from another product, so every way of spelling scales and masks is covered.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

from anygpu.graph.sizes import Shape, ceil_div, product, same, same_shape, typical
from anygpu.shaders import (
    F16,
    F32,
    Index,
    Scalar,
    Value,
    Variable,
    barrier,
    combine_across,
    constant,
    masked,
    maths,
    unravel,
    where,
)
from anygpu.shaders.tiles import tile_of
from anygpu.shaders.values import call

from ..anchors import blank, launch
from ..context import capabilities, context, tuned
from ..fusion import footprint
from ..layout import Layout
from ..movement import broadcast_to
from ..storage import Storage, Writer
from ..tensor import Tensor
from .multipliers import Registers, Row, Tiles, TileSums
from .operands import panel_type, prepared, result_width
from .panels import Factor, Fetched, Panel, panel_bytes, prefetching
from .skeleton import write_rows

FEWEST_QUERIES = 8  # With fewer, as in generating text, reductions spread the work better.
TEAM = 8  # Threads across a block, without tensor cores.


@dataclass(frozen=True)
class Softmax:
    """Marks a softmax along the last axis."""

    scores: Tensor
    zeroes_nan: bool


@dataclass(frozen=True)
class Blocks:
    queries: int
    keys: int
    down: int  # Threads or subgroups. A row of scores never spans subgroups.


TILE_BLOCKS = [
    Blocks(64, 64, 4),
    Blocks(64, 32, 4),
    Blocks(128, 32, 8),
    Blocks(128, 32, 4),
    Blocks(32, 64, 2),
    Blocks(32, 32, 2),
    Blocks(16, 32, 1),
    Blocks(16, 16, 1),
]
REGISTER_BLOCKS = [
    Blocks(64, 16, 16),
    Blocks(64, 32, 16),
    Blocks(32, 32, 16),
    Blocks(32, 32, 8),
    Blocks(32, 64, 16),
    Blocks(16, 32, 16),
    Blocks(16, 16, 8),
]


def attend(weights: Tensor, values: Tensor, batch: Shape) -> Tensor | None:
    """weights @ values, with values given as (..., width, keys); None if this is no attention that fits."""
    softmax = weights.made_as
    if softmax is None or weights.storage or {weights.dtype.register, softmax.scores.dtype.register} != {F32}:
        return None
    found, scores = _product_under(softmax.scores), softmax.scores
    if not found or not found.factors or not same(product(batch), product(scores.shape[:-2])):
        return None
    queries, keys = found.factors
    type = panel_type(weights)
    _store_masks(scores, found)
    bound = footprint(scores, {}).reads.keys() - {found} | queries.leaves | keys.leaves
    if len(bound) + 3 > capabilities().bindings or typical(queries.shape[-2]) < FEWEST_QUERIES:
        return None
    depth, width = queries.shape[-1], values.shape[-2]
    if not (isinstance(depth, int) and isinstance(width, int)) or panel_type(queries) is not type:
        return None
    depth, width = depth + -depth % 16, width + -width % (16 if type is F16 else 32)
    fitting = _candidates(type, depth, width, typical(product(scores.shape[:-1])))
    if not fitting:
        return None
    values = broadcast_to(prepared(values, is_right=True), (*batch, *values.shape[-2:]))
    rank = len(batch) + 2
    order = [*range(rank - 3), rank - 2, rank - 3, rank - 1] if rank > 3 else None  # Heads are joined next.
    result = blank((*batch, scores.shape[-2], values.shape[-2]), weights.dtype, order, result_width())
    key = f"attention {[typical(size) for size in scores.shape]} {depth} {width} {type} {softmax.zeroes_nan}"
    with tuned(key, fitting) as blocks:
        kernel = _Kernel(
            softmax, found, Factor(queries), Factor(keys), Factor(values), result, type, blocks, depth, width
        )
        groups = product(batch) * ceil_div(scores.shape[-2], blocks.queries)
        flops = 2 * scores.count * (queries.shape[-1] + values.shape[-2])
        reads = [queries, keys, values, scores]
        launch(
            "attention",
            reads,
            [result],
            groups,
            _threads(type, blocks),
            kernel.body,
            takes_epilogue=True,
            flops=flops,
            supplies=found,
        )
    return result


def _product_under(scores: Tensor) -> Storage | None:
    for storage, layout in footprint(scores, {}).reads.items():
        if storage.factors and layout and layout.same_as(Layout.dense(scores.shape)):
            sides = [factor.shape[-2] for factor in storage.factors]
            if same_shape(sides, scores.shape[-2:]) and same(storage.count, scores.count):
                return storage
    return None


def _store_masks(scores: Tensor, products: Storage) -> None:
    """Masks take work to build, and every head and layer reads them."""
    for operand in scores.operands:
        if products in operand.leaves:
            _store_masks(operand, products)
        elif operand.leaves and operand.cost and operand.layout.is_broadcast:
            operand.stored()


def _threads(type: Scalar, blocks: Blocks) -> int:
    return blocks.down * (capabilities().subgroup_size if type is F16 else TEAM)


def _candidates(type: Scalar, depth: int, width: int, rows: int) -> list[Blocks]:
    device = capabilities()
    options = TILE_BLOCKS if type is F16 else REGISTER_BLOCKS
    if type is F16 and width <= 32:  # Narrow heads leave registers for twice the queries.
        options = [Blocks(128, 32, 4), *options]

    def fits(blocks: Blocks) -> bool:
        sides = [(blocks.queries, depth), (blocks.keys, depth), (width, blocks.keys)]
        sides += [] if type is F16 else [(blocks.queries, blocks.keys)]
        panels = sum(max(panel_bytes(type, *side, along) for along in (True, False)) for side in sides)
        threads = _threads(type, blocks)
        scratch = 0 if device.tile_layout_known else 32 * threads + (type is F16) * blocks.down * 1024
        held = blocks.queries * width // threads
        return (
            panels + scratch <= device.shared_bytes
            and threads <= device.group_size
            and (held <= 64 or not device.is_gpu)
        )

    fitting = list(filter(fits, options))
    if not device.is_gpu:
        return fitting[-1:]
    return sorted(fitting, key=lambda blocks: max(device.compute_units * blocks.queries / rows, 1))


@dataclass
class _Kernel:
    """Each group takes a block of queries through all the keys, and rescales its sums as the maximum grows."""

    softmax: Softmax
    product: Storage
    queries: Factor
    keys: Factor
    values: Factor
    result: Tensor
    type: Scalar
    blocks: Blocks
    depth: int
    width: int

    def body(self, number: Index, write: Writer) -> None:
        type, blocks, tiled = self.type, self.blocks, self.type is F16
        batch, block = unravel(number, [product(self.result.shape[:-2]), ceil_div(self.queries.outer, blocks.queries)])
        top = block * blocks.queries
        q = Panel(type, blocks.queries, self.depth, self.queries.along_depth or not tiled)
        k = Panel(type, blocks.keys, self.depth, self.keys.along_depth)
        v = Panel(type, self.width, blocks.keys, self.values.along_depth and tiled)
        products = Tiles(q, k, blocks.down, 1, may_shuffle=False) if tiled else Registers(q, k, blocks.down, TEAM)
        output = (_OutputOnTiles if tiled else _OutputInRegisters)(blocks, v)
        output.clear()
        count = len(output.rows())
        maxima = [Variable(constant(-maths.INF, F32)) for _ in range(count)]
        totals = [Variable(constant(0, F32)) for _ in range(count)]

        def fetch(turn: Index) -> list[Fetched]:
            left = turn * blocks.keys
            return [k.fetch(self.keys, batch, left, 0), v.fetch(self.values, batch, 0, left)]

        q.put(q.fetch(self.queries, batch, top, 0))
        for turn in prefetching([k, v], fetch, ceil_div(self.keys.outer, blocks.keys)):
            products.clear()
            products.accumulate()
            rows = [self.scores(row, batch, top, turn * blocks.keys) for row in products.rows()]
            weights, factors = self.weigh(rows, maxima, totals, products.team)
            output.scale_rows(factors)
            output.add_weighted(weights)
        sums = combine_across([total.value for total in totals], Value.__add__, products.team)
        for (row, elements), total in zip(output.rows(), sums):
            scaled = [(column, value * (1 / total)) for column, value in elements]
            if self.softmax.zeroes_nan:
                scaled = [(column, where(total > 0, value, 0)) for column, value in scaled]
            write_rows(
                write, unravel(batch, self.result.shape[:-2]), [(row, scaled)], top, Index(), self.result.shape[-2:]
            )

    def scores(self, row: Row, batch: Index, top: Index, left: Index) -> Row:
        """Evaluate the model's own scaling and masking on products that are still in registers."""
        scores, writing, results = self.softmax.scores, context().launch, []
        assert writing
        for column, value in row[1]:
            writing.supplied[self.product], exists = value, left + column < self.keys.outer
            with masked(exists & (top + row[0] < self.queries.outer)):
                score = scores[(*unravel(batch, scores.shape[:-2]), top + row[0], left + column)]
            results.append((column, where(exists, score, -maths.INF)))
        return row[0], results

    @staticmethod
    def weigh(
        rows: list[Row], maxima: list[Variable], totals: list[Variable], team: int
    ) -> tuple[list[Row], list[Value]]:
        """Return this block's softmax weights, and the factor by which each row's past shrinks."""

        def larger(a: Value, b: Value) -> Value:
            return call("max", a, b)  # It may drop a NaN, which the weight then carries.

        tops = [old.value for old in maxima]
        for number, (_, scores) in enumerate(rows):
            for _, score in scores:
                tops[number] = larger(tops[number], score)
        weighted, factors = [], []
        for (row, scores), old, total, top in zip(rows, maxima, totals, combine_across(tops, larger, team)):
            shift = where(top == -maths.INF, 0, top)
            factors.append(maths.exp_nonpositive(old.value - shift))
            weights = [(column, maths.exp_nonpositive(score - shift)) for column, score in scores]
            weighted.append((row, weights))
            old.value, total.value = top, sum((weight for _, weight in weights), total.value * factors[-1])
        return weighted, factors


class _OutputInRegisters(Registers):
    """A thread needs the weights of its whole team, so they pass through shared memory."""

    def __init__(self, blocks: Blocks, values: Panel) -> None:
        super().__init__(Panel(values.type, blocks.queries, blocks.keys, True), values, blocks.down, TEAM)

    def add_weighted(self, weights: list[Row]) -> None:
        self.a.memory.store((self.a.position(row, key), weight) for row, each in weights for key, weight in each)
        barrier()
        self.accumulate()


class _OutputOnTiles(TileSums):
    """A lane holds the same elements of a sum as of a left factor, so the weights stay where they were computed."""

    def __init__(self, blocks: Blocks, values: Panel) -> None:
        super().__init__(blocks.queries, values.outer, blocks.down, 1, may_shuffle=False)
        self.values = values

    def add_weighted(self, weights: list[Row]) -> None:
        rows, held = len(weights) // self.height, self.k // self.team  # Of one tile, in one lane.
        for step in range(self.values.depth // self.k):
            elements = [[weight for _, weight in each[step * held :][:held]] for _, each in weights]
            left = [tile_of("a", [*chain(*elements[i * rows :][:rows])]) for i in range(self.height)]
            self.add(left, list(self.values.tiles("b", self.left, self.width, step * self.k)))
