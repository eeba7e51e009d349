"""Plain data to bytes and back: JSON, followed by the binary fields that it points into.

The reader is driven by the types' annotations. It builds those types and no others, and checks each item and offset.
Records are lists, so the members of a union must differ in length or have a `Literal` field.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Callable[[Any, memoryview], Any]

LENGTH_BYTES = 8
ATOMS = (int, float, str, bool, type(None))


class Malformed(ValueError):
    """The bytes are not a sound entry of this type."""


def encode(item: Any) -> bytes:
    binary = bytearray()

    def plain(item: Any) -> Any:
        """JSON writes tuples, named or not, as lists, and asks here about everything else."""
        if isinstance(item, bytes):
            binary.extend(item)
            return len(binary) - len(item), len(item)
        return [getattr(item, name) for name in _fields(type(item))]  # type: ignore[arg-type]

    text = json.dumps(item, default=plain, separators=(",", ":")).encode()
    return len(text).to_bytes(LENGTH_BYTES, "little") + text + binary


def decode(kind: type[T], data: bytes) -> T:
    end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
    if end > len(data):
        raise Malformed("the entry is cut short")
    try:
        return _reader(kind)(json.loads(data[LENGTH_BYTES:end]), memoryview(data)[end:])  # type: ignore[arg-type]
    except (ValueError, RecursionError) as error:
        raise Malformed(str(error)) from None


@functools.cache
def _fields(kind: Any) -> list[str]:
    """A field that takes no part in comparison is no part of the data."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.compare]
    return list(kind._fields)


def _list(item: Any, length: int | None = None) -> list[Any]:
    if type(item) is not list or length not in (None, len(item)):
        raise Malformed("a list is missing, or has the wrong length")
    return item


@functools.cache
def _reader(kind: Any) -> Reader:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is bytes:
        return _read_bytes
    if kind in ATOMS or origin in (types.UnionType, typing.Union):
        return _union_reader(arguments or (kind,))
    if origin is typing.Literal:
        return functools.partial(_read_tag, arguments[0])
    if origin is dict:
        return _dict_reader(_reader(arguments[1]))
    if origin is tuple and arguments[-1] is Ellipsis:
        return _sequence_reader(arguments[0])
    if origin is tuple:
        return _record_reader(lambda *items: items, arguments)
    hints = typing.get_type_hints(kind)
    return _record_reader(kind, [hints[name] for name in _fields(kind)])


def _read_bytes(item: Any, binary: memoryview) -> bytes:
    offset, size = _list(item, 2)
    if type(offset) is not int or type(size) is not int or not 0 <= offset <= offset + size <= len(binary):
        raise Malformed("binary data lies outside the entry")
    return bytes(binary[offset : offset + size])


def _read_tag(tag: str, item: Any, binary: memoryview) -> str:
    if item != tag:
        raise Malformed(f"a {tag} is missing")
    return tag


def _union_reader(kinds: tuple[Any, ...]) -> Reader:
    atoms = {kind for kind in kinds if kind in ATOMS}
    others = [_reader(kind) for kind in kinds if kind not in ATOMS]

    def read(item: Any, binary: memoryview) -> Any:
        if type(item) in atoms:
            return item
        for other in others:
            try:
                return other(item, binary)
            except Malformed:
                continue
        raise Malformed("an item has the wrong type")

    return read


def _dict_reader(read_value: Reader) -> Reader:
    def read(item: Any, binary: memoryview) -> dict[int, Any]:
        if type(item) is not dict:
            raise Malformed("a table is missing")
        return {int(key): read_value(value, binary) for key, value in item.items()}

    return read


def _sequence_reader(kind: Any) -> Reader:
    read_item = _reader(kind)

    def read(items: Any, binary: memoryview) -> tuple[Any, ...]:
        if set(map(type, _list(items))) <= {kind}:  # Atoms, which is most of an entry.
            return tuple(items)
        return tuple([read_item(item, binary) for item in items])

    return read


def _record_reader(make: Callable[..., Any], kinds: Any) -> Reader:
    readers, kinds = list(map(_reader, kinds)), list(kinds)

    def read(items: Any, binary: memoryview) -> Any:
        if list(map(type, _list(items, len(readers)))) == kinds:  # Atoms again.
            return make(*items)
        return make(*[read_item(item, binary) for read_item, item in zip(readers, items)])

    return read
