"""Matrix products of 8-bit tensors, less their zero points.

The main loop multiplies the bytes as they are. The zero points come out in the epilogue, since
sum (a - za)(b - zb) = sum ab - za sum b - zb (sum a - K za).
"""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import Dim, product, same
from anygpu_kernels.context import integer_matrix_instruction
from anygpu_kernels.gemm.selection import contract, right_operand
from anygpu_kernels.gemm.shared_tiles import Image, Operand
from anygpu_kernels.matmul import as_matrices
from anygpu_kernels.tensor.constants import from_array, from_weight
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import I32, Capabilities, constant

from .words import as_pairs, line_sums, padded, padded_length, right_words, signed_words, signed_zero


def multiplies_bytes(device: Capabilities) -> bool:
    """Whether to use these kernels where floats would do. A GPU with no dot product is faster at floats."""
    return not device.is_gpu or (device.integer_dot and device.architecture.integer_dot)


def integer_matmul(
    a: LazyTensor, b: LazyTensor, a_zero: LazyTensor | None = None, b_zero: LazyTensor | None = None
) -> LazyTensor:
    """numpy's matmul of a - a_zero and b - b_zero, in int32. Zero points are the same all along K."""
    left, right, batch, shape = as_matrices(a, b)
    if a.is_empty or b.is_empty:
        return computed(shape, I32, lambda *_: constant(0, I32))
    rows, columns = (*left.shape[:-1], 1), (*right.shape[:-2], 1, right.shape[-2])
    for zero, lines in ((a_zero, rows), (b_zero, columns)):
        if zero:
            broadcast_to(zero, lines)
    length = padded_length(right.shape[-1] if isinstance(right.shape[-1], int) else left.shape[-1])
    # Zero points pad A, so whatever pads B adds nothing.
    words = signed_words(padded(left, (*left.shape[:-1], length), a_zero))
    weights = right_words(right, (*right.shape[:-1], length))
    a_zero, b_zero = signed_zero(a_zero, a.dtype), signed_zero(b_zero, b.dtype)
    terms = []  # Their kernels go first, so that the epilogue joins the GEMM.
    if a_zero:
        terms.append((a_zero, reshape(column_sums(right, weights), columns)))
    if b_zero:
        terms.append((b_zero, row_sums(words, a_zero, length)))
    sums = reshape(_batched(words, weights, batch), (*batch, left.shape[-2], right.shape[-2]))
    for term in terms:
        sums = less_product(sums, *term)
    return reshape(sums, shape)


def _batched(left: LazyTensor, right: LazyTensor, batch: Sequence[Dim]) -> LazyTensor:
    if same(product(right.shape[:-2]), 1):  # One right operand for all: the batch is just more rows.
        left = reshape(left, [product(left.shape[:-1]), left.shape[-1]])
        right, batch = reshape(right, right.shape[-2:]), ()
    return multiply_words(broadcast_to(left, (*batch, *left.shape[-2:])), right)


def multiply_words(
    left: LazyTensor, right: LazyTensor, order: Sequence[int] | None = None, image: Image | None = None
) -> LazyTensor:
    """Sum the dot products of left[..., m, k] and right[..., n, k] over k. `left` may be the windows of an image."""
    if integer_matrix_instruction():
        left, right = as_pairs(left), as_pairs(right)
        image = image and image._replace(tensor=as_pairs(image.tensor, 1))
    # Beyond K, the right operand is zero, so the left one may be anything.
    operand = Operand(left, zero_when_masked=True, image=image)
    return contract(operand, right_operand(right, left.shape[:-2], left.shape[-2]), order)


def column_sums(right: LazyTensor, words: LazyTensor) -> LazyTensor:
    """The sums along K of a right operand, given also as words. A weight's are worked out as it is loaded."""
    return from_weight(right.recipe.signed().summed()) if words.is_weight else line_sums(words)


def row_sums(words: LazyTensor, zero: LazyTensor | None, k: Dim) -> LazyTensor:
    """The sums along K of a left operand less its zero point."""
    return less_product(line_sums(words), zero, from_array(k, I32)) if zero else line_sums(words)


def less_product(sums: LazyTensor, x: LazyTensor, y: LazyTensor) -> LazyTensor:
    return pointwise(lambda total, left, right: total - left * right, sums, x, y)
