"""The Reduce operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anygpu.graph import shapes
from anygpu.graph.sizes import product
from anygpu.shaders import F32, F64, Value, cast, maths

from ..constants import from_array
from ..context import capabilities
from ..movement import reshape
from ..pointwise import convert, pointwise, widened
from ..reduction import SUM, reduce
from ..registry import operator
from ..tensor import Tensor

Along = Callable[[Tensor, Sequence[int]], Tensor]


def reduce_operator(op_type: str) -> Callable[[Along], Along]:
    """Register a function that reduces along given axes and keeps them, under ONNX's conventions."""

    def register(along: Along) -> Along:
        @operator(op_type)
        def apply(
            x: Tensor,
            given: Tensor | None = None,
            *,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            chosen = {shapes.axis_of(axis, x.rank) for axis in (given.ints() if given else axes)}
            chosen = chosen if chosen or noop_with_empty_axes else set(range(x.rank))
            result = convert(along(widened(x), sorted(chosen)), x.dtype)
            return result if keepdims else reshape(result, [s for a, s in enumerate(x.shape) if a not in chosen])

        return along

    return register


@reduce_operator("ReduceSum")
def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce(x, axes, SUM)


@reduce_operator("ReduceMean")
def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    summed = total(x, axes)
    return pointwise(maths.divide, summed, from_array(product(x.shape[axis] for axis in axes), summed.dtype))


@reduce_operator("ReduceL1")
def l1_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(pointwise(abs, x), axes)


@reduce_operator("ReduceSumSquare")
def sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(pointwise(lambda value: value * value, x), axes)


@reduce_operator("ReduceL2")
def l2_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return pointwise(maths.sqrt, sum_of_squares(as_real(x), axes), cost=2)


def as_real(x: Tensor) -> Tensor:
    """An integer tensor in the widest float that the device has."""
    real = F64 if capabilities().float64 else F32

    def element(value: Value) -> Value:
        return cast(value, real)

    return x if x.dtype.is_float else pointwise(element, x, dtype=real)
