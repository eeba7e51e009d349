"""CausalConvWithState: a short depthwise convolution over time, which carries its last inputs to the next step."""

from __future__ import annotations

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import product
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import move_axis, reshape
from anygpu_shaders.language import Index, Value, constant, fma, masked, where
from anygpu_shaders.language.conversions import wrap
from anygpu_shaders.maths import special

from .arguments import of_one_type
from .registry import operator
from .unsupported import MICROSOFT, beyond


def _convolved(
    x: LazyTensor, weights: LazyTensor, bias: LazyTensor | None, past: LazyTensor | None, dilation: int, silu: bool
) -> list[LazyTensor]:
    """A causal convolution's result, and its next state.

    The axes are batch, channel and time. Both results read the past and x where they lie.
    """
    if x.rank != 3 or weights.shape[:-1] != (x.shape[1], 1) or weights.is_empty or dilation < 1:
        raise Error(f"weights of shape {list(weights.shape)}, dilated by {dilation}, do not fit {list(x.shape)}")
    taps, tokens = int(weights.shape[2]), x.shape[2]
    carried = (taps - 1) * dilation
    state_shape = (*x.shape[:2], carried)
    if (past and past.shape != state_shape) or (bias and bias.shape != x.shape[1:2]):
        raise Error(f"its bias or its past state does not fit a state of shape {list(state_shape)}")
    x = x.cheap()

    def history(batch: Index, channel: Index, time: Index) -> Value:
        with masked(is_new := time >= carried):
            new = x[batch, channel, time - carried]
        with masked(~is_new):
            old = past[batch, channel, time] if past else 0
        return where(is_new, new, old)

    def output(batch: Index, channel: Index, time: Index) -> Value:
        total = bias[channel] if bias else constant(0, x.dtype)
        for tap in range(taps):
            total = fma(history(batch, channel, time + tap * dilation), weights[channel, 0, tap], total)
        return wrap(total * special.sigmoid(total) if silu else total, x.dtype)

    def state(batch: Index, channel: Index, time: Index) -> Value:
        return history(batch, channel, time + tokens)

    order = None if x.layout.is_broadcast else x.layout.order
    return [
        computed(x.shape, x.dtype, output, [x, past, weights, bias], cost=4 * taps, order=order),
        computed(state_shape, x.dtype, state, [x, past], cost=2),
    ]


@operator("CausalConvWithState", domain=MICROSOFT, unsupported=beyond(4, 2, ndim=[1], state_window=[0]))
def causal_conv_with_state(
    x: LazyTensor,
    weights: LazyTensor,
    bias: LazyTensor | None = None,
    past: LazyTensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[LazyTensor]:
    if activation not in ("none", "silu", "swish"):
        raise Error(f"activation must be 'none', 'silu' or 'swish', not {activation!r}")
    of_one_type(*filter(None, [x, weights, bias, past]))
    if not channels_last:
        return _convolved(x, weights, bias, past, dilation, activation != "none")

    def channels_first(each: LazyTensor) -> LazyTensor:
        if each.rank < 3:
            raise Error(f"a tensor of shape {list(each.shape)} has no channels")
        return move_axis(reshape(each, [*each.shape[:2], product(each.shape[2:])]), 1, 2)

    results = _convolved(
        channels_first(x), weights, bias, past and channels_first(past), dilation, activation != "none"
    )
    return [reshape(move_axis(each, 2, 1), [x.shape[0], each.shape[2], *x.shape[2:]]) for each in results]
