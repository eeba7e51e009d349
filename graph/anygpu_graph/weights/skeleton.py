"""A model file without the bytes of its large tensors, which become external data that lies in the file itself.

Protobuf would copy each weight twice, and not say where it was. An executable needs that place, to refer to it. This
reads the wire format itself, so that a warm start can find its cache key without importing onnx.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

EMBEDDED = "<the model file>"  # The buffer that holds the weights which are not external.
SMALLEST_STRIPPED = 1024  # Bytes.
SAMPLE_BYTES = 64
VARINT, DELIMITED = 0, 2
FIXED_SIZES = {1: 8, 5: 4}  # By wire type.

# From onnx.proto. For each message, the numbers of the fields that lead to tensors, and their messages.
PATHS: dict[str, dict[int, str]] = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
DATA_TYPE, FLOAT_DATA, RAW_DATA, EXTERNAL_DATA, DATA_LOCATION = 2, 4, 9, 13, 14  # A tensor's fields.
FLOAT, EXTERNAL = 1, 1


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    content: int  # Where it starts, after the tag and any length.
    end: int


class Skeleton:
    def __init__(self, data: np.ndarray) -> None:
        self._data = data.data
        self.samples: list[bytes] = []  # The start of each weight, which tells models of one structure apart.
        try:
            self.proto = self._stripped(0, data.size, "model")
        except (IndexError, KeyError, RecursionError):  # Protobuf will say what is wrong.
            self.proto = data.tobytes()
        del self._data  # The weights may leave memory, and this stays.

    def _stripped(self, start: int, end: int, message: str) -> bytes:
        if message == "tensor":
            return self._stripped_tensor(start, end)
        parts: list[bytes | memoryview] = []
        for field in _fields(self._data, start, end):
            if field.end - field.content >= SMALLEST_STRIPPED and field.number in PATHS[message]:
                content = self._stripped(field.content, field.end, PATHS[message][field.number])
                parts += [self._data[start : field.start], _delimited(field.number, content)]
                start = field.end
        return b"".join([*parts, self._data[start:end]])

    def _stripped_tensor(self, start: int, end: int) -> bytes:
        data = self._data
        fields = list(_fields(data, start, end))
        numbers = {field.number: data[field.content] for field in fields if field.wire_type == VARINT}
        payloads = [field for field in fields if field.number in (RAW_DATA, FLOAT_DATA, EXTERNAL_DATA)]
        if len(payloads) != 1 or numbers.get(DATA_LOCATION):
            return bytes(data[start:end])
        ((number, _, first, offset, last),) = payloads
        is_raw = number == RAW_DATA or (number == FLOAT_DATA and numbers.get(DATA_TYPE) == FLOAT)  # Packed floats are.
        if not is_raw or last - offset < SMALLEST_STRIPPED:
            return bytes(data[start:end])
        self.samples.append(bytes(data[offset : offset + SAMPLE_BYTES]))
        entries = (b"location", EMBEDDED), (b"offset", offset), (b"length", last - offset)
        reference = [_delimited(1, key) + _delimited(2, str(value).encode()) for key, value in entries]
        reference = [_delimited(EXTERNAL_DATA, entry) for entry in reference]
        return b"".join([data[start:first], data[last:end], *reference, bytes([DATA_LOCATION << 3, EXTERNAL])])


def _delimited(number: int, content: bytes) -> bytes:
    return _encoded(number << 3 | DELIMITED) + _encoded(len(content)) + content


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
    if data[position] < 0x80:
        return data[position], position + 1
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
