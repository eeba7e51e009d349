"""8-bit tensors as words of four signed bytes, which is how dot products and matrix instructions take them.

An unsigned byte becomes a signed one by flipping its top bit. That takes 128 from it, and so from its zero point.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anygpu_graph.symbolic.sizes import Dim, ceil_div, divides, same, same_shape
from anygpu_kernels.tensor.access import current_kernel
from anygpu_kernels.tensor.constants import constant_array, from_array, from_weight
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, replaced
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.reduction import SUM, reduce
from anygpu_kernels.tensor.uniforms import as_uniform
from anygpu_shaders.language import BOOL, I8X2, I8X4, I32, U8, U32, Index, Scalar, Value, constant, masked, where
from anygpu_shaders.language.conversions import dot_bytes, unpack

WORD, VECTOR = 4, 16  # In bytes.
EVERY_BYTE = 0x0101_0101


def sign_bits(type: Scalar) -> int:
    """What to XOR a word of this type's bytes with, to make them signed."""
    return 0x80 * EVERY_BYTE if type is U8 else 0


def signed_zero(zero: LazyTensor | None, type: Scalar) -> LazyTensor | None:
    """The int32 zero point that goes with the signed bytes, or None if it is known to be 0."""
    shift, known = 128 if type is U8 else 0, constant_array(zero) if zero else np.zeros(())
    if known is not None and (known == shift).all():
        return None
    return pointwise(lambda value: value.to(I32) - shift, as_uniform(zero or from_array(0, type)), dtype=I32)


def padded_length(length: Dim) -> Dim:
    """Whole words. A tensor that has to be copied for that gets whole vectors, unless one word holds it."""
    if divides(WORD, length):
        return length
    return WORD if isinstance(length, int) and length < WORD else ceil_div(length, VECTOR) * VECTOR


def padded(
    x: LazyTensor, shape: Sequence[Dim], fill: LazyTensor | None, starts: Sequence[Dim] = (), groups: int = 1
) -> LazyTensor:
    """x in a tensor of this shape that is otherwise `fill`, or zeros. Each group of axis 1 is padded on its own."""
    if same_shape(x.shape, shape) and all(same(start, 0) for start in starts):
        return x
    if any(leaf.writers for leaf in x.leaves):  # So that it is an epilogue of the kernel that it comes from.
        x = x.stored()
    filler, sizes = broadcast_to(as_uniform(fill or from_array(0, x.dtype)), shape), x.shape

    def element(*indices: Index) -> Value:
        source = [index if same(start, 0) else index - start for index, start in zip(indices, starts)] or list(indices)
        inside = constant(True, BOOL)
        if groups > 1:
            group, place = divmod(indices[1], shape[1] // groups)
            source[1], inside = group * (sizes[1] // groups) + place, place < sizes[1] // groups
        for axis, index in enumerate(source):
            if not (same(sizes[axis], shape[axis]) and index is indices[axis]) and (axis != 1 or groups == 1):
                inside &= index.within(sizes[axis])
        with masked(inside):
            value = x[source]
        return where(inside, value, filler[indices])

    return computed(shape, x.dtype, element, [x, filler], order=x.layout.order)


def words_of(x: LazyTensor, order: Sequence[int]) -> LazyTensor:
    """x in memory, seen as words along the last axis of `order`, which must be a whole number of them long."""
    axis, x = order[-1], x.stored(order)
    steps = [x.layout.offset, *(stride for each, stride in enumerate(x.layout.strides) if each != axis)]
    if not all(divides(WORD, step) for step in steps):
        x = x.copied(order, x.dtype)
    storage, layout = x.storage, x.layout
    assert storage

    def word(*indices: Index) -> Value:
        first = replaced(indices, axis, indices[axis] * WORD)
        return current_kernel().read(storage, lambda: layout.address(first) // WORD, U32)

    return unstored(computed(replaced(x.shape, axis, x.shape[axis] // WORD), I8X4, word, [x], cost=0, order=order))


def signed_words(x: LazyTensor) -> LazyTensor:
    """The words of x's last axis, made signed as they are read."""
    flip = sign_bits(x.dtype)
    return unstored(pointwise(lambda word: word ^ flip, words_of(x, range(x.rank)), cost=0))


def right_words(x: LazyTensor, shape: Sequence[Dim]) -> LazyTensor:
    """The same of a right operand, padded to this shape with signed zeros. A weight is packed so."""
    if x.is_weight and not x.layout.is_broadcast:
        return from_weight(x.recipe.signed().resized(shape).view(np.uint32), I8X4)
    return signed_words(padded(x, shape, from_array(sign_bits(x.dtype) & 0xFF, x.dtype)))


def as_pairs(words: LazyTensor, axis: int = -1) -> LazyTensor:
    """Each word as two pairs of bytes, along its axis."""
    if words.is_weight:
        return from_weight(words.recipe.view(np.uint16), I8X2)

    def pair(*indices: Index) -> Value:
        word, half = divmod(indices[axis], 2)
        return unpack([words[replaced(indices, axis, word)]], half, I8X2)

    return unstored(computed(replaced(words.shape, axis, 2 * words.shape[axis]), I8X2, pair, [words], cost=0))


def line_sums(words: LazyTensor) -> LazyTensor:
    """The sums of the signed bytes along the last axis, which remains with the size one."""
    ones = pointwise(lambda word: dot_bytes(word, constant(EVERY_BYTE, U32), constant(0, I32)), words, dtype=I32)
    return reduce(ones, [words.rank - 1], SUM)


def unstored(words: LazyTensor) -> LazyTensor:
    """Words are only a way to read bytes, so they are never stored."""
    words.stays_lazy = True
    return words
