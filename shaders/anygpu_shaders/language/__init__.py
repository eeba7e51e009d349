"""A small kernel language. Running a Python function builds a statement tree, which an emitter prints."""

from anygpu_shaders.ir.types import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I8X2,
    I8X4,
    I16,
    I32,
    I64,
    SCALARS,
    U8,
    U16,
    U32,
    U64,
    Capabilities,
    Scalar,
)

from .collectives import combine_across
from .control import Array, Variable, active, barrier, break_if, loop, masked, paced, thread_id, when, workgroup_id
from .conversions import cast
from .index import Index, as_index, ravel, unravel
from .memory import Memory, shared
from .values import Value, as_value, constant, fma, where

__all__ = [
    "BF16",
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I8",
    "I8X2",
    "I8X4",
    "I16",
    "I32",
    "I64",
    "SCALARS",
    "U8",
    "U16",
    "U32",
    "U64",
    "Array",
    "Capabilities",
    "Index",
    "Memory",
    "Scalar",
    "Value",
    "Variable",
    "active",
    "as_index",
    "as_value",
    "barrier",
    "break_if",
    "cast",
    "combine_across",
    "constant",
    "fma",
    "loop",
    "masked",
    "paced",
    "ravel",
    "shared",
    "thread_id",
    "unravel",
    "when",
    "where",
    "workgroup_id",
]  # fmt: skip
