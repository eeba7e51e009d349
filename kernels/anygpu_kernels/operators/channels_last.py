"""onnxruntime's operators on images of shape (N, ..., C). Each is the standard operator on a transposed view."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anygpu_kernels.tensor.lazy import LazyTensor

from .conv import conv
from .forwarding import as_channels_first, as_channels_last, with_attributes_of
from .fused_activations import fused_conv, unknown_activation
from .pooling import average_pool, global_average_pool, max_pool
from .registry import operator
from .unsupported import MICROSOFT, beyond

NHWC = "com.ms.internal.nhwc"


@operator("NhwcConv", domain=MICROSOFT)
@with_attributes_of(conv)
def nhwc_conv(x: LazyTensor, weights: LazyTensor, bias: LazyTensor | None = None, **attributes: Any) -> LazyTensor:
    """Conv, with channels last. Its weights have their channels last too."""
    return as_channels_last(conv(as_channels_first(x), as_channels_first(weights), bias, **attributes))


@operator("NhwcFusedConv", domain=MICROSOFT, unsupported=unknown_activation)
@with_attributes_of(fused_conv)
def nhwc_fused_conv(
    x: LazyTensor,
    weights: LazyTensor,
    bias: LazyTensor | None = None,
    residual: LazyTensor | None = None,
    **attributes: Any,
) -> LazyTensor:
    """FusedConv, with channels last. Its weights are as Conv's."""
    residual = residual and as_channels_first(residual)
    return as_channels_last(fused_conv(as_channels_first(x), weights, bias, residual, **attributes))


@with_attributes_of(max_pool)
def largest_in_windows(x: LazyTensor, **attributes: Any) -> LazyTensor:
    """MaxPool without its indices."""
    return max_pool(x, **attributes)[0]


def _pooling(op_type: str, domain: str, pool: Callable[..., LazyTensor]) -> None:
    @operator(op_type, domain=domain, unsupported=beyond(1))
    @with_attributes_of(pool)
    def apply(x: LazyTensor, **attributes: Any) -> LazyTensor:
        return as_channels_last(pool(as_channels_first(x), **attributes))


_pooling("NhwcMaxPool", MICROSOFT, largest_in_windows)
# With NhwcFusedConv, the optimiser writes these for float16 models on ARM.
_pooling("MaxPool", NHWC, largest_in_windows)
_pooling("AveragePool", NHWC, average_pool)
_pooling("GlobalAveragePool", NHWC, global_average_pool)
