"""Arrays that are known on the host while planning: constants, and arithmetic on sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .symbols import is_symbolic


class Known:
    """An array and its element type. One that holds symbolic sizes has the dtype `object`."""

    __slots__ = ("_on_read", "dtype", "unread")

    def __init__(self, array: np.ndarray, dtype: np.dtype[Any], on_read: Callable[[], Any] | None = None) -> None:
        """`on_read` is told when the values are used, since an executable then depends on them."""
        self.unread = array  # Only for its shape and its address.
        self.dtype = dtype
        self._on_read = on_read

    @staticmethod
    def of(items: Any, dtype: Any) -> Known:
        array, dtype = np.asarray(items), np.dtype(dtype)
        symbolic = array.dtype == object and any(map(is_symbolic, array.flat))
        return Known(array if symbolic else array.astype(dtype, copy=False), dtype)

    @property
    def array(self) -> np.ndarray:
        if self._on_read:
            self._on_read()
        return self.unread

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unread.shape

    @property
    def size(self) -> int:
        return self.unread.size

    @property
    def is_symbolic(self) -> bool:
        return self.unread.dtype != self.dtype

    @property
    def items(self) -> list[Any]:
        return self.array.ravel().tolist()

    @property
    def ints(self) -> list[int]:
        return [int(item) for item in self.items]
