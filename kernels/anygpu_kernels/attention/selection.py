"""Finding softmax(f(q k)) v, for any pointwise f, and choosing the kernel that computes it.

A GEMM asks whether its left operand is the result of a Softmax node, whose input is computed pointwise from another
GEMM. That covers every way of spelling scales and masks, but not a softmax that is spelled out with Exp and Div.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anygpu_graph.symbolic.sizes import Shape, ceil_div, is_symbolic, product, same, same_shape, typical
from anygpu_kernels.context import capabilities, tuned
from anygpu_kernels.gemm.operands import arithmetic_of, compute_type, prepared, result_width, swapped
from anygpu_kernels.gemm.packed_halves import Pairs
from anygpu_kernels.gemm.shared_tiles import Operand
from anygpu_kernels.schedule.footprints import footprint
from anygpu_kernels.tensor.layout import Layout
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to
from anygpu_kernels.tensor.storage import Storage
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import F16, F16X2, F32, Scalar

from .blocks import Blocks, Heads, Lengths, candidates
from .cache import Append
from .flash import FlashAttention
from .softmax import Attention, Softmax
from .split_kv import WIDEST, split_kv

FEWEST_QUERIES = 8  # With fewer, as in generating text, workgroups share the keys instead.
FEWEST_KEYS = 64  # Fewer are not worth sharing: reductions do as well.


def attend(weights: LazyTensor, values: LazyTensor, batch: Shape) -> LazyTensor | None:
    """weights @ values, with values given as (..., width, keys); None if this is no attention that fits."""
    softmax = weights.made_as
    if (
        not isinstance(softmax, Softmax)
        or weights.storage
        or {weights.dtype.register, softmax.scores.dtype.register} != {F32}
    ):
        return None
    found, scores = _product_under(softmax.scores), softmax.scores
    if not found or not found.gemm_operands or not same(product(batch), product(scores.shape[:-2])):
        return None
    queries, keys = found.gemm_operands
    if compute_type(queries) is F16 and queries.storage_type is not F16 and not queries.stays_lazy:
        return None  # Their own GEMM is kept in float32, and the fused kernel would round them.
    attention = Attention(softmax, found, queries, keys, swapped(values))
    if typical(queries.shape[-2]) >= FEWEST_QUERIES:
        if keys.rank == 2 and not keys.storage:  # Their own GEMM took them as fragments, and so did not store them.
            attention = replace(attention, keys=prepared(keys, is_right=True))
        return _flash(attention, batch, weights.dtype)
    is_aligned = same_shape(queries.shape[:-2], scores.shape[:-2]) and same_shape(batch, scores.shape[:-2])
    return _split(attention, weights.dtype, None) if is_aligned and _suits_splits(attention) else None


def fuse(attention: Attention, dtype: Scalar, append: Append | None = None) -> LazyTensor | None:
    """An operator's attention, or None if no fused kernel fits. Either way, `append` has been seen to."""
    queries, keys, values = attention.queries, attention.keys, attention.values
    can_fuse = dtype.register is F32 and not (queries.is_empty or values.is_empty)
    can_fuse &= attention.product in footprint(attention.softmax.scores, {}).reads  # Few bindings cut the chain.
    # A decoder gets a plan of its own for a few tokens. Other models are planned by their buckets alone.
    count = queries.shape[-2] if attention.softmax.band else typical(queries.shape[-2])
    if can_fuse and count <= FEWEST_QUERIES and _suits_splits(attention):
        return _split(attention, dtype, append)
    if append:
        append.launch()
    if not can_fuse or typical(queries.shape[-2]) < FEWEST_QUERIES:
        return None
    batch = queries.shape[:-2]
    keys = keys if _is_cache(attention, keys) else prepared(keys, is_right=True)
    attention = replace(attention, queries=prepared(queries, is_right=False), keys=_for_each(batch, keys))
    return _flash(attention, batch, dtype)


def _for_each(batch: Shape, x: LazyTensor) -> LazyTensor:
    return broadcast_to(x, (*batch, *x.shape[-2:]))


def _is_cache(attention: Attention, x: LazyTensor) -> bool:
    """Whether x may be mostly padding. Then it is read as it lies, and never converted as a whole."""
    band = attention.softmax.band
    return bool(band and isinstance(band.live, LazyTensor) and x.storage and x.layout.is_contiguous_along(x.rank - 1))


def _suits_splits(attention: Attention) -> bool:
    """Whether there may be many keys, with channels that lanes can share."""
    keys, values = attention.keys, attention.values
    has_rows = all(x.layout.order[-1] == x.rank - 1 and x.rank > 1 for x in (keys, values))
    is_narrow = all(isinstance(x.shape[-1], int) and x.shape[-1] <= WIDEST for x in (keys, values))
    is_long = attention.softmax.band or is_symbolic(keys.shape[-2]) or keys.shape[-2] >= FEWEST_KEYS
    return bool(has_rows and is_narrow and is_long)


