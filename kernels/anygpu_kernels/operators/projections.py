"""Several linear layers of one input, as one GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from anygpu_graph.nodes import INTERNAL
from anygpu_kernels.gemm.operands import result_width, swapped
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.constants import from_array, packed
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import concat, narrow
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_shaders.language import Scalar, Value

from .integer_layers import matmul_integer, rescaled
from .registry import operator


@operator("MergedMatMul", domain=INTERNAL)
def merged_matmul(x: LazyTensor, *parameters: Any, scales: Sequence[float], transposed: int) -> list[LazyTensor]:
    """Each layer is (x @ weight + bias) * scale. `parameters` are a weight and a bias, or None, for each."""
    weights = [swapped(weight) if transposed else weight for weight in parameters[::2]]
    biases, widths = [*parameters[1::2], None][: len(weights)], [int(weight.shape[1]) for weight in weights]
    result = matmul(x, _side_by_side(weights))
    if any(biases):
        rows = [bias.known().array if bias else np.zeros(width) for bias, width in zip(biases, widths)]
        result = pointwise(Value.__add__, result, from_array(np.concatenate(rows), x.dtype))
    if set(scales) != {1}:
        result = pointwise(Value.__mul__, result, from_array(np.repeat(scales, widths), x.dtype))
    return _parts(result, widths)


@operator("MergedMatMulInteger", domain=INTERNAL)
def merged_matmul_integer(x: LazyTensor, scale: LazyTensor, zero: LazyTensor, *parameters: Any) -> list[LazyTensor]:
    """Layers of a dynamically quantised model. Each has a weight, a scale, a zero point and a bias, or None."""
    weights = parameters[::4]
    widths = [int(weight.shape[1]) for weight in weights]

    def by_column(values: Sequence[Any], dtype: Scalar) -> LazyTensor:
        arrays = [each.known().array if each else 0 for each in [*values, None]]
        return from_array(np.concatenate([np.broadcast_to(*pair) for pair in zip(arrays, widths)]), dtype)

    sums = matmul_integer(x, _side_by_side(weights), zero, by_column(parameters[2::4], weights[0].dtype))
    result = rescaled(sums, scale, by_column(parameters[1::4], scale.dtype), result_width())
    if any(biases := parameters[3::4]):
        result = pointwise(Value.__add__, result, by_column(biases, scale.dtype))
    return _parts(result, widths)


def _parts(result: LazyTensor, widths: Sequence[int]) -> list[LazyTensor]:
    result = result.stored()
    return [narrow(result, result.rank - 1, end - width, width) for end, width in zip(accumulate(widths), widths)]


def _side_by_side(weights: Sequence[LazyTensor]) -> LazyTensor:
    """They are joined as they lie in memory, so that the copy transposes nothing."""
    if not all(weight.is_weight for weight in weights):
        return concat(weights, 1)
    is_turned = weights[0].layout.order == (1, 0)
    first, *others = (swapped(weight) if is_turned else weight for weight in weights)
    recipes = [each.recipe for each in others]
    if any(each.data is not None for each in recipes):  # The compiler made these, and so has them at hand.
        joined = from_array(np.concatenate([each.array for each in (first, *others)], 0 if is_turned else 1))
    else:
        joined = packed(first, lambda weight: weight.joined(recipes, 0 if is_turned else 1))
    return swapped(joined) if is_turned else joined
