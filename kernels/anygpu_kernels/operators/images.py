"""What the operators on images share."""

from __future__ import annotations

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_shaders.language import F32, Scalar, Value, fma

from .reducing import widest_float

CUBIC = -0.75


def spatial_sizes(x: LazyTensor) -> tuple[Dim, ...]:
    if x.rank < 3:
        raise Error(f"its input needs a batch, channels and a spatial axis, but has the shape {list(x.shape)}")
    return x.shape[2:]


def image_order(x: LazyTensor) -> list[int] | None:
    """The order for a result whose channels lie as those of `x` do: last, or else row-major."""
    return [0, *range(2, x.rank), 1] if x.rank > 2 and x.layout.order[-1] == 1 else None


def interpolating_type(dtype: Scalar) -> Scalar:
    """The float type in which to blend pixels. float32 holds only the narrow integers exactly."""
    if dtype.is_float:
        return dtype.register
    return F32 if dtype.bits < 32 else widest_float()


def cubic_weights(fraction: Value, a: float = CUBIC) -> list[Value]:
    """Keys' weights for the four samples around a point that lies `fraction` past the second."""

    def near(x: Value) -> Value:
        return fma(fma(x, a + 2, -(a + 3)) * x, x, 1)

    def far(x: Value) -> Value:
        return fma(fma(fma(x, a, -5 * a), x, 8 * a), x, -4 * a)

    return [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]
