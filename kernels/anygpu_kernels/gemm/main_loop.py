"""The tiled main loop that MatMul, Gemm and the convolutions share."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import Dim, Shape, ceil_div, product, typical
from anygpu_kernels.context import capabilities, once, tuned
from anygpu_kernels.tensor.lazy import LazyTensor, Width
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.reduction import SUM, reduce
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import Index, Scalar, cooperative, unravel

from .accumulators import Accumulator, Row, ScalarAccumulator, SharedMmaAccumulator
from .arithmetic import Arithmetic
from .blocking import Blocking, Problem, candidates
from .fragment_loop import accumulate
from .fragments import Fragments
from .shared_tiles import Fetched, Operand, SharedTile, mma_k_major, prefetching

BAND = 8  # Workgroups go down this many blocks before they go across, so that those in flight share their inputs.


def multiply(
    a: Operand, b: Operand | Fragments, arithmetic: Arithmetic, dtype: Scalar, width: Width, order: Sequence[int] | None
) -> LazyTensor:
    """Sum a[..., m, k] * b[..., n, k] over k."""
    shape = (*a.tensor.shape[:-1], b.outer)
    batch, rows, columns, k = map(typical, (product(shape[:-2]), a.outer, b.outer, _k_extent(a, b)))
    problem = Problem(batch, rows, columns, k, arithmetic, has_fragments=isinstance(b, Fragments))
    key = f"matrix {tuple(problem)} {a.k_major} {b.k_major} {a.tensor.cost} {b.tensor.cost}"
    options = once(("blockings", problem), lambda: candidates(problem, capabilities()))
    with tuned(key, options) as blocking:
        if blocking.split_k == 1:
            result = blank(shape, dtype, order, width)
        else:
            inner = [axis + 1 for axis in order or range(len(shape))]
            result = blank((blocking.split_k, *shape), dtype.register, [0, *inner])
        _launch(a, b, arithmetic, blocking, result)
        if blocking.split_k > 1:
            result = reshape(reduce(result, [0], SUM, dtype), shape)
            result.width = width
    return result


def _k_extent(a: Operand, b: Operand | Fragments) -> Dim:
    """The two are equal, but one may be symbolic. Fragments have no mask, so their blocks must fit the true K."""
    return b.k if isinstance(b.k, int) else a.k


def write_rows(write: Writer, batch: Sequence[Index], rows: list[Row], top: Index, left: Index, size: Shape) -> None:
    """Write the sums that lie inside the matrix."""
    elements = [((*batch, top + row, left + column), value) for row, sums in rows for column, value in sums]
    write(elements, [(indices[-2] < size[0]) & (indices[-1] < size[1]) for indices, _ in elements])


def _launch(a: Operand, b: Operand | Fragments, arithmetic: Arithmetic, blocking: Blocking, result: LazyTensor) -> None:
    batches, down, across = result.shape[:-2], ceil_div(a.outer, blocking.rows), ceil_div(b.outer, blocking.columns)
    band = BAND if isinstance(down, int) and down % BAND == 0 and typical(across) > BAND else 1
    iterations = ceil_div(_k_extent(a, b), blocking.k * blocking.split_k)

    def body(number: Index, write: Writer) -> None:
        if arithmetic.matrix:
            cooperative.select(arithmetic.matrix)
        place, band_number, x, y = unravel(number, [product(batches), down // band, across, band])
        split, batch = unravel(place, [blocking.split_k, product(a.tensor.shape[:-2])])
        top, left, first = (band_number * band + y) * blocking.rows, x * blocking.columns, split * iterations
        if isinstance(b, Fragments):
            sums: Accumulator = accumulate(a, b, blocking, top, left, first, int(iterations))
        else:
            sums = _accumulate(a, b, arithmetic, blocking, batch, top, left, first, iterations)
        for rows in sums.batches():
            write_rows(write, unravel(place, batches), rows, top, left, result.shape[-2:])

    workgroups, threads = product(batches) * down * across, blocking.threads(arithmetic)
    flops = 2 * a.tensor.count * b.outer
    launch("matrix", [a.tensor, b.tensor], [result], workgroups, threads, body, takes_epilogue=True, flops=flops)


def _accumulate(
    a: Operand,
    b: Operand,
    arithmetic: Arithmetic,
    blocking: Blocking,
    batch: Index,
    top: Index,
    left: Index,
    first: Index,
    iterations: Dim,
) -> Accumulator:
    """The main loop where both operands pass through shared memory."""
    type, matrix = arithmetic.operand, arithmetic.matrix
    k_major = (mma_k_major(a), mma_k_major(b)) if matrix else (a.k_major and not blocking.transposes, False)
    tiles = [SharedTile(type, side, blocking.k, each) for side, each in zip((blocking.rows, blocking.columns), k_major)]
    sums: SharedMmaAccumulator | ScalarAccumulator
    if matrix:
        sums = SharedMmaAccumulator(tiles[0], tiles[1], blocking.down, blocking.across, may_permute=b.k_major)
    else:
        sums = ScalarAccumulator(tiles[0], tiles[1], blocking.down, blocking.across)

    def fetch(iteration: Index) -> list[Fetched]:
        k = (first + iteration) * blocking.k
        return [tiles[0].fetch(a, batch, top, k), tiles[1].fetch(b, batch, left, k)]

    sums.clear()
    for _ in prefetching(tiles, fetch, iterations):
        sums.accumulate()
    return sums
