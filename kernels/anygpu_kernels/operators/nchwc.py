"""The operators that onnxruntime saves at its highest optimisation level on x86, with channels in blocks.

A blocked tensor declares the shape (N, C, H, W) and lies in memory as (N, C / block, H, W, block). Each operator
here takes its inputs back to the plain form, so a chain of convolutions never makes the blocked one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from anygpu_graph.errors import Error, Unsupported
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import move_axis, narrow, permute, reshape, zero_padded
from anygpu_shaders.language import F32

from .channels_last import largest_in_windows
from .forwarding import as_channels_first, as_channels_last, with_attributes_of
from .fused_activations import fused_conv, unknown_activation
from .pooling import average_pool, global_average_pool, global_max_pool
from .registry import operator
from .resizing import resize

NCHWC = "com.microsoft.nchwc"
_plain_forms: WeakKeyDictionary[LazyTensor, LazyTensor] = WeakKeyDictionary()  # What blocked tensors were made from.


@functools.cache
def block_size() -> int:
    """The block of this machine's onnxruntime, 8 or 16. A file does not record the one that it was saved with."""
    import onnxruntime

    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("ReorderInput", "x", "y", domain=NCHWC)], "probe", [x], [y])
    opsets = [onnx.helper.make_opsetid("", 13), onnx.helper.make_opsetid(NCHWC, 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        raise Unsupported("the model was saved for another kind of processor") from None
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])


def _blocks_in(x: LazyTensor, axis: int) -> int:
    if x.rank != 4 or x.shape[axis] % block_size() != 0:
        raise Error(f"{list(x.shape)} is not in blocks of {block_size()}: the model was saved on another processor")
    return int(x.shape[axis]) // block_size()


def _blocked(x: LazyTensor) -> LazyTensor:
    blocks = reshape(x, [x.shape[0], _blocks_in(x, 1), block_size(), *x.shape[2:]])
    result = reshape(move_axis(blocks, 2, -1), x.shape)
    _plain_forms[result] = x
    return result


def _plain(x: LazyTensor) -> LazyTensor:
    if x in _plain_forms:
        return _plain_forms[x]
    count = _blocks_in(x, 1)
    blocks = reshape(x, [x.shape[0], count, *x.shape[2:], block_size()])
    return reshape(move_axis(blocks, -1, 2), x.shape)


def _plain_weights(weights: LazyTensor) -> LazyTensor:
    """The filters are always in blocks, and so are the input channels if there are enough of them."""
    filter_blocks, block = _blocks_in(weights, 0), block_size()
    channel_block = block if weights.shape[1] >= block else 1
    channel_blocks = _blocks_in(weights, 1) if channel_block > 1 else weights.shape[1]
    blocks = reshape(weights, [filter_blocks, channel_blocks, *weights.shape[2:], channel_block, block])
    return reshape(permute(blocks, [0, 5, 1, 4, 2, 3]), weights.shape)


@operator("ReorderInput", domain=NCHWC)
def reorder_input(x: LazyTensor, *, channels_last: int = 0) -> LazyTensor:
    x = as_channels_first(x) if channels_last else x
    return _blocked(zero_padded(x, 1, int(x.shape[1]) + -int(x.shape[1]) % block_size()))


@operator("ReorderOutput", domain=NCHWC)
def reorder_output(x: LazyTensor, *, channels: int, channels_last: int = 0) -> LazyTensor:
    plain = _plain(x)
    if not 0 <= x.shape[1] - channels < block_size():
        raise Error(f"{list(x.shape)} is not {channels} channels in blocks of {block_size()}")
    result = narrow(plain, 1, 0, channels)
    return as_channels_last(result) if channels_last else result


@operator("Conv", domain=NCHWC, unsupported=unknown_activation)
@with_attributes_of(fused_conv)
def blocked_conv(
    x: LazyTensor,
    weights: LazyTensor,
    bias: LazyTensor | None = None,
    residual: LazyTensor | None = None,
    **attributes: Any,
) -> LazyTensor:
    """Conv, in the blocked layout. An input with less than one block of channels, such as a photograph, is plain."""
    x = x if x.rank == 4 and x.shape[1] < block_size() else _plain(x)
    return _blocked(fused_conv(x, _plain_weights(weights), bias, residual and _plain(residual), **attributes))


def _upsample(
    x: LazyTensor, *, scales: Sequence[int], mode: str = "nearest", coordinate_transformation_mode: str = "asymmetric"
) -> LazyTensor:
    factors = from_array(list(scales), F32)
    transform = coordinate_transformation_mode
    return resize(x, None, factors, opset=13, mode=mode, coordinate_transformation_mode=transform, nearest_mode="floor")


def _by_channel(op_type: str, function: Callable[..., LazyTensor]) -> None:
    @operator(op_type, domain=NCHWC)
    @with_attributes_of(function)
    def apply(x: LazyTensor, **attributes: Any) -> LazyTensor:
        return _blocked(function(_plain(x), **attributes))


_by_channel("MaxPool", largest_in_windows)
_by_channel("AveragePool", average_pool)
_by_channel("GlobalMaxPool", global_max_pool)
_by_channel("GlobalAveragePool", global_average_pool)
_by_channel("Upsample", _upsample)
