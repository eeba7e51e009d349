"""Softmax and the normalisations. Each is a few reductions, which fusion makes one kernel."""

from __future__ import annotations

import operator as python
from collections.abc import Callable, Sequence

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.nodes import INTERNAL
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Dim, divides, product, same, typical
from anygpu_kernels.attention.softmax import Softmax
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.moments import moments
from anygpu_kernels.tensor.movement import broadcast_to, narrow, reshape, unreshaped
from anygpu_kernels.tensor.pointwise import convert, pointwise, widened
from anygpu_kernels.tensor.reduction import LONG_ROW, MAXIMUM, reduce
from anygpu_kernels.tensor.steps import Reducer
from anygpu_shaders import maths
from anygpu_shaders.language import Scalar, Value, fma, where

from .arguments import type_of
from .reducing import l1_norm, l2_norm, mean, position_of, positions_along, total
from .registry import operator

TINY = 2.0**-126  # Carries a sign where -0 might lose it.


@operator("LpNormalization")
def lp_normalization(x: LazyTensor, *, axis: int = -1, p: int = 2) -> LazyTensor:
    if p not in (1, 2):
        raise Error(f"p must be 1 or 2, not {p}")
    x = x.cheap()
    norm = (l1_norm if p == 1 else l2_norm)(widened(x), [shapes.axis_of(axis, x.rank)])
    return pointwise(lambda value, length: where(length == 0, 0, maths.divide(value, length)), x, norm, cost=2)


def softmax(x: LazyTensor, axis: int, zeroes_nan: bool = False) -> LazyTensor:
    """Softmax along an axis. With `zeroes_nan`, a row that is wholly masked by minus infinity gives zeros."""
    largest = reduce(x, [axis], MAXIMUM)
    weights = pointwise(lambda value, top: maths.exp_nonpositive(value - top), x, largest, dtype=largest.dtype, cost=2)

    def share(weight: Value, summed: Value) -> Value:
        result = weight * (1 / summed)
        return where(maths.is_nan(result), 0, result) if zeroes_nan else result

    result = pointwise(share, weights, total(weights, [axis]), dtype=x.dtype)
    result.made_as = Softmax(x, zeroes_nan) if axis == x.rank - 1 else None
    return result


def _add_weights(a: Value, b: Value) -> Value:
    """Add sums in which a minus sign stands for a 1 that has been kept apart."""
    size = abs(a) + abs(b)
    return where((a < 0) & (b < 0), -1 - size, where((a < 0) | (b < 0), -size, size))


def _log_softmax(x: LazyTensor, axis: int) -> LazyTensor:
    """LogSoftmax along an axis.

    The largest weight, 1, stays out of the sum, so that a near-certain class keeps its tiny logarithm.
    """
    x = x.cheap()
    shifted = pointwise(python.sub, widened(x), reduce(x, [axis], MAXIMUM))
    weights = pointwise(lambda value: where(value == 0, -TINY, maths.exp_nonpositive(value)), shifted, cost=2)
    rest = reduce(weights, [axis], Reducer("weights", lambda type: 0, _add_weights))
    logarithm = pointwise(lambda value: maths.log1p(-value - TINY), rest)
    return pointwise(python.sub, shifted, logarithm, dtype=x.dtype)


def _hardmax(x: LazyTensor, axis: int) -> LazyTensor:
    winner = position_of(MAXIMUM, x, axis)
    return pointwise(lambda here, best: (here == best).to(x.dtype), positions_along(x, axis), winner, dtype=x.dtype)


def _along_an_axis(op_type: str, function: Callable[[LazyTensor, int], LazyTensor]) -> None:
    """Before opset 13, these operators treat all the axes from `axis` on as one."""

    @operator(op_type)
    def apply(x: LazyTensor, *, opset: int, axis: int) -> LazyTensor:
        axis = shapes.axis_of(axis, x.rank)
        if opset >= 13 or axis == x.rank - 1:
            return function(x, axis)
        return reshape(function(reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])]), 1), x.shape)


