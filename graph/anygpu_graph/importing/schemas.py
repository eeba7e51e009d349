"""onnxruntime's operator schemas, which cover its own domains and some operators that ONNX has dropped."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import onnx


@functools.cache
def _all_schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    schemas = defaultdict(list)
    for schema in get_all_operator_schema():
        schemas[schema.domain, schema.name].append(schema)
    return dict(schemas)


def onnxruntime_schema(domain: str, op_type: str, opset: int) -> Any:
    """The version that is in force in this opset, or None."""
    versions = [schema for schema in _all_schemas().get((domain, op_type), ()) if schema.since_version <= opset]
    return max(versions, key=lambda schema: schema.since_version, default=None)


def is_operator(domain: str, op_type: str, opset: int) -> bool:
    if onnx.defs.has(op_type, opset, domain):
        return True
    return domain in ("", "com.microsoft") and onnxruntime_schema(domain, op_type, opset) is not None


def newest_opset(domain: str) -> int | None:
    """The opset that onnxruntime assumes for a domain that a model uses and does not import. None if it is unknown."""
    versions = [schema.since_version for key, each in _all_schemas().items() if key[0] == domain for schema in each]
    if not versions:
        return None
    return max(versions) if domain else min(max(versions), onnx.defs.onnx_opset_version())
