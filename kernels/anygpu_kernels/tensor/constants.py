"""Tensors whose values are known while planning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from anygpu_graph.errors import Unsupported
from anygpu_graph.symbolic.functions import word_of
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.sizes import Size, derive, is_symbolic
from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.context import context
from anygpu_shaders.ir.types import U32
from anygpu_shaders.language import BOOL, F32, SCALARS, Index, Scalar, Value, as_index, cast, constant, ravel, where
from anygpu_shaders.language.conversions import unpack

from .layout import Layout
from .lazy import KnownValues, LazyTensor, Width, computed, view_of
from .storage import Storage, View

LARGEST_HALF = 65_504
LARGEST_SCANNED = 1 << 22  # Masks are small; scanning every large weight would only slow planning.


def scalar_type(dtype: Any) -> Scalar:
    """The kernel type for a numpy dtype."""
    found = SCALARS.get(np.dtype(dtype))
    if found is None:
        raise Unsupported(f"tensors of type {'string' if np.dtype(dtype).kind in 'OSU' else dtype} have no kernels")
    return found


def from_known(known: Known) -> LazyTensor:
    dtype, shape = scalar_type(known.dtype), known.shape
    if known.is_symbolic or known.size == 1:
        items = known.items

        def element(*indices: Index) -> Value:
            position, value = ravel(indices, shape), number(items[0], dtype)
            for place, item in enumerate(items[1:], 1):
                value = where(position == place, number(item, dtype), value)
            return value

        tensor = computed(shape, dtype, element, cost=len(items) - 1)
    elif dtype is BOOL and 0 < known.size <= LARGEST_SCANNED and known.array.all():
        # A mask that allows everything, as a broadcast scalar: what is combined with it then keeps its own extent.
        tensor = computed(shape, BOOL, lambda *_: constant(True, BOOL), cost=0)
        tensor.layout = Layout(tensor.shape, (0,) * len(shape))
    else:
        tensor = from_weight(context().buffers.weight_of(known.unread))
    tensor.known = KnownValues(lambda: known, is_constant=True)
    if context().halves and dtype is F32 and not known.is_symbolic and 0 < known.size <= LARGEST_SCANNED:
        tensor.width = Width.WHOLE if max(known.array.max(), -known.array.min()) > LARGEST_HALF else Width.EITHER
    return tensor


def from_weight(weight: Weight, dtype: Scalar | None = None, width: Width = Width.EITHER) -> LazyTensor:
    """A row-major tensor that holds the weight. `dtype` is what it stands for, if it is stored narrower."""
    type = scalar_type(weight.dtype)
    return view_of(
        View(Storage(type, weight.size, weight.canonical()), Layout.dense(weight.shape)), dtype or type, width
    )


def from_array(array: Any, dtype: Scalar | None = None) -> LazyTensor:
    """A constant, from an array, a number, or a list that may hold sizes."""
    return from_known(Known.of(array, np.asarray(array).dtype if dtype is None else dtype.numpy))


def constant_array(x: LazyTensor) -> np.ndarray | None:
    """A tensor's values, if they are the same in every run. The executable then depends on them."""
    return x.known().array if x.known and x.is_constant and not x.known().is_symbolic else x.array


def number(item: Any, dtype: Scalar) -> Value:
    """A Python number or a symbolic one, inside a kernel."""
    if not is_symbolic(item):
        return constant(item, dtype)
    if isinstance(item, Size) and -(2**31) < item < 2**31:
        return cast(as_index(item), dtype)
    type = dtype.register
    words = [as_index(derive(word_of, item, type.name, i)).to(U32) for i in range(type.bits // 32)]
    return unpack(words, Index(), type)


def packed(tensor: LazyTensor, pack: Callable[[Weight], Weight] = lambda weight: weight) -> LazyTensor:
    """A weight, rearranged by the recipe that `pack` writes, and row-major. All of a session's plans share it."""
    weight = pack(tensor.recipe)
    keeps_type = scalar_type(weight.dtype).register is tensor.dtype.register
    return from_weight(weight, tensor.dtype if keeps_type else None, tensor.width)
