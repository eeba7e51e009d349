"""The tiled main loop that MatMul, Gemm and the convolutions share."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import Dim, Shape, ceil_div, product, typical
from anygpu_kernels.context import capabilities, once, tuned
from anygpu_kernels.tensor.edges import preload_epilogue, write_inside
from anygpu_kernels.tensor.lazy import CHEAP, LazyTensor, Width
from anygpu_kernels.tensor.movement import narrow, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.reduction import SUM, reduce
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import F16X2, I8X4, Capabilities, Index, Scalar, cooperative, unravel

from . import blocking as blocking_of_tiles
from . import fragment_blocking
from .accumulators import Accumulator, Row, ScalarAccumulator, SharedMmaAccumulator
from .arithmetic import Arithmetic
from .blocking import Blocking, Problem
from .fragment_loop import Left, Right, accumulate, accumulator
from .fragments import Fragments
from .halo import convolve_with_halo, extent_of
from .operands import result_width
from .packed_halves import PackedAccumulator, Pairs
from .shared_tiles import Fetched, Operand, SharedTile, SkewedTile, mma_k_major, prefetching

MOST_ADDED_POINTWISE = 8
BAND = 8  # Workgroups go down this many blocks before they go across, so that those in flight share their inputs.


def multiply(
    a: Operand, b: Operand | Fragments, arithmetic: Arithmetic, dtype: Scalar, width: Width, order: Sequence[int] | None
) -> LazyTensor:
    """Sum a[..., m, k] * b[..., n, k] over k."""
    if arithmetic.operand is F16X2 and isinstance(b, Operand):
        a, b = Pairs.of(a), Pairs.of(b)
    shape = (*a.tensor.shape[:-1], b.outer)
    batch, rows, columns, k = map(typical, (product(shape[:-2]), a.outer, b.outer, _k_extent(a, b)))
    problem = Problem(batch, rows, columns, k, arithmetic, has_static_k=isinstance(_k_extent(a, b), int))
    if isinstance(b, Fragments):
        problem = problem._replace(has_fragments=True, gathers=a.gathers, image=extent_of(a.image))
    key = f"matrix {tuple(problem)} {a.k_major} {b.k_major} {a.gathers} {b.tensor.cost}"
    options = once(("blockings", problem), lambda: candidates(problem, capabilities()))
    with tuned(key, options) as blocking:
        if blocking.has_halo:
            assert a.image and isinstance(b, Fragments)
            return reshape(convolve_with_halo(a.image, b, arithmetic, blocking), shape)
        if blocking.split_k == 1:
            result = blank(shape, dtype, order, width)
        else:
            inner = [axis + 1 for axis in order or range(len(shape))]
            result = blank((blocking.split_k, *shape), dtype.register, [0, *inner])
        _launch(a, b, arithmetic, blocking, result)
        if blocking.split_k > 1:
            result = summed(result, dtype, width)
    return result


def summed(partial_sums: LazyTensor, dtype: Scalar, width: Width) -> LazyTensor:
    """The sum along the first axis. A few terms are added pointwise, so that a norm which follows can do it."""
    count, *shape = partial_sums.shape
    if count > MOST_ADDED_POINTWISE:
        result = reshape(reduce(partial_sums, [0], SUM, dtype), shape)
        result.width = width
        return result
    terms = [reshape(narrow(partial_sums, 0, number, 1), shape) for number in range(count)]
    result = pointwise(lambda *each: sum(each[1:], each[0]), *terms, dtype=dtype, cost=CHEAP + 1)
    result.width = width
    return result if width is result_width() else result.stored()  # Its caller may narrow the width.


def candidates(problem: Problem, device: Capabilities) -> list[Blocking]:
    has_own_model = problem.has_fragments and device.is_gpu
    return (fragment_blocking if has_own_model else blocking_of_tiles).candidates(problem, device)


def _k_extent(a: Operand, b: Operand | Fragments) -> Dim:
    """The two are equal, but one may be symbolic. Fragments have no mask, so their blocks must fit the true K."""
    return b.k if isinstance(b.k, int) else a.k


def write_rows(write: Writer, batch: Sequence[Index], rows: list[Row], top: Index, left: Index, size: Shape) -> None:
    """Write the sums that lie inside the matrix."""
    elements = [((*batch, top + row, left + column), value) for row, sums in rows for column, value in sums]
    write_inside(write, elements, size)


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
            tile = SharedTile(b.type, blocking.rows, blocking.k, a.k_major, stages=2)
            sums: Accumulator = (held := accumulator(blocking, tile))
            places = [(*unravel(place, batches), top + row, left + column) for row, column in held.places()]
            preload_epilogue(places, result.shape[-2:])
            operands = Left(a, tile, Index(), top), Right(b, blocking, held, left)
            accumulate(*operands, held, blocking, first, int(iterations))
        else:
            sums = _accumulate(a, b, arithmetic, blocking, batch, top, left, first, iterations)
        for rows in sums.batches():
            write_rows(write, unravel(place, batches), rows, top, left, result.shape[-2:])

    workgroups, threads = product(batches) * down * across, blocking.threads(arithmetic)
    flops = 2 * a.tensor.count * b.outer * a.tensor.dtype.packing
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
    tiles = [
        SkewedTile(type, side, blocking.k)
        if type is F16X2 and operand.k_major and not along_k
        else SharedTile(type, side, blocking.k, along_k)
        for operand, side, along_k in zip((a, b), (blocking.rows, blocking.columns), k_major)
    ]
    sums: SharedMmaAccumulator | ScalarAccumulator
    if matrix:
        sums = SharedMmaAccumulator(tiles[0], tiles[1], blocking.down, blocking.across, may_permute=b.k_major)
    elif type is F16X2:
        sums = PackedAccumulator(tiles[0], tiles[1], blocking.down, blocking.across)
    else:
        sums = ScalarAccumulator(tiles[0], tiles[1], blocking.down, blocking.across)
        # Bytes make few iterations, so fetching the code counts. A window's addresses need the long loop to hide in.
        sums.in_parts |= type is I8X4 and not a.gathers

    def fetch(iteration: Index) -> list[Fetched]:
        k = (first + iteration) * blocking.k
        return [tiles[0].fetch(a, batch, top, k), tiles[1].fetch(b, batch, left, k)]

    sums.clear()
    # Packed iterations are short, and NVIDIA's Vulkan compiler would start their loads too late.
    for _ in prefetching(tiles, fetch, iterations, loads_first=type is F16X2):
        sums.accumulate(unroll=type is not I8X4 or not capabilities().sinks_arithmetic)
    if isinstance(sums, PackedAccumulator):
        sums.recover(a, b, batch, top, left, first * blocking.k, iterations * blocking.k)
    return sums
