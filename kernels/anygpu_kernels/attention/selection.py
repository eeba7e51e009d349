"""Finding softmax(f(q k)) v, for any pointwise f, and choosing blocks to compute it in one kernel.

No pattern of nodes is matched. A GEMM asks whether its left operand is a softmax of something
computed pointwise from another GEMM, so every way of spelling scales and masks is covered.
"""

from __future__ import annotations

from anygpu_graph.symbolic.sizes import Shape, ceil_div, product, same, same_shape, typical
from anygpu_kernels.context import capabilities, tuned
from anygpu_kernels.gemm.operands import compute_type, prepared, result_width
from anygpu_kernels.gemm.shared_tiles import Operand, shared_tile_bytes
from anygpu_kernels.schedule.fusion import footprint
from anygpu_kernels.tensor.layout import Layout
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to
from anygpu_kernels.tensor.storage import Storage
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import F16, F32, Scalar, cooperative

from .flash import THREADS_ACROSS, Blocks, FlashAttention

FEWEST_QUERIES = 8  # With fewer, as in generating text, reductions spread the work better.

MMA_BLOCKS = [
    Blocks(64, 64, 4),
    Blocks(64, 32, 4),
    Blocks(128, 32, 8),
    Blocks(128, 32, 4),
    Blocks(32, 64, 2),
    Blocks(32, 32, 2),
    Blocks(16, 32, 1),
    Blocks(16, 16, 1),
]
SCALAR_BLOCKS = [
    Blocks(64, 16, 16),
    Blocks(64, 32, 16),
    Blocks(32, 32, 16),
    Blocks(32, 32, 8),
    Blocks(32, 64, 16),
    Blocks(16, 32, 16),
    Blocks(16, 16, 8),
]


def attend(weights: LazyTensor, values: LazyTensor, batch: Shape) -> LazyTensor | None:
    """weights @ values, with values given as (..., width, keys); None if this is no attention that fits."""
    softmax = weights.made_as
    if softmax is None or weights.storage or {weights.dtype.register, softmax.scores.dtype.register} != {F32}:
        return None
    found, scores = _product_under(softmax.scores), softmax.scores
    if not found or not found.factors or not same(product(batch), product(scores.shape[:-2])):
        return None
    queries, keys = found.factors
    type = compute_type(weights)
    _store_masks(scores, found)
    bound = footprint(scores, {}).reads.keys() - {found} | queries.leaves | keys.leaves
    if len(bound) + 3 > capabilities().bindings or typical(queries.shape[-2]) < FEWEST_QUERIES:
        return None
    head_size, width = queries.shape[-1], values.shape[-2]
    if not (isinstance(head_size, int) and isinstance(width, int)) or compute_type(queries) is not type:
        return None
    head_size, width = head_size + -head_size % 16, width + -width % (16 if type is F16 else 32)
    fitting = _candidates(type, head_size, width, typical(product(scores.shape[:-1])))
    if not fitting:
        return None
    if keys.rank == 2 and not keys.storage:  # Their own GEMM took them as fragments, and so did not store them.
        keys = prepared(keys, is_right=True)
    values = broadcast_to(prepared(values, is_right=True), (*batch, *values.shape[-2:]))
    rank = len(batch) + 2
    order = [*range(rank - 3), rank - 2, rank - 3, rank - 1] if rank > 3 else None  # Heads are joined next.
    result = blank((*batch, scores.shape[-2], values.shape[-2]), weights.dtype, order, result_width())
    key = f"attention {[typical(size) for size in scores.shape]} {head_size} {width} {type} {softmax.zeroes_nan}"
    with tuned(key, fitting) as blocks:
        kernel = FlashAttention(
            softmax, found, Operand(queries), Operand(keys), Operand(values), result, type, blocks, head_size, width
        )
        workgroups = product(batch) * ceil_div(scores.shape[-2], blocks.queries)
        flops = 2 * scores.count * (queries.shape[-1] + values.shape[-2])
        reads = [queries, keys, values, scores]
        launch(
            "attention",
            reads,
            [result],
            workgroups,
            _threads(type, blocks),
            kernel.body,
            takes_epilogue=True,
            flops=flops,
            supplies=found,
        )
    return result


def _product_under(scores: LazyTensor) -> Storage | None:
    for storage, layout in footprint(scores, {}).reads.items():
        if storage.factors and layout and layout.same_as(Layout.dense(scores.shape)):
            sides = [operand.shape[-2] for operand in storage.factors]
            if same_shape(sides, scores.shape[-2:]) and same(storage.count, scores.count):
                return storage
    return None


def _store_masks(scores: LazyTensor, products: Storage) -> None:
    """Masks take work to build, and every head and layer reads them."""
    for operand in scores.operands:
        if products in operand.leaves:
            _store_masks(operand, products)
        elif operand.leaves and operand.cost and operand.layout.is_broadcast:
            operand.stored()


def _threads(type: Scalar, blocks: Blocks) -> int:
    return blocks.down * (capabilities().subgroup_size if type is F16 else THREADS_ACROSS)


def _candidates(type: Scalar, head_size: int, width: int, rows: int) -> list[Blocks]:
    device = capabilities()
    options = MMA_BLOCKS if type is F16 else SCALAR_BLOCKS
    if type is F16 and width <= 32:  # Narrow heads leave registers for twice the queries.
        options = [Blocks(128, 32, 4), *options]

    def fits(blocks: Blocks) -> bool:
        sides = [(blocks.queries, head_size), (blocks.keys, head_size), (width, blocks.keys)]
        sides += [] if type is F16 else [(blocks.queries, blocks.keys)]
        tiles = sum(max(shared_tile_bytes(type, *side, along) for along in (True, False)) for side in sides)
        threads = _threads(type, blocks)
        scratch = (
            0 if device.tile_layout_known else 32 * threads + (type is F16) * blocks.down * cooperative.EXCHANGE_BYTES
        )
        held = blocks.queries * width // threads
        return (
            tiles + scratch <= device.shared_bytes
            and threads <= device.workgroup_size
            and (held <= 64 or not device.is_gpu)
        )

    fitting = list(filter(fits, options))
    if not device.is_gpu:
        return fitting[-1:]
    return sorted(fitting, key=lambda blocks: max(device.compute_units * blocks.queries / rows, 1))
