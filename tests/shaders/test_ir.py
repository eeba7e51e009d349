"""The kernel IR's verifier, which conftest.py runs on every kernel, and its text."""

import pytest

from anygpu_shaders.ir.opcodes import SPECS, Opcode
from anygpu_shaders.ir.text import format_kernel
from anygpu_shaders.ir.tree import Builder, Region, building, current
from anygpu_shaders.ir.verifier import MalformedKernel
from anygpu_shaders.language import F32, F64, I32, Array, Capabilities, Memory, Value, loop, postponed, thread_id, when


def kernel_of(body):
    source, target = (Memory(F32, [Region("buffer")]) for _ in range(2))
    with building(Builder("sample", 64, Capabilities())) as builder:
        body(source, target)
    return builder.finish()


def raw(code, type, *operands, attr=None):
    return Value(current().append(code, type, *(each.op for each in operands), attr=attr))


def escapes_a_branch(source, target):
    with when(thread_id() < 3):
        value = source[0]
    target[0] = value


def escapes_a_loop(source, target):
    for counter in loop(5):
        target[counter] = 1.0
    target[counter] = 2.0


def test_postponed_arithmetic_waits_unless_it_is_needed():
    def body(source, target):
        with postponed() as finish:
            waiting, needed = source[0] * 2, source[1] / 3
        for counter in loop(5):
            target[counter] = needed
        finish()
        target[5] = waiting

    watched = [Opcode.LOAD, Opcode.DIV, Opcode.LOOP, Opcode.MUL, Opcode.STORE]
    assert [op.code for op in kernel_of(body).body if op.code in watched] == watched


def test_every_opcode_has_a_spec():
    assert set(SPECS) == set(Opcode)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (escapes_a_branch, "not defined in an enclosing block"),
        (escapes_a_loop, "not defined in an enclosing block"),
        (lambda *_: current().append(Opcode.BREAK, None), "in no loop"),
    ],
)
def test_the_verifier_refuses_bad_structure(body, problem):
    with pytest.raises(MalformedKernel, match=problem):
        kernel_of(body)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda x: raw(Opcode.ADD, F32, x, thread_id()), "operand 1 is int32, not float32"),
        (lambda x: raw(Opcode.ADD, F32, x), "takes 2 operands, not 1"),
        (lambda x: raw(Opcode.LT, F32, x, x), "its result is float32, not bool"),
        (lambda x: raw(Opcode.SQRT, I32, thread_id()).to(F32), "operand 0 is int32, not a float"),
        (lambda x: raw(Opcode.BITCAST, F64, x).to(F32), "changes the number of bits"),
        (lambda x: raw("tan", F32, x), "has no spec"),
        (lambda x: raw(Opcode.READ, F32, thread_id(), attr=(Region("buffer"),)), "cannot reach buffer memory"),
        (lambda x: Array(F32, 2)[2], "has 2 elements"),
    ],
)
def test_the_verifier_refuses_a_bad_statement(make, problem):
    with pytest.raises(MalformedKernel, match=problem):
        kernel_of(lambda source, target: target.store([(0, make(source[0]))]))


def test_a_kernel_prints_as_text():
    def body(source, target):
        with when(thread_id() < 3):
            target[thread_id()] = source[thread_id()] * 2

    assert format_kernel(kernel_of(body)).splitlines() == [
        "kernel sample, workgroup size 64",
        "  buffer0: read-only",
        "  buffer1: written",
        "  %0: int32 = thread_id",
        "  %1: bool = lt %0, 3",
        "  if %1",
        "    %2: uint32 = load[buffer0] %0",
        "    %3: float32 = bitcast %2",
        "    %4: float32 = mul %3, 2.0",
        "    %5: uint32 = bitcast %4",
        "    store[buffer1, 4] %0, %5",
    ]
