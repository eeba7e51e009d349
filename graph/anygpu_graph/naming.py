"""How messages name operators and nodes. The runtime uses it too, so it needs no graph."""

from __future__ import annotations


def operator_name(domain: str, op_type: str) -> str:
    """The operator with its domain, as in com.microsoft.Attention. Those of ONNX's own domain have no prefix."""
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def node_text(domain: str, op_type: str, name: str) -> str:
    return f"{operator_name(domain, op_type)} node {name!r}"
