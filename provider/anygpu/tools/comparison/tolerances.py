"""How far an output is from its reference, and how far it may be."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.nodes import subgraphs_of, values_read

# From the finest arithmetic to the coarsest. An output gets the tolerance of the coarsest on its way.
TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1, "quantised": 1.5e-1}
GRADES = {ir.DataType.FLOAT: "float32", ir.DataType.FLOAT16: "float16", ir.DataType.BFLOAT16: "bfloat16"}
QUANTISERS = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QAttention", "QGemm")
OUTLIER = 16  # Times the median magnitude. Normally distributed values stay below it.
SAMPLE = 1 << 16


@dataclass(frozen=True)
class Tolerance:
    bound: float
    basis: str  # A key of TOLERANCES, or "given".


@dataclass(frozen=True)
class Distance:
    error: float  # Infinite if a shape, a type, an integer, a NaN or an infinity differs.
    problem: str = ""  # Says what is wrong, if the error is above the tolerance.


def check_tolerance(given: Any) -> None:
    if given is not None and not (isinstance(given, (int, float, np.floating)) and 0 <= given < math.inf):
        raise Error(f"the tolerance must be a finite number, zero or more, not {given!r}")


def tolerances_of(model: ir.Model, precision: str, given: float | None) -> dict[str, Tolerance]:
    """The tolerance of each value that a node computes, and of each output."""
    graph = model.graph
    grades: dict[ir.Value, set[str]] = {value: set() for value in graph.inputs if value.const_value is None}
    for node in graph:
        if inherited := [grades[value] for value in values_read(node) if value in grades]:  # Constants are exact.
            grades |= dict.fromkeys(node.outputs, set(_grades_in(node, model)).union(*inherited))

    def tolerance(value: ir.Value) -> Tolerance:
        found = grades.get(value, set()) | {"float64" if value.dtype == ir.DataType.DOUBLE else "float32"}
        found |= {"float16"} if precision == "fp16" and "float32" in found else set()
        coarsest = max(found, key=list(TOLERANCES).index)
        return Tolerance(TOLERANCES[coarsest], coarsest) if given is None else Tolerance(given, "given")

    values = [*graph.outputs, *(value for node in graph for value in node.outputs)]
    return {str(value.name): tolerance(value) for value in values}


def _grades_in(node: ir.Node, model: ir.Model) -> Iterator[str]:
    if node.op_type.startswith(QUANTISERS):
        yield "quantised"
    is_cast = node.op_type == "Cast"  # Widening is exact, so only the type that it makes counts.
    types = [value.dtype for value in (*node.outputs, *(() if is_cast else node.inputs)) if value]
    if is_cast and not node.attributes["to"].is_ref():
        types.append(node.attributes["to"].value)
    yield from (GRADES[each] for each in types if each in GRADES)
    for body in (*subgraphs_of(node), model.functions.get(node.op_identifier(), ())):
        for inner in body:
            yield from _grades_in(inner, model)


def is_float(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def element_errors(found: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Each difference, over the larger of the expected element's magnitude and the output's scale."""
    if not is_float(expected):
        return np.where(found == expected, 0, np.inf)
    with np.errstate(all="ignore"):
        wide = np.float64 if expected.dtype == np.float64 else np.float32
        found, expected = found.astype(wide, copy=False), expected.astype(wide, copy=False)
        magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0)
        errors = np.abs(found - expected) / np.maximum(magnitudes, _scale(magnitudes, tolerance))
    equal = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(equal, 0, np.where(np.isnan(errors), np.inf, errors))


def _scale(magnitudes: np.ndarray, tolerance: Tolerance) -> float:
    """The largest magnitude. By default outliers do not count, or a mask's -1e9 would excuse every error."""
    largest = float(magnitudes.max(initial=0))
    if largest <= 1 or tolerance.basis == "given":
        return largest or 1
    flat = magnitudes.ravel()
    distinct = np.unique(flat if flat.size <= SAMPLE else np.random.default_rng(0).choice(flat, SAMPLE))
    return min(largest, max(1, OUTLIER * float(distinct[(len(distinct) - 1) // 2])))


def distance(found: Any, expected: Any, tolerance: Tolerance) -> Distance:
    """Compare arrays, or the lists and dictionaries that stand for ONNX's sequences and maps."""
    if isinstance(expected, dict) and isinstance(found, dict) and found.keys() == expected.keys():
        found, expected = np.array([found[key] for key in expected]), np.array(list(expected.values()))
    if isinstance(expected, list) and isinstance(found, list):
        if len(found) != len(expected):
            return Distance(math.inf, f"it has {len(found)} items, and should have {len(expected)}")
        each = [distance(ours, theirs, tolerance) for ours, theirs in zip(found, expected)]
        return max(each, key=lambda one: one.error, default=Distance(0))
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return Distance(math.inf, f"its shape is {list(found.shape)}, and should be {list(expected.shape)}")
    if found.dtype != expected.dtype and not {found.dtype.kind, expected.dtype.kind} <= set("OU"):
        return Distance(math.inf, f"its type is {found.dtype}, and should be {expected.dtype}")
    errors = element_errors(found, expected, tolerance)
    error = float(errors.max(initial=0))
    if error <= tolerance.bound:
        return Distance(error)
    worst = np.unravel_index(errors.argmax(), errors.shape)
    count = f"{np.count_nonzero(errors > tolerance.bound):,} of {errors.size:,} elements differ"
    return Distance(
        error, f"{count}; at {list(map(int, worst))} it is {found[worst]!s}, and should be {expected[worst]!s}"
    )
