"""The probe: it tries a driver's cooperative matrices before any kernel counts on them.

Vulkan does not say which lane holds which element, and some drivers list matrices that do not work.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from operator import or_

from anygpu.device.interface import Command, Copy, Device, DeviceInfo, Range
from anygpu_graph.errors import Error, reported_as
from anygpu_shaders.ir.architectures import MatrixInstruction, Use
from anygpu_shaders.ir.tree import Builder, Op, Region, building
from anygpu_shaders.language import (
    I8,
    I8X2,
    I32,
    Index,
    Memory,
    Value,
    Variable,
    constant,
    cooperative,
    loop,
    thread_id,
)
from anygpu_shaders.language.conversions import unpack

from .emit import emit

TOLERANCE = 1  # Sums reach a million, and some matrix units round them. A misplaced element changes them by far more.

# By description, not by device: one that the probe lost is opened again, and must not be lost again.
_found: dict[tuple[DeviceInfo, MatrixInstruction], MatrixInstruction | None] = {}


def probe(device: Device) -> MatrixInstruction | None:
    """The device's matrix instruction, with only the lane maps that hold. None if it does not work."""
    return _probe(device, device.capabilities.matrix)


def probe_integers(device: Device) -> MatrixInstruction | None:
    """The one for bytes, if it works and all its lane maps hold."""
    matrix = device.capabilities.integer_matrix
    return matrix if _probe(device, matrix) == matrix else None


def _probe(device: Device, matrix: MatrixInstruction | None) -> MatrixInstruction | None:
    if matrix is None or device.capabilities.ptx:  # PTX specifies its lane maps.
        return matrix
    key = device.info, matrix
    if key not in _found:
        try:
            with reported_as(lambda: "trying them failed"):
                _found[key] = _verified(device, matrix)
        except Error as error:
            logging.getLogger("anygpu").warning("anygpu is not using the matrix units of %s: %s", key[0].name, error)
            _found[key] = None
    return _found[key]


def _verified(device: Device, matrix: MatrixInstruction) -> MatrixInstruction:
    multiplies, has_accumulators = _run(device, matrix, [_product_is_wrong, _accumulator_map_is_wrong])
    if not multiplies:
        raise Error("they give a wrong product")
    # If the accumulator is not as expected, this is other hardware, whose lanes may hold fewer elements of an operand.
    if not has_accumulators or "c" not in matrix.known:
        return dataclasses.replace(matrix, known=())
    operands = [use for use in matrix.known if use != "c"]
    checks = [functools.partial(_operand_map_is_wrong, use) for use in operands]
    holds = _run(device, matrix, checks) if checks else []
    return dataclasses.replace(matrix, known=(*(use for use, each in zip(operands, holds) if each), "c"))


def _run(device: Device, matrix: MatrixInstruction, checks: Sequence[Callable[[], Value]]) -> list[bool]:
    """Whether each check passes in all lanes of a subgroup. Verdicts start as failures, in case it never runs."""
    lanes = device.capabilities.subgroup_size
    with building(Builder("matrix_probe", lanes, device.capabilities)) as builder:
        cooperative.select(matrix)
        failures = Memory(I32, [Region("buffer")])
        for number, check in enumerate(checks):
            failures[thread_id() + number * lanes] = check().to(I32)
    program, _ = device.compile(emit(builder.finish(), device.info.api), None)
    size = 4 * lanes * len(checks)
    before, after = device.allocate_pinned(size), device.allocate_pinned(size)
    before.array[:] = 1
    after.array[:] = 0
    verdicts = Range(device.allocate(size), 0, size)
    recording = device.record([Command(program, [verdicts], (1, 1), True)])
    device.wait(device.submit([Copy(verdicts, before)], recording, downloads=[Copy(verdicts, after)]))
    return [not each.any() for each in after.array[:size].reshape(len(checks), -1)]


def _element(use: Use, line: Index, place: Index) -> Value:
    """Scattered whole numbers that float16 holds exactly, or pairs of such bytes."""
    number, type = line * 16 + place, cooperative.element_type(use)
    low, high = (number * number % prime for prime in ((251, 239) if use == "a" else (241, 233)))
    return (low + high * 256 if type is I8X2 else low).to(type)


def _term(a: Value, b: Value) -> Value:
    if a.type.is_float:
        return a * b
    low, high = (unpack([a], Index((), n), I8) * unpack([b], Index((), n), I8) for n in (0, 1))
    return low + high


def _elements(use: Use) -> list[Value]:
    return [_element(use, line, place) for line, place in cooperative.positions(use)]


def _expected() -> list[Value]:
    places = cooperative.positions()
    sums = [Variable(constant(0, cooperative.element_type("c"))) for _ in places]
    for k in loop(cooperative.instruction().k):
        for total, (row, column) in zip(sums, places):
            total.value += _term(_element("a", row, k), _element("b", column, k))
    return [total.value for total in sums]


def _product(in_lanes: Use | None = None) -> Op:
    """Operands come through shared memory, whose layout is specified, except for one that is being tried."""

    def operand(use: Use) -> Op:
        make = cooperative.matrix_in_lanes if use == in_lanes else cooperative.matrix_through_memory
        return make(use, _elements(use))

    return cooperative.mma(operand("a"), operand("b"), cooperative.zero())


def _differs(found: Sequence[Value]) -> Value:
    return functools.reduce(or_, (~(abs(ours - right) < TOLERANCE) for ours, right in zip(found, _expected())))


def _product_is_wrong() -> Value:
    return _differs(cooperative.elements_through_memory(_product()))


def _accumulator_map_is_wrong() -> Value:
    numbered = [(line * 16 + place).to(cooperative.element_type("c")) for line, place in cooperative.positions()]
    read = cooperative.elements_in_lanes(cooperative.matrix_through_memory("c", numbered))
    written = cooperative.elements_through_memory(cooperative.matrix_in_lanes("c", numbered))
    return functools.reduce(or_, (ours != right for ours, right in zip(read + written, numbered * 2)))


def _operand_map_is_wrong(use: Use) -> Value:
    """An operand's elements cannot be read on every device, but a product shows where they went."""
    return _differs(cooperative.elements_in_lanes(_product(in_lanes=use)))
