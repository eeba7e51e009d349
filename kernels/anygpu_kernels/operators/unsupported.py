"""Refusing the parts of an operator that have no kernel, so that they fall back and are never ignored."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir

MICROSOFT = "com.microsoft"


def beyond(
    inputs: int, outputs: int = 1, without: Collection[int] = (), **allowed: Collection[Any]
) -> Callable[[ir.Node], str | None]:
    """Refuse a node with more inputs or outputs than this, an input in `without`, or an attribute's other values."""

    def unsupported_reason(node: ir.Node) -> str | None:
        for position, value in enumerate(node.inputs):
            if value is not None and (position >= inputs or position in without):
                return f"its input {position} is not supported"
        for position, value in enumerate(node.outputs):
            if value.name and position >= outputs:
                return f"its output {position} is not supported"
        for name, attribute in node.attributes.items():
            if name in allowed and attribute.value not in allowed[name]:
                return f"{name}={attribute.value!r} is not supported"
        return None

    return unsupported_reason
