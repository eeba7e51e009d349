"""A weight as a recipe: a range of bytes, and the steps that pack it into the form that a kernel reads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (numpy then knows bfloat16 and the other narrow types by name)
import numpy as np

JOIN = "join"  # The one step that takes more than the array so far.


class Extent(NamedTuple):
    """A range of bytes in a named buffer."""

    buffer: str
    offset: int
    size: int


class PackStep(NamedTuple):
    """One of `STEPS`, with its arguments."""

    operation: str
    numbers: tuple[int, ...]
    dtype: str = ""


class Part(NamedTuple):
    """Another extent that is joined to a weight, after steps of its own."""

    extent: Extent
    steps: tuple[PackStep, ...]


@dataclass(frozen=True)
class Weight:
    """Constant data, by reference. Its methods mirror numpy's, but only record what to do.

    Equal recipes give equal bytes, so plans share one copy on the device, and a stored executable packs its weights
    again without the compiler.
    """

    extent: Extent
    steps: tuple[PackStep, ...]
    shape: tuple[int, ...]
    dtype: str
    parts: tuple[Part, ...] = ()  # What its one `join` step appends.
    data: np.ndarray | None = field(default=None, compare=False, repr=False)  # Bytes that the compiler computed.

    @staticmethod
    def of_bytes(extent: Extent, data: np.ndarray | None = None) -> Weight:
        return Weight(extent, (), (extent.size,), "uint8", data=data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def _then(self, operation: str, numbers: Sequence[int], shape: Sequence[int], dtype: str = "") -> Weight:
        step = PackStep(operation, tuple(map(int, numbers)), dtype)
        steps, sizes = (*self.steps, step), tuple(map(int, shape))
        return Weight(self.extent, steps, sizes, dtype or self.dtype, self.parts, self.data)

    def reshape(self, shape: Sequence[Any]) -> Weight:
        sizes = tuple(map(int, shape))
        assert math.prod(sizes) == self.size, f"cannot reshape {self.shape} to {sizes}"
        return self if sizes == self.shape else self._then("reshape", sizes, sizes)

    def canonical(self) -> Weight:
        """A recipe for the same bytes. It is one and the same for all reshapes of an extent, as tied weights are."""
        if any(step.operation not in ("reshape", "view") for step in self.steps):
            return self
        return Weight.of_bytes(self.extent, self.data).view(self.dtype)

    def transpose(self, axes: Sequence[int]) -> Weight:
        return self._then("transpose", axes, [self.shape[axis] for axis in axes])

    def joined(self, others: Sequence[Weight], axis: int) -> Weight:
        """This weight and the others, one after another along an axis. The others must lie in the model's buffers."""
        assert not self.parts and not any(each.parts or each.data is not None for each in others)
        shape = list(self.shape)
        shape[axis] += sum(each.shape[axis] for each in others)
        return replace(self._then(JOIN, [axis], shape), parts=tuple(Part(each.extent, each.steps) for each in others))

    def resized(self, shape: Sequence[Any]) -> Weight:
        """Each axis cut to its new size, or padded to it with zeros."""
        sizes = tuple(map(int, shape))
        return self if sizes == self.shape else self._then("resize", sizes, sizes)

    def strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0) -> Weight:
        """A view of the row-major elements. Strides and offset count elements."""
        sizes, steps = list(map(int, shape)), list(map(int, strides))
        is_dense = all(size == 1 or steps[axis] == math.prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes))
        if is_dense and math.prod(sizes) == self.size:
            return self.reshape(sizes)
        return self._then("strided", [offset, *sizes, *steps], sizes)

    def astype(self, dtype: Any) -> Weight:
        name = _name_of(np.dtype(dtype))
        return self if name == self.dtype else self._then("astype", (), self.shape, name)

    def view(self, dtype: Any) -> Weight:
        """The same bytes as another type, which changes the last axis."""
        new = np.dtype(dtype)
        last = self.shape[-1] * np.dtype(self.dtype).itemsize // new.itemsize
        name = _name_of(new)
        return self if name == self.dtype else self._then("view", (), (*self.shape[:-1], last), name)

    def unpacked(self, bits: int) -> Weight:
        """Each byte split into its fields of `bits`, lowest first, which lengthens the last axis."""
        return self._then("unpack", [bits], (*self.shape[:-1], self.shape[-1] * (8 // bits)), "uint8")

    def packed(self, bits: int) -> Weight:
        """The inverse of `unpacked`: the low `bits` of neighbouring bytes, joined."""
        return self._then("pack", [bits], (*self.shape[:-1], self.shape[-1] // (8 // bits)), "uint8")

    def signed(self) -> Weight:
        """Bytes as int8. Unsigned ones lose 128."""
        return self if self.dtype == "int8" else self._then("signed", (), self.shape, "int8")

    def summed(self) -> Weight:
        """The int32 sums along the last axis, which is dropped."""
        return self._then("sum", (), self.shape[:-1], "int32")

    def build(self, source: np.ndarray, sources_of_parts: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Follow the steps, from the bytes of the extents. The result may be a strided view."""
        parts = [_follow(part.steps, data) for part, data in zip(self.parts, sources_of_parts, strict=True)]
        array = _follow(self.steps, source, parts)
        if (array.shape, array.dtype.name) != (self.shape, self.dtype):
            raise ValueError("a weight's steps do not give its shape and type")
        return array


def _follow(steps: Sequence[PackStep], array: np.ndarray, parts: Sequence[np.ndarray] = ()) -> np.ndarray:
    for operation, numbers, dtype in steps:
        if operation == JOIN:
            array = np.concatenate([array, *parts], numbers[0])
        else:
            array = STEPS[operation](array, numbers, dtype)
    return array


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # numpy works it out anew each time, slowly.


def _strided(array: np.ndarray, numbers: tuple[int, ...], _: str) -> np.ndarray:
    rank, item = len(numbers) // 2, array.itemsize
    strides = [stride * item for stride in numbers[1 + rank :]]
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return np.ndarray(numbers[1 : 1 + rank], array.dtype, flat, numbers[0] * item, strides)  # It checks the bounds.


def _transpose(array: np.ndarray, axes: tuple[int, ...], _: str) -> np.ndarray:
    """numpy copies short axes slowly. Where many slabs are shuffled alike, one table of indices serves them all."""
    view = array.transpose(axes)
    if not (array.ndim > 4 and axes[0] == 0 and len(array) >= 8 and view.shape[-1] < 8 and array.flags.c_contiguous):
        return view
    indices = np.arange(array[0].size).reshape(1, *array.shape[1:]).transpose(axes).ravel()
    # With a mode, `take` skips its checks of the indices.
    return array.reshape(len(array), len(indices)).take(indices, axis=1, mode="wrap").reshape(view.shape)


def _resize(array: np.ndarray, shape: tuple[int, ...], _: str) -> np.ndarray:
    common = tuple(slice(min(pair)) for pair in zip(shape, array.shape, strict=True))
    if array[common].shape == shape:
        return array[common]
    padded = np.zeros(shape, array.dtype)
    padded[common] = array[common]
    return padded


def _astype(array: np.ndarray, _: tuple[int, ...], dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _unpack(array: np.ndarray, numbers: tuple[int, ...], _: str) -> np.ndarray:
    (bits,) = numbers
    fields = [array.view(np.uint8) >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*array.shape[:-1], -1)


def _pack(array: np.ndarray, numbers: tuple[int, ...], _: str) -> np.ndarray:
    (bits,) = numbers
    fields = array.view(np.uint8) & (1 << bits) - 1
    return sum((fields[..., n :: 8 // bits] << n * bits for n in range(1, 8 // bits)), fields[..., :: 8 // bits])


STEPS: dict[str, Callable[[np.ndarray, tuple[int, ...], str], np.ndarray]] = {
    "reshape": lambda array, shape, _: array.reshape(shape),
    "transpose": _transpose,
    "view": lambda array, _, dtype: np.ascontiguousarray(array).view(dtype),
    "strided": _strided,
    "resize": _resize,
    "astype": _astype,
    "unpack": _unpack,
    "pack": _pack,
    "signed": lambda array, *_: (array.view(np.uint8) ^ 0x80).view(np.int8),
    "sum": lambda array, *_: np.asarray(array.sum(-1, np.int32)),
}