def _split(attention: Attention, dtype: Scalar, append: Append | None) -> LazyTensor:
    _store_masks(attention.softmax.scores, attention.product)
    batch = attention.queries.shape[:-2]
    keys, values = (_for_each(batch, x if x.stays_lazy else x.cheap()) for x in (attention.keys, attention.values))
    attention = replace(attention, keys=keys, values=values)
    if append:
        tensors = [attention.queries, attention.softmax.scores, append.starts, *append.new, *append.caches]
        if _bindings(attention, tensors) > capabilities().bindings:
            append.launch()
            append = None
    return split_kv(attention, dtype, append)


def _bindings(attention: Attention, tensors: Sequence[LazyTensor | None]) -> int:
    """Those of a kernel that reads these tensors, with its result and the status word."""
    storages = {storage for tensor in tensors if tensor for storage in footprint(tensor, {}).reads}
    return sum(storage.windows for storage in storages - {attention.product}) + 2


def _flash(attention: Attention, batch: Shape, dtype: Scalar) -> LazyTensor | None:
    softmax, queries, keys, values = attention.softmax, attention.queries, attention.keys, attention.values
    scores, type = softmax.scores, compute_type(queries)
    _store_masks(scores, attention.product)
    if _bindings(attention, [scores, queries, keys, softmax.sinks]) + 1 > capabilities().bindings:
        return None
    head_size, width = queries.shape[-1], values.shape[-1]
    if not (isinstance(head_size, int) and isinstance(width, int)) or compute_type(values) is not type:
        return None
    heads, fitting = _fitting(_types(queries, keys), head_size, width, _lengths(scores, batch))
    type, head_size, width = heads.type, heads.size, heads.width
    if not fitting:
        return None
    rank = len(batch) + 2
    order = [*range(rank - 3), rank - 2, rank - 3, rank - 1] if rank > 3 else None  # Heads are joined next.
    result = blank((*batch, scores.shape[-2], values.shape[-1]), dtype, order, result_width())
    key = f"attention {[typical(size) for size in scores.shape]} {head_size} {width} {type} {softmax.key}"
    with tuned(key, fitting) as blocks:
        operands = Operand(queries), Operand(keys), _values(attention, batch)
        if type is F16X2:
            operands = Pairs.of(operands[0]), Pairs.of(operands[1]), Pairs.of(operands[2])
        kernel = FlashAttention(softmax, attention.product, *operands, result, type, blocks, head_size, width)
        launch(
            "attention",
            [*(each.tensor for each in operands), softmax.sinks, scores],
            [result],
            product(batch) * ceil_div(scores.shape[-2], blocks.queries),
            blocks.threads(type, capabilities()),
            kernel.body,
            takes_epilogue=True,
            flops=2 * scores.count * (queries.shape[-1] + values.shape[-1]),
            supplies={scores: [attention.product]},
        )
    return result


def _types(queries: LazyTensor, keys: LazyTensor) -> list[Scalar]:
    """Those in which to multiply, the fastest first."""
    is_packed = arithmetic_of(queries).operand is F16X2 and all(x.storage_type is F16 for x in (queries, keys))
    return [F16X2, F32] if is_packed else [compute_type(queries)]


def _fitting(types: Sequence[Scalar], size: int, width: int, lengths: Lengths) -> tuple[Heads, list[Blocks]]:
    """The heads in the first type for which some blocks fit the device, and those blocks. There may be none."""
    for type in types:
        heads = Heads.padded(type, size, width)
        if fitting := candidates(heads, lengths, capabilities()):
            break
    return heads, fitting


def _lengths(scores: LazyTensor, batch: Shape) -> Lengths:
    queries, keys = scores.shape[-2:]
    return Lengths(typical(product(batch)), typical(queries), keys if isinstance(keys, int) else None)


def _values(attention: Attention, batch: Shape) -> Operand:
    values, band = attention.values, attention.softmax.band
    if not _is_cache(attention, values):
        values = swapped(prepared(swapped(values), is_right=True))
    values = _for_each(batch, values)
    live = band.without_padding(values) if band else values
    return Operand(swapped(live), zero_when_masked=bool(values.storage))


def _product_under(scores: LazyTensor) -> Storage | None:
    for storage, layout in footprint(scores, {}).reads.items():
        if storage.gemm_operands and layout and layout.same_as(Layout.dense(scores.shape)):
            sides = [operand.shape[-2] for operand in storage.gemm_operands]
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
