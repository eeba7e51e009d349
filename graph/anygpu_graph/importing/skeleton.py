"""A model file without the bytes of its large tensors, which become external data that lies in the file itself.

Protobuf would copy each weight twice, and not say where it was. An executable needs that place, to refer to it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx

from anygpu_graph.weights.model_file import EMBEDDED

SMALLEST_STRIPPED = 1024  # Bytes.
VARINT, DELIMITED = 0, 2
FIXED_SIZES = {1: 8, 5: 4}  # By wire type.

Tensor = onnx.TensorProto
# For each message, the numbers of the fields that lead to tensors, and their messages.
PATHS: dict[str, dict[int, str]] = {
    "model": {onnx.ModelProto.GRAPH_FIELD_NUMBER: "graph"},
    "graph": {onnx.GraphProto.NODE_FIELD_NUMBER: "node", onnx.GraphProto.INITIALIZER_FIELD_NUMBER: "tensor"},
    "node": {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: "attribute"},
    "attribute": {onnx.AttributeProto.T_FIELD_NUMBER: "tensor", onnx.AttributeProto.G_FIELD_NUMBER: "graph"},
}


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    content: int  # Where it starts, after the tag and any length.
    end: int


def skeleton_of(data: np.ndarray) -> bytes:
    try:
        return _stripped(data.data, 0, data.size, "model")
    except (IndexError, KeyError, RecursionError):  # Protobuf will say what is wrong.
        return data.tobytes()


def _stripped(data: memoryview, start: int, end: int, message: str) -> bytes:
    if message == "tensor":
        return _stripped_tensor(data, start, end)
    parts: list[bytes | memoryview] = []
    for field in _fields(data, start, end):
        inner = PATHS[message].get(field.number)
        if inner and field.end - field.content >= SMALLEST_STRIPPED:
            content = _stripped(data, field.content, field.end, inner)
            parts += [
                data[start : field.start],
                _encoded(field.number << 3 | DELIMITED),
                _encoded(len(content)),
                content,
            ]
            start = field.end
    return b"".join([*parts, data[start:end]])


def _stripped_tensor(data: memoryview, start: int, end: int) -> bytes:
    fields = list(_fields(data, start, end))
    numbers = {field.number: data[field.content] for field in fields if field.wire_type == VARINT}
    is_float = numbers.get(Tensor.DATA_TYPE_FIELD_NUMBER) == Tensor.FLOAT  # Packed floats are raw data too.
    kinds = Tensor.RAW_DATA_FIELD_NUMBER, Tensor.FLOAT_DATA_FIELD_NUMBER, Tensor.EXTERNAL_DATA_FIELD_NUMBER
    payloads = [field for field in fields if field.number in kinds]
    if len(payloads) != 1 or numbers.get(Tensor.DATA_LOCATION_FIELD_NUMBER):
        return bytes(data[start:end])
    (payload,) = payloads
    if payload.number not in kinds[: 2 if is_float else 1] or payload.end - payload.content < SMALLEST_STRIPPED:
        return bytes(data[start:end])
    reference = Tensor(data_location=Tensor.EXTERNAL)
    for key, value in ("location", EMBEDDED), ("offset", payload.content), ("length", payload.end - payload.content):
        reference.external_data.add(key=key, value=str(value))
    return b"".join([data[start : payload.start], data[payload.end : end], reference.SerializeToString()])


def _fields(data: memoryview, position: int, end: int) -> Iterator[Field]:
    while position < end:
        tag, content = _varint(data, position)
        if tag & 7 == DELIMITED:
            size, content = _varint(data, content)
        elif tag & 7 == VARINT:
            size = _varint(data, content)[1] - content
        else:
            size = FIXED_SIZES[tag & 7]
        if content + size > end:
            raise IndexError("the field is cut short")
        yield Field(tag >> 3, tag & 7, position, content, content + size)
        position = content + size


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise IndexError("the number is too long")


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
