"""Getting the operands of a GEMM into the type and the layout that its kernel reads best."""

from __future__ import annotations

import itertools

from anygpu_graph.passes.folding import HUGE_WEIGHT
from anygpu_graph.symbolic.sizes import divides, same, typical
from anygpu_kernels.context import capabilities, context, integer_matrix_instruction, matrix_instruction
from anygpu_kernels.tensor.constants import packed
from anygpu_kernels.tensor.lazy import LazyTensor, Width
from anygpu_kernels.tensor.movement import narrow, permute
from anygpu_shaders.language import F16, F16X2, F32, I8X2, I8X4, I32, Scalar

from .arithmetic import Arithmetic


def kept_type(x: LazyTensor) -> Scalar:
    """The type in which an operand is kept in memory."""
    return F16 if x.dtype is F32 and context().halves else x.dtype


def arithmetic_of(x: LazyTensor) -> Arithmetic:
    """How a GEMM multiplies this operand."""
    if x.dtype in (I8X2, I8X4):
        return Arithmetic(x.dtype, I32, integer_matrix_instruction() if x.dtype is I8X2 else None)
    if kept_type(x) is F16 and (matrix := matrix_instruction()):
        return Arithmetic(F16, F32, matrix)
    if kept_type(x) is F16 and packs_halves():
        return Arithmetic(F16X2, F32)
    return Arithmetic(x.dtype.register, x.dtype.register)


def packs_halves() -> bool:
    """Whether to sum in float16 for short runs. That rounds more, so it needs the user's `precision="fp16"`."""
    device = capabilities()
    is_faster = device.architecture.packed_halves and not device.architecture.splits_halves
    return context().halves and device.packed_halves and is_faster


def compute_type(x: LazyTensor) -> Scalar:
    """The type in which attention multiplies it: float16 by a matrix instruction, or else a register's."""
    return F16 if kept_type(x) is F16 and matrix_instruction() else x.dtype.register


def result_width() -> Width:
    return Width.HALF if context().halves else Width.WHOLE


def swapped(x: LazyTensor) -> LazyTensor:
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def prepared(x: LazyTensor, is_right: bool) -> LazyTensor:
    """An operand of shape (..., outer, K), in memory, with one of those two axes contiguous."""
    if x.stays_lazy:
        return x
    type = kept_type(x)
    if x.is_weight and not x.layout.is_broadcast:
        if is_huge(x):
            return x
        k_major = not is_right or arithmetic_of(x).matrix or arithmetic_of(x).operand is F16X2
        return _packed_weight(x, type) if k_major else swapped(_packed_weight(swapped(x), type))
    inner = [axis for axis in x.layout.order if not same(x.shape[axis], 1)][-1:]
    is_good = x.layout.is_broadcast or inner in ([x.rank - 1], [x.rank - 2])
    if is_good and _reads_vectors(x, type):
        return x
    return x.stored(None if is_good else range(x.rank), type)


def is_huge(weight: LazyTensor) -> bool:
    """Whether to use a weight as it lies: a gather may be reading it too, and a second form is not worth its memory."""
    type = kept_type(weight)
    return (
        weight.storage_type is type and weight.count * type.bytes >= HUGE_WEIGHT and weight.layout.covers(weight.count)
    )


def is_movement(x: LazyTensor) -> bool:
    return bool(x.expression and x.expression.store and x.expression.move)


def _reads_vectors(x: LazyTensor, type: Scalar) -> bool:
    """Whether x only rearranges whole vectors of a stored tensor. Then it needs no copy, even if it is no view."""
    chain = [x]
    while is_movement(chain[-1]):
        chain.append(chain[-1].operands[0])
    base = chain[-1]
    if len(chain) == 1 or base.storage_type is not type or 4 * typical(x.count) < typical(base.count):
        return False
    lazily_seen = base.layout.order
    if base.stored().layout.order != lazily_seen:
        return False
    for moved, source in itertools.pairwise(chain):
        assert moved.expression and moved.expression.move
        inner_is_last = source.layout.order[-1:] == (source.rank - 1,) and divides(8, source.shape[-1])
        if moved.expression.move(source.layout) is None and not (inner_is_last and divides(8, moved.shape[-1])):
            return False
    return True


def _packed_weight(x: LazyTensor, type: Scalar) -> LazyTensor:
    """Row-major, with each row padded to whole vectors."""
    *others, length = map(int, x.shape)
    pitch = length + -length % (16 // type.bytes)
    rows = packed(x, lambda weight: weight.astype(type.numpy).resized((*others, pitch)))
    return narrow(rows, x.rank - 1, 0, length)
