"""Scalar constants that reach a kernel with its sizes, and not in its code.

Each layer of a quantised model has scales of its own. As literals, they would give each layer its own kernel.
"""

from __future__ import annotations

import numpy as np

from anygpu_shaders.language import Value

from .access import Uniform, current_kernel
from .constants import constant_array
from .lazy import LazyTensor, computed

COMMON_INTEGERS = (-128, 0, 128)  # Layers share these zero points, and as literals they save work.


def as_uniform(x: LazyTensor) -> LazyTensor:
    """The same tensor. If it is one constant number, its value is now no part of a kernel."""
    type = x.dtype.register
    array = constant_array(x) if type.bits == 32 and x.count == 1 else None
    if array is None or (type.is_integer and array.item() in COMMON_INTEGERS):
        return x
    word = Uniform(array.astype(type.numpy).view(np.int32).item())

    def element(*_: object) -> Value:
        return current_kernel().uniform(word).bitcast(type)

    result = computed(x.shape, x.dtype, element, cost=0, width=x.width)
    result.known = x.known
    return result
