"""Multiplying by a quantised weight: a GEMV for a few rows, with what it can fuse, or else a GEMM."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import is_symbolic, key_of, product, typical
from anygpu_kernels.context import capabilities, tuned
from anygpu_kernels.gemm.operands import kept_type, result_width, swapped
from anygpu_kernels.matmul import matmul
from anygpu_kernels.schedule.footprints import footprint
from anygpu_kernels.tensor.layout import Layout
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.steps import TemplateKernel
from anygpu_kernels.tensor.storage import Storage
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import F16, F32

from . import mma
from .chunks import chunk_words
from .gemm import CHUNK_WORDS, quantized_gemm
from .gemv import Gate, Gemv
from .geometry import Problem, candidates
from .multipliers import IntegerMultiplier, MmaMultiplier, Multiplier, ScalarMultiplier
from .prologue import Prologue, expression_of, normalising
from .weight import QuantizedWeight

MOST_ROWS = 8
MOST_ROWS_TO_NORMALISE = 2  # In every workgroup. For more, a kernel that does it once is cheaper.
EPILOGUE_BINDINGS = 2  # The result, and the status word.


def quantized_matmul(x: LazyTensor, weight: QuantizedWeight) -> LazyTensor:
    """Sum x[..., k] * weight[n, k] over k. If the weight has batch axes, x is (*batch, rows, K)."""
    if x.rank == 0 or x.shape[-1] != weight.k or (weight.batch and x.shape[:-2] != weight.batch):
        raise Error(f"cannot multiply matrices of shapes {list(x.shape)} and {[*weight.batch, weight.k, weight.n]}")
    rows = product(x.shape[len(weight.batch) : -1])
    is_fixed = not any(map(is_symbolic, (x.shape[-1], *weight.words.shape[-2:])))
    if x.is_empty or weight.n == 0 or not is_fixed or x.dtype.register is not F32:
        return matmul(x, swapped(weight.dequantized))
    if rows > MOST_ROWS or not chunk_words(weight):
        return _gemm(x, weight)
    prologue = normalising(x) if isinstance(rows, int) and rows <= MOST_ROWS_TO_NORMALISE else None
    if not (prologue and _fits([*prologue.reads, *weight.tensors])):
        prologue = Prologue((_gated(x) or x).stored(range(x.rank)))
    return _launch(x, prologue, [weight], None)


def has_integer_dot() -> bool:
    """Whether the instruction is there, and in hardware."""
    return capabilities().integer_dot and capabilities().architecture.integer_dot


def _multiplier(x: LazyTensor, weight: QuantizedWeight) -> type[Multiplier]:
    if weight.codebook:
        return ScalarMultiplier
    if kept_type(x) is F16 and mma.has_tensor_cores():
        return MmaMultiplier
    has_long_chunks = chunk_words(weight) * weight.codes_per_word >= 16
    return IntegerMultiplier if weight.takes_integers and has_long_chunks and has_integer_dot() else ScalarMultiplier


def _gemm(x: LazyTensor, weight: QuantizedWeight) -> LazyTensor:
    has_chunks = weight.bits >= 4 and chunk_words(weight) == CHUNK_WORDS
    if not (has_chunks and kept_type(x) is F16 and mma.has_tensor_cores()) or weight.batch:
        return matmul(x, swapped(weight.dequantized))
    rows = reshape(x.stored(range(x.rank), F16), [product(x.shape[:-1]), x.shape[-1]])
    return reshape(quantized_gemm(rows.stored([0, 1]), weight), [*x.shape[:-1], weight.n])


def _fits(reads: Sequence[LazyTensor]) -> bool:
    storages = {storage for tensor in reads for storage in footprint(tensor, {}).reads}
    return sum(storage.windows for storage in storages) + EPILOGUE_BINDINGS <= capabilities().bindings


def _gemv_behind(storage: Storage) -> Gemv | None:
    step = storage.writers[0] if len(storage.writers) == 1 else None
    return step.body if isinstance(step, TemplateKernel) and isinstance(step.body, Gemv) else None


def _format(weight: QuantizedWeight) -> tuple[object, ...]:
    decoding = weight.bits, weight.codebook, weight.zeros.dtype.is_float, weight.takes_integers
    return *decoding, weight.block_size, weight.k, key_of(weight.words.shape)


def _gated(x: LazyTensor) -> LazyTensor | None:
    """If x joins two GEMVs of the same activations, as a gated MLP's hidden layer does, x from one kernel."""
    x = expression_of(x)
    reads = footprint(x, {}).reads
    found = {storage: gemv for storage in reads if (gemv := _gemv_behind(storage)) and not gemv.gate}
    if len(found) != 2 or x.tilings:
        return None
    first, second = found.values()
    if first.source is not second.source or _format(first.weight) != _format(second.weight):
        return None
    dense = Layout.dense((*first.source.shape[:-1], first.weight.n))
    if not all((layout := reads[storage]) and layout.same_as(dense) for storage in found):
        return None
    if not _fits([*first.prologue.reads, *first.weight.tensors, *second.weight.tensors, x]):
        return None
    result = _launch(first.source, first.prologue, [first.weight, second.weight], Gate(x, list(found)))
    assert result.storage
    result.storage.writers[0].origin = x.origin  # Not the node that reads it, which is the present one.
    return result


def _launch(x: LazyTensor, prologue: Prologue, weights: Sequence[QuantizedWeight], gate: Gate | None) -> LazyTensor:
    weight, shape = weights[0], (*x.shape[:-1], weights[0].n)
    words, multiplier = chunk_words(weight), _multiplier(x, weight)
    matrices = typical(product(weight.batch))
    rows = product(x.shape[len(weight.batch) : -1])
    rows = rows if isinstance(rows, int) else MOST_ROWS // 2
    problem = Problem(matrices, rows, int(weight.n), weight.k, len(weights), words * weight.codes_per_word, multiplier)
    result = blank(shape, gate.x.dtype if gate else x.dtype, width=result_width())
    reads = [*prologue.reads, *(tensor for each in weights for tensor in each.tensors)]
    supplies = prologue.supplies
    if gate:
        reads.append(gate.x)
        supplies[gate.x] = list(gate.products)
    reducers = [each.reducer.name for each in prologue.reductions]
    key = f"gemv {problem[:-1]} {multiplier.__name__} {weight.bits} {weight.block_size} {reducers}"
    with tuned(key, candidates(problem, capabilities())) as geometry:
        kernel = Gemv(x, prologue, weights, gate, multiplier, words, geometry)
        flops = 2 * x.count * weight.n * len(weights)
        workgroups = product(kernel.grid)
        launch(
            "gemv",
            reads,
            [result],
            workgroups,
            geometry.threads,
            kernel,
            takes_epilogue=True,
            flops=flops,
            supplies=supplies,
        )
    return result
