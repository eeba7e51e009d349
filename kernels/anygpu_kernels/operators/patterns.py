"""The internal operators that graph rewrites put in place of several nodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_graph.nodes import INTERNAL
from anygpu_kernels.gemm.operands import kept_type
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import replaced, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise
from anygpu_shaders.language import F16, Index, Value
from anygpu_shaders.maths import special

from .matmul import scaled_product
from .normalizing import softmax
from .registry import operator
from .shaping import concatenate, flatten, slice_of


@operator("GeluGate", domain=INTERNAL)
def gelu_gate(x: LazyTensor) -> LazyTensor:
    return pointwise(partial(special.twice_normal_cdf, for_float16=kept_type(x) is F16), x, cost=COSTLY)


@operator("ScaledMatMul", domain=INTERNAL)
def scaled_matmul(a: LazyTensor, b: LazyTensor, *, scales: Sequence[float], from_layers: Sequence[int]) -> LazyTensor:
    """(a * scales[0]) @ (b * scales[1]). `from_layers` says which operands rearrange a GEMM's result."""
    a, left = _deferring(a, scales[0], from_layers[0])
    b, right = _deferring(b, scales[1], from_layers[1])
    return scaled_product(a, b, left * right)


def _deferring(x: LazyTensor, scale: float, is_from_layer: int) -> tuple[LazyTensor, float]:
    """An operand, and the scale that is left to apply to the result.

    In fp16 mode the operand is rounded, and unscaled it may not fit. So its scale waits only if it is stored as
    float16 in any case. Otherwise it has to be converted, and scaling it on the way costs nothing.
    """
    stored_type = kept_type(x)
    is_rounded_anyway = x.storage_type is stored_type and (x.storage is not None or is_from_layer)
    if scale == 1 or stored_type is x.dtype or is_rounded_anyway:
        return x, scale
    return pointwise(lambda value: value * scale, x), 1


@operator("Roll", domain=INTERNAL)
def roll(x: LazyTensor, *, axis: int, start: int, end: int) -> LazyTensor:
    """x from `start` to `end`, and then what lay before `start`."""
    size = x.shape[axis]
    if end < MOST_ELEMENTS and end < size:  # The model declared a size that x does not have.
        parts = (slice_of(x, starts=[first], ends=[last], axes=[axis]) for first, last in ((start, end), (0, start)))
        return concatenate(*parts, axis=axis)
    if not -size <= start < size:
        return x
    x, first = x.cheap(), start + size if start < 0 else start

    def element(*indices: Index) -> Value:
        return x[replaced(indices, axis, (indices[axis] + first) % size)]

    return computed(x.shape, x.dtype, element, [x], order=x.layout.order)


@operator("FlatSoftmax", domain=INTERNAL)
def flat_softmax(x: LazyTensor, *, axis: int) -> LazyTensor:
    rows = x if axis in (-1, x.rank - 1) else flatten(x, axis=axis)
    return reshape(softmax(rows, rows.rank - 1), x.shape)
