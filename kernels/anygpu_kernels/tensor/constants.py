"""Tensors whose values are known while planning."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from anygpu_graph.errors import Unsupported
from anygpu_graph.passes.folding import Known
from anygpu_graph.symbolic.sizes import Size, derive, is_symbolic, key_of
from anygpu_kernels.context import context
from anygpu_shaders.ir.types import U32
from anygpu_shaders.language import F32, SCALARS, Index, Scalar, Value, as_index, cast, constant, ravel, where
from anygpu_shaders.language.conversions import unpack

from .layout import Layout
from .lazy import LazyTensor, Width, computed
from .storage import Storage, Weight

LARGEST_HALF = 65_504


def scalar_type(dtype: Any) -> Scalar:
    """The kernel type for a numpy dtype."""
    if np.dtype(dtype) not in SCALARS:
        raise Unsupported(f"tensors of type {'string' if np.dtype(dtype).kind in 'OSU' else dtype} have no kernels")
    return SCALARS[np.dtype(dtype)]


def from_known(known: Known, weight: Weight | None = None) -> LazyTensor:
    array, dtype = known.array, scalar_type(known.dtype)
    if known.is_symbolic or array.size == 1:
        items = known.items

        def element(*indices: Index) -> Value:
            position, value = ravel(indices, array.shape), number(items[0], dtype)
            for place, item in enumerate(items[1:], 1):
                value = where(position == place, number(item, dtype), value)
            return value

        tensor = computed(array.shape, dtype, element, cost=len(items) - 1)
    else:
        tensor = LazyTensor(
            dtype, Layout.dense(array.shape), Storage(dtype, array.size, weight or Weight(lambda: array))
        )
    tensor.known, tensor.is_constant = lambda: known, True
    # Masks are small; scanning every large weight would only slow planning.
    if context().halves and dtype is F32 and not known.is_symbolic and 0 < array.size <= 1 << 22:
        tensor.width = Width.WHOLE if max(array.max(), -array.min()) > LARGEST_HALF else Width.EITHER
    return tensor


def from_array(array: Any, dtype: Scalar | None = None) -> LazyTensor:
    """A constant, from an array, a number, or a list that may hold sizes."""
    return from_known(Known.of(array, np.asarray(array).dtype if dtype is None else dtype.numpy))


def _word(item: Any, dtype: Any, position: int) -> int:
    return int(np.array([item], dtype).view(np.int32)[position])


def number(item: Any, dtype: Scalar) -> Value:
    """A Python number or a symbolic one, inside a kernel."""
    if not is_symbolic(item):
        return constant(item, dtype)
    if isinstance(item, Size) and -(2**31) < item < 2**31:
        return cast(as_index(item), dtype)
    type = dtype.register
    words = [as_index(derive(_word, item, type.numpy, i)).to(U32) for i in range(type.bits // 32)]
    return unpack(words, Index(), type)


def packed(
    tensor: LazyTensor, key: Hashable, shape: Sequence[int], type: Scalar, pack: Callable[[np.ndarray], np.ndarray]
) -> LazyTensor:
    """A constant rearranged by `pack` and kept as `type`. It is computed once for all of a session's plans."""
    load, layout, weight = tensor.loader(), tensor.layout, tensor.storage and tensor.storage.weight
    assert weight
    key = (key, type, key_of((*layout.shape, *layout.strides, layout.offset)))
    form = weight.form(key, lambda: np.ascontiguousarray(pack(load()), type.numpy))
    dtype = tensor.dtype if type.register is tensor.dtype.register else type
    return LazyTensor(dtype, Layout.dense(tuple(shape)), Storage(type, int(np.prod(shape)), form), width=tensor.width)
