"""The tiled main loop that MatMul, Gemm and the convolutions share."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import Dim, Shape, ceil_div, product, typical
from anygpu_kernels.context import capabilities, tuned
from anygpu_kernels.tensor.lazy import LazyTensor, Width
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.reduction import SUM, reduce
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import F16, Index, Scalar, unravel

from .blocking import Blocking, Problem, candidates
from .fragments import Fragments, accumulate
from .multipliers import Registers, Row, Sums, Tiles
from .shared_tiles import Fetched, Operand, SharedTile, prefetching

BAND = 8  # Groups go down this many blocks before they go across, so that those in flight share their inputs.


def multiply(
    a: Operand, b: Operand | Fragments, type: Scalar, dtype: Scalar, width: Width, order: Sequence[int] | None
) -> LazyTensor:
    """Sum a[..., m, k] * b[..., n, k] over k. The factors are multiplied as `type`."""
    shape = (*a.tensor.shape[:-1], b.outer)
    batch, rows, columns, depth = map(typical, (product(shape[:-2]), a.outer, b.outer, _depth(a, b)))
    problem = Problem(batch, rows, columns, depth, type, has_fragments=isinstance(b, Fragments))
    key = f"matrix {tuple(problem)} {a.along_depth} {b.along_depth} {a.tensor.cost} {b.tensor.cost}"
    with tuned(key, candidates(problem, capabilities())) as blocking:
        if blocking.splits == 1:
            result = blank(shape, dtype, order, width)
        else:
            inner = [axis + 1 for axis in order or range(len(shape))]
            result = blank((blocking.splits, *shape), dtype.register, [0, *inner])
        _launch(a, b, type, blocking, result)
        if blocking.splits > 1:
            result = reshape(reduce(result, [0], SUM, dtype), shape)
            result.width = width
    return result


def _depth(a: Operand, b: Operand | Fragments) -> Dim:
    """The two are equal, but one may be symbolic. Fragments have no mask, so their blocks must fit the true depth."""
    return b.depth if isinstance(b.depth, int) else a.depth


def write_rows(write: Writer, batch: Sequence[Index], rows: list[Row], top: Index, left: Index, size: Shape) -> None:
    """Write the sums that lie inside the matrix."""
    elements = [((*batch, top + row, left + column), value) for row, sums in rows for column, value in sums]
    write(elements, [(indices[-2] < size[0]) & (indices[-1] < size[1]) for indices, _ in elements])


def _launch(a: Operand, b: Operand | Fragments, type: Scalar, blocking: Blocking, result: LazyTensor) -> None:
    batches, down, across = result.shape[:-2], ceil_div(a.outer, blocking.rows), ceil_div(b.outer, blocking.columns)
    band = BAND if isinstance(down, int) and down % BAND == 0 and typical(across) > BAND else 1
    iterations = ceil_div(_depth(a, b), blocking.depth * blocking.splits)

    def body(number: Index, write: Writer) -> None:
        place, band_number, x, y = unravel(number, [product(batches), down // band, across, band])
        split, batch = unravel(place, [blocking.splits, product(a.tensor.shape[:-2])])
        top, left, first = (band_number * band + y) * blocking.rows, x * blocking.columns, split * iterations
        if isinstance(b, Fragments):
            sums: Sums = accumulate(a, b, blocking, top, left, first, int(iterations))
        else:
            sums = _accumulate(a, b, type, blocking, batch, top, left, first, iterations)
        for rows in sums.batches():
            write_rows(write, unravel(place, batches), rows, top, left, result.shape[-2:])

    groups, threads = product(batches) * down * across, blocking.threads(type, capabilities())
    flops = 2 * a.tensor.count * b.outer
    launch("matrix", [a.tensor, b.tensor], [result], groups, threads, body, takes_epilogue=True, flops=flops)


def _accumulate(
    a: Operand,
    b: Operand,
    type: Scalar,
    blocking: Blocking,
    batch: Index,
    top: Index,
    left: Index,
    first: Index,
    iterations: Dim,
) -> Sums:
    """The main loop where both factors pass through shared memory."""
    along = (a.along_depth, b.along_depth) if type is F16 else (a.along_depth and not blocking.transposes, False)
    panels = [
        SharedTile(type, side, blocking.depth, each) for side, each in zip((blocking.rows, blocking.columns), along)
    ]
    sums = (Tiles if type is F16 else Registers)(panels[0], panels[1], blocking.down, blocking.across)

    def fetch(iteration: Index) -> list[Fetched]:
        depth = (first + iteration) * blocking.depth
        return [panels[0].fetch(a, batch, top, depth), panels[1].fetch(b, batch, left, depth)]

    sums.clear()
    for _ in prefetching(panels, fetch, iterations):
        sums.accumulate()
    return sums
