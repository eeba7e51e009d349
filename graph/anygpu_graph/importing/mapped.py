"""An onnx-ir tensor whose data stays in one of the model's buffers."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu_graph.nodes import constant_of
from anygpu_graph.symbolic.known import Known
from anygpu_graph.weights.buffers import Buffers
from anygpu_graph.weights.recipe import Extent


class MappedTensor(ir._core.TensorBase, ir.TensorProtocol):
    """Every way to its values notes that they were inspected, so no pass can make an executable stale."""

    def __init__(self, buffers: Buffers, extent: Extent, dtype: ir.DataType, shape: ir.Shape, name: str | None) -> None:
        super().__init__(name)
        self.extent = extent
        self._buffers, self._dtype, self._shape = buffers, dtype, ir.Shape(shape, frozen=True)

    @property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return self._dtype

    @property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return self._shape

    @property
    def raw(self) -> np.ndarray:  # type: ignore[override]
        self._inspect()
        return self._buffers.bytes_of(self.extent)

    def _inspect(self) -> None:
        self._buffers.inspected.add(self.extent)

    def known(self) -> Known:
        """The array, which counts as inspected only once its values are used."""
        if self._dtype.bitwidth < 8:
            array = ir.PackedTensor(self.raw, self._dtype, shape=self._shape).numpy()
        else:
            array = self._buffers.bytes_of(self.extent).view(self._dtype.numpy()).reshape(self._shape.numpy())
        return Known(array, array.dtype, self._inspect)

    def as_bytes(self) -> MappedTensor:
        """The same data, as a vector of bytes."""
        return MappedTensor(self._buffers, self.extent, ir.DataType.UINT8, ir.Shape([self.extent.size]), None)

    def numpy(self) -> np.ndarray:
        return self.known().array

    def tobytes(self) -> bytes:
        return self.raw.tobytes()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


def known_of(value: ir.Value) -> Known:
    """A constant's array. If it lies in one of the model's buffers, nothing has inspected it yet."""
    if isinstance(value.const_value, MappedTensor):
        return value.const_value.known()
    array = constant_of(value)
    assert array is not None
    return Known(array, array.dtype)
