"""The quantised-weight type: codes of a few bits, with a scale and a zero point for each block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from anygpu_graph.symbolic.sizes import Dim, Shape, ceil_div, divides, product, same
from anygpu_kernels.tensor.access import current_kernel
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_kernels.tensor.movement import broadcast_to, zero_padded
from anygpu_shaders.language import F32, I32, U8, U32, Index, Scalar, Value, constant

MANTISSA_BITS = 23
EXPONENT_BIAS = 127


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Matrices of shape (..., N, K), whose element is (code - zero point) * scale. They stay packed on the device.

    A row's codes lie as MatMulNBits has them, so a file's bytes are used as they are, by every kernel. The tensors are
    lazy: they may flip signs, spread one scale over many blocks, or choose among experts as they are read.
    """

    words: LazyTensor  # (..., N, words in a row) of uint32. The lowest bits hold the first code.
    scales: LazyTensor  # (..., N, blocks)
    zeros: LazyTensor  # Likewise: integers, or floats.
    bits: int
    block_size: int
    k: int
    codebook: LazyTensor | None = None  # The value that each code stands for, in place of code - zero point.
    takes_integers: bool = False  # The activations that it meets may be rounded to integers, block by block.

    @staticmethod
    def of(
        codes: LazyTensor,
        scales: LazyTensor,
        zeros: LazyTensor | None = None,
        *,
        bits: int,
        block_size: int,
        k: int,
        signed: bool = False,
    ) -> QuantizedWeight:
        """From bytes of shape (..., N, bytes in a row). Scales and zero points broadcast to (..., N, blocks).

        The default zero point is the middle of the codes' range. `signed` codes are in two's complement.
        """
        shape, middle = (*codes.shape[:-1], ceil_div(k, block_size)), 1 << bits - 1
        if zeros is None:
            zeros = computed((), U8, lambda: constant(middle, U8), cost=0)
        elif signed:
            zeros = mapped(zeros, lambda zero: zero + middle)
        words = _as_words(codes)
        if signed:  # Flipping a code's top bit adds half the range.
            words = mapped(words, lambda word: word ^ 0xFFFF_FFFF // ((1 << bits) - 1) * middle)
        return QuantizedWeight(words, broadcast_to(scales, shape), broadcast_to(zeros, shape), bits, block_size, k)

    @property
    def batch(self) -> Shape:
        return self.words.shape[:-2]

    @property
    def n(self) -> Dim:
        return self.words.shape[-2]

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits

    @property
    def tensors(self) -> list[LazyTensor]:
        """All that a kernel reads of it."""
        return [self.words, self.scales, self.zeros, *filter(None, [self.codebook])]

    def take(self, experts: LazyTensor) -> QuantizedWeight:
        """The matrices that `experts` chooses along the first axis. No other is read. Indices are clamped."""
        experts = experts.cheap()

        def chosen(x: LazyTensor) -> LazyTensor:
            def element(*indices: Index) -> Value:
                expert = Index.of(experts[indices[: experts.rank]].to(I32)).clamp(0, x.shape[0] - 1)
                return x[(expert, *indices[experts.rank :])]

            return _packed_view((*experts.shape, *x.shape[1:]), x.dtype, element, [x, experts])

        return replace(self, words=chosen(self.words), scales=chosen(self.scales), zeros=chosen(self.zeros))

    def decode(self, word: Value, position: Index, zero: Value) -> Value:
        """Inside a kernel, the code at this position of a word, less its zero point, as float32."""
        mask = (1 << self.bits) - 1
        if self.codebook or position.number is None:
            code = word >> (position * self.bits).to(U32) & mask
            return self.codebook[Index.of(code, 0, mask)].to(F32) if self.codebook else code.to(F32) - zero
        # Converting an integer is slow on GPUs. Under the right exponent, a code's bits already are a float.
        half, shift = divmod(position.number * self.bits, 16)
        exponent = MANTISSA_BITS - shift
        biased = (word >> 16 * half & mask << shift | EXPONENT_BIAS + exponent << MANTISSA_BITS).bitcast(F32)
        if self.zeros.dtype.is_float:
            return biased - 2.0**exponent - zero
        return biased - (zero + 2.0**exponent)

    @cached_property
    def dequantized(self) -> LazyTensor:
        """The matrices as a lazy tensor of the scales' type, which a GEMM or a gather unpacks as it reads."""

        def element(*indices: Index) -> Value:
            *row, k = indices
            word, position = divmod(k, self.codes_per_word)
            block = (*row, k // self.block_size)
            code = self.decode(self.words[(*row, word)], position, self.zeros[block].to(F32))
            return code * self.scales[block].to(F32)

        return _packed_view((*self.batch, self.n, self.k), self.scales.dtype, element, self.tensors)


def unpacked_fields(packed: LazyTensor, bits: int, count: Dim) -> LazyTensor:
    """The first `count` fields of `bits` along the last axis of a tensor of bytes, as zero points are packed."""

    def element(*indices: Index) -> Value:
        byte, position = divmod(indices[-1], 8 // bits)
        return packed[(*indices[:-1], byte)] >> (position * bits).to(U32) & (1 << bits) - 1

    return _packed_view((*packed.shape[:-1], count), packed.dtype, element, [packed])


def mapped(x: LazyTensor, function: Callable[[Value], Value], dtype: Scalar | None = None) -> LazyTensor:
    """A function of each element of a part of a weight, which is applied as the part is read."""
    return _packed_view(x.shape, dtype or x.dtype, lambda *indices: function(x[indices]), [x])


def _packed_view(shape: Shape, dtype: Scalar, element: Callable[..., Value], reads: list[LazyTensor]) -> LazyTensor:
    """A lazy tensor that is never stored to save work or bindings, since that would unpack a weight in every run."""
    result = computed(shape, dtype, element, reads, cost=0, width=Width.EITHER)
    result.stays_lazy = True
    return result


def _as_words(codes: LazyTensor) -> LazyTensor:
    """Rows of bytes as rows of words. They are copied only if they are not row-major, or end inside a word."""
    length = codes.shape[-1]
    if not divides(4, length):
        codes = zero_padded(codes, codes.rank - 1, ceil_div(length, 4) * 4)
    codes = codes.stored()
    if not (codes.storage and _is_row_major(codes)):
        codes = codes.copied(range(codes.rank), codes.dtype)
    storage, layout = codes.storage, codes.layout
    assert storage

    def element(*indices: Index) -> Value:
        return current_kernel().read(storage, lambda: layout.address((*indices[:-1], indices[-1] * 4)) // 4, U32)

    result = computed((*codes.shape[:-1], codes.shape[-1] // 4), U32, element, [codes], cost=0)
    result.stays_lazy = True
    return result


def _is_row_major(x: LazyTensor) -> bool:
    strides = [0 if same(size, 1) else product(x.shape[axis + 1 :]) for axis, size in enumerate(x.shape)]
    return all(map(same, x.layout.strides, strides)) and divides(4, x.layout.offset)
