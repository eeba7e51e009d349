"""The internal operators that graph rewrites put in place of several nodes."""

from __future__ import annotations

from anygpu_graph.nodes import INTERNAL
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise
from anygpu_shaders.maths import special

from .matmul import scaled_product
from .normalizing import softmax
from .registry import operator
from .shaping import flatten


@operator("GeluGate", domain=INTERNAL)
def gelu_gate(x: LazyTensor) -> LazyTensor:
    return pointwise(lambda value: 2 * special.normal_cdf(value), x, cost=COSTLY)


@operator("ScaledMatMul", domain=INTERNAL)
def scaled_matmul(a: LazyTensor, b: LazyTensor, *, scale: float) -> LazyTensor:
    return scaled_product(a, b, scale)


@operator("FlatSoftmax", domain=INTERNAL)
def flat_softmax(x: LazyTensor, *, axis: int) -> LazyTensor:
    rows = x if axis in (-1, x.rank - 1) else flatten(x, axis=axis)
    return reshape(softmax(rows, rows.rank - 1), x.shape)