_along_an_axis("Softmax", softmax)
_along_an_axis("LogSoftmax", _log_softmax)
_along_an_axis("Hardmax", _hardmax)


@operator("SafeSoftmax", domain=INTERNAL)
def safe_softmax(x: LazyTensor, *, axis: int) -> LazyTensor:
    return softmax(x, shapes.axis_of(axis, x.rank), zeroes_nan=True)


def _mean_square(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return mean(pointwise(lambda value: value * value, x), axes)


def _centred(x: LazyTensor, axes: Sequence[int]) -> tuple[LazyTensor, LazyTensor]:
    """x less its mean, and the mean. Variances come from the first: E[x**2] - E[x]**2 would cancel."""
    wide = widened(x.cheap())
    average = mean(wide, axes)
    return pointwise(python.sub, wide, average), average


def _inverse_root(variance: LazyTensor, epsilon: float) -> LazyTensor:
    return pointwise(lambda value: maths.rsqrt(value + epsilon), variance)


def _rescaled(
    x: LazyTensor, factor: LazyTensor, scale: LazyTensor | None, bias: LazyTensor | None, dtype: Scalar
) -> LazyTensor:
    """x * factor * scale + bias."""
    given = [broadcast_to(each, x.shape) for each in (scale, bias) if each is not None]
    last: Callable[..., Value] = fma if scale and bias else python.mul if scale else python.add

    def element(value: Value, *others: Value) -> Value:
        return (last(value, *(other.to(value.type) for other in others)) if others else value).to(dtype)

    return pointwise(element, pointwise(python.mul, x, factor), *given, dtype=dtype)


def layer_norm(
    x: LazyTensor, axes: Sequence[int], epsilon: float, scale: LazyTensor | None = None, bias: LazyTensor | None = None
) -> tuple[LazyTensor, LazyTensor, LazyTensor]:
    """The result in x's type; and the mean and the inverse standard deviation, in at least float32."""
    if not x.is_empty and typical(product(x.shape[axis] for axis in axes)) >= LONG_ROW // 8:
        wide = widened(x.cheap())
        average, variance = moments(wide, axes)
        centred = pointwise(python.sub, wide, average)
    else:
        centred, average = _centred(x, axes)
        variance = _mean_square(centred, axes)
    factor = _inverse_root(variance, epsilon)
    return _rescaled(centred, factor, scale, bias, x.dtype), average, factor


def rms_norm(
    x: LazyTensor, axes: Sequence[int], epsilon: float, scale: LazyTensor | None = None, bias: LazyTensor | None = None
) -> tuple[LazyTensor, LazyTensor]:
    """The result in the scale's type; and the inverse root mean square, in at least float32."""
    wide = widened(x.cheap())
    factor = _inverse_root(_mean_square(wide, axes), epsilon)
    return _rescaled(wide, factor, scale, bias, (scale or x).dtype), factor


@operator("LayerNormalization")
def layer_normalization(
    x: LazyTensor,
    scale: LazyTensor,
    bias: LazyTensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[LazyTensor]:
    """Before opset 17 it is onnxruntime's own operator, whose result has the scale's type, whatever the input's."""
    if x.dtype is not scale.dtype:
        x = widened(x)
    result, *statistics = layer_norm(x, range(shapes.axis_of(axis, x.rank), x.rank), epsilon, scale, bias)
    return [convert(result, scale.dtype), *(convert(each, type_of(stash_type)) for each in statistics)]


@operator("RMSNormalization")
def rms_normalization(
    x: LazyTensor, scale: LazyTensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> LazyTensor:
    return rms_norm(x, range(shapes.axis_of(axis, x.rank), x.rank), epsilon, scale)[0]


def _spread(parameters: Sequence[LazyTensor], shape: Sequence[Dim], rank: int) -> list[LazyTensor]:
    """Per-channel parameters as `shape`, lined up with the axes from 1 on of a tensor of this rank."""
    for each in parameters:
        if each.count != product(shape):
            raise Error(f"it needs {product(shape)!r} values of each parameter, but one has {each.count!r}")
    return [reshape(each, [*shape, *[1] * (rank - 1 - len(shape))]) for each in parameters]


@operator("InstanceNormalization")
def instance_normalization(x: LazyTensor, scale: LazyTensor, bias: LazyTensor, *, epsilon: float = 1e-5) -> LazyTensor:
    """PyTorch spells GroupNorm as this, between two Reshapes. Seeing through them keeps the channels last."""
    image, groups = unreshaped(x), x.shape[1] if x.rank > 2 else 0
    is_grouped = isinstance(groups, int) and groups > 0 and image is not x and image.rank > 2
    if is_grouped and same(image.shape[0], x.shape[0]) and divides(int(groups), image.shape[1]):
        normalised = group_normalization(image, scale, bias, opset=18, num_groups=int(groups), epsilon=epsilon)
        return reshape(normalised, x.shape)
    return layer_norm(x, range(2, x.rank), epsilon, *_spread([scale, bias], x.shape[1:2], x.rank))[0]


@operator("GroupNormalization")
def group_normalization(
    x: LazyTensor,
    scale: LazyTensor,
    bias: LazyTensor,
    *,
    opset: int,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> LazyTensor:
    if x.rank < 2 or num_groups < 1 or x.shape[1] % num_groups != 0:
        raise Error(f"cannot split the channels of {list(x.shape)} into {num_groups} groups")
    grouped = reshape(x.cheap(), [x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]])
    parameters = _spread([scale, bias], grouped.shape[1 : 3 if opset >= 21 else 2], grouped.rank)
    # Stored while its rows are still whole axes, so that it joins the kernel of its reductions.
    return reshape(layer_norm(grouped, range(2, grouped.rank), epsilon, *parameters)[0].stored(), x.shape)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: LazyTensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> LazyTensor:
    axes = shapes.axes_of(axes, x.rank) or range(x.rank)
    centred, _ = _centred(x, axes)
    factor = pointwise(lambda variance: 1 / (maths.sqrt(variance) + epsilon), _mean_square(centred, axes))
    return _rescaled(centred, factor, None, None, x.dtype)


@operator("BatchNormalization")
def batch_normalization(
    x: LazyTensor,
    scale: LazyTensor,
    bias: LazyTensor,
    means: LazyTensor,
    variances: LazyTensor,
    *,
    outputs: Sequence[bool],
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[LazyTensor]:
    shape = x.shape[1:2] if spatial else x.shape[1:]
    scale, bias, means, variances = parameters = _spread([scale, bias, means, variances], shape, x.rank)
    if training_mode or any(outputs[1:]):
        axes = [axis for axis in range(x.rank) if not 1 <= axis <= len(shape)]
        centred, average = _centred(x, axes)
        variance = _mean_square(centred, axes)

        def blend(old: Value, new: Value) -> Value:
            return old * momentum + new.to(old.type) * (1 - momentum)

        running = [pointwise(blend, means, average), pointwise(blend, variances, variance)]
        saved = [convert(each, x.dtype) for each in (average, variance)]
        statistics = [reshape(each, shape or [1]) for each in (*running, *saved)]  # A vector has one channel.
        return [_rescaled(centred, _inverse_root(variance, epsilon), scale, bias, x.dtype), *statistics]
    if all(each.is_weight for each in parameters):
        return [pointwise(fma, x, *_slope_and_intercept(parameters, epsilon, x.dtype.register))]
    centred = pointwise(lambda value, centre: value - centre.to(value.type), widened(x), means)
    return [_rescaled(centred, _inverse_root(convert(variances, centred.dtype), epsilon), scale, bias, x.dtype)]


def _slope_and_intercept(parameters: Sequence[LazyTensor], epsilon: float, dtype: Scalar) -> list[LazyTensor]:
    """Fixed statistics as one multiplication and one addition, from one buffer."""
    scale, bias, means, variances = (np.asarray(each.array, np.float64) for each in parameters)
    with np.errstate(all="ignore"):
        slope = scale / np.sqrt(variances + epsilon)
        line = np.stack([slope, bias - means * slope])
        both = from_array(line, dtype)
    return [narrow(both, 0, row, 1) for row in range(2)]
