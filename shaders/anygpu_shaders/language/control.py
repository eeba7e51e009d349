"""Threads, branches, loops and private variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Op, Region, current
from anygpu_shaders.ir.types import BOOL, I32, Scalar

from .index import LIMIT, Index, as_index
from .values import Value, as_value, constant


def thread_id() -> Index:
    """This thread's number in its workgroup."""
    builder = current()
    return Index.of(Value(builder.pure(Opcode.THREAD_ID, I32)), 0, builder.workgroup_size - 1)


def workgroup_id(axis: int = 0, count: int = LIMIT) -> Index:
    """This workgroup's number along an axis. It is less than `count`."""
    return Index.of(Value(current().pure(Opcode.WORKGROUP_ID, I32, attr=axis)), 0, count - 1)


def barrier(subgroup: bool = False) -> None:
    """Wait for the workgroup, or just the subgroup, and see its writes to shared memory. Every thread must get here.

    It does not order buffers: threads pass data to each other only through shared memory, or atomically.
    """
    builder = current()
    builder.append(Opcode.BARRIER, None, attr=subgroup)
    builder.epoch += 1


@contextmanager
def paced() -> Iterator[None]:
    """Loads in the block stay between their barriers. Compilers would otherwise undo a kernel's prefetching."""
    builder = current()
    builder.paced = True
    yield
    builder.paced = False


@contextmanager
def postponed() -> Iterator[Callable[[], None]]:
    """The block's loads start at once, but its arithmetic on them waits for a call of what this yields.

    Otherwise a thread would stall on a prefetch straight away, to flip a sign or to widen a float16.
    Call it after the block, outside any branch or loop that began since.
    """
    builder = current()
    start = len(builder.block)
    yield lambda: builder.sink(start, end)
    end = len(builder.block)


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Run a block where the condition holds. Values made inside leave it only through a Variable."""
    builder, condition = current(), as_value(condition, BOOL)
    if condition.number:
        yield
        return
    with builder.inside(branch := builder.append(Opcode.IF, None, condition.op)):
        yield
    if condition.number is not None:
        branch.body = []


class masked:
    """Where the condition fails, loads in the block give zero and stores do nothing. No branch is made."""

    __slots__ = ("_condition", "_outer")

    def __init__(self, condition: Value | bool) -> None:
        self._condition = condition

    def __enter__(self) -> None:
        builder = current()
        self._outer = builder.mask
        if self._condition is not True:
            mask = as_value(self._condition, BOOL) if builder.mask is None else Value(builder.mask) & self._condition
            builder.mask = None if mask.number else mask.op

    def __exit__(self, *_: object) -> None:
        current().mask = self._outer


@contextmanager
def unmasked() -> Iterator[None]:
    """Lift the enclosing masks, for loads that are always in range."""
    builder = current()
    mask, builder.mask = builder.mask, None
    yield
    builder.mask = mask


def active() -> Value:
    """Whether the enclosing `masked` blocks all hold."""
    mask = current().mask
    return constant(True, BOOL) if mask is None else Value(mask)


def loop(count: Any, unroll: bool = False) -> Iterator[Index]:
    """`for i in loop(n)` runs on the device, where `for i in range(n)` repeats the code."""
    builder, count = current(), as_index(count)
    if count.number is not None and count.number <= 1:
        yield from _single_iteration() if count.number == 1 else ()
        return
    counter = builder.append(Opcode.LOOP, I32, count.op, attr=unroll and count.number is not None)
    with builder.inside(counter):
        yield Index.of(Value(counter), 0, max(min(count.bounds[1], LIMIT) - 1, 0))


def _single_iteration() -> Iterator[Index]:
    """A loop of one iteration. Its body is written in line, unless it turns out to need a loop to break from."""
    builder = current()
    start, remembered = len(builder.block), len(builder.known)
    yield Index()
    if _breaks(body := builder.block[start:]):
        del builder.block[start:]
        builder.append(Opcode.LOOP, I32, constant(1, I32).op, attr=False).body = body
        while len(builder.known) > remembered:
            builder.known.popitem()


def _breaks(block: list[Op]) -> bool:
    return any(op.code is Opcode.BREAK or (op.code is Opcode.IF and _breaks(op.body or [])) for op in block)


def most_iterations(block: list[Op]) -> int:
    """A bound on how often one thread goes round the loops of a block, counting each final test."""
    total = 0
    for op in block:
        if op.body is None:
            continue
        inner = most_iterations(op.body)
        if op.code is Opcode.LOOP:
            count = op.args[0].attr if op.args[0].code is Opcode.CONSTANT else LIMIT
            total += (count + 1) * (inner + 1)
        else:
            total += inner
    return total


def loops_still_run() -> Value:
    """False once a thread has used up the device's `loop_limit`: from then on, every loop ends after one iteration."""
    iterations = Variable(constant(0, I32))
    for _ in loop(4):
        iterations.value += 1
    return iterations.value == 4


def break_if(condition: Value) -> None:
    """Leave the innermost loop where the condition holds."""
    with when(condition):
        current().append(Opcode.BREAK, None)


class Array:
    """A thread's own values. They stay in registers if every index is constant once loops unroll."""

    def __init__(self, type: Scalar, length: int, fill: Any = None) -> None:
        self.type = type.register
        self.region = Region("private", length, self.type)
        if fill is not None:
            for index in loop(length, unroll=True):
                self[index] = fill

    def __getitem__(self, index: Any) -> Value:
        return Value(current().append(Opcode.READ, self.type, as_index(index).op, attr=(self.region,)))

    def __setitem__(self, index: Any, value: Any) -> None:
        operands = as_index(index).op, as_value(value, self.type).op
        current().append(Opcode.ASSIGN, None, *operands, attr=(self.region,))

    def assign(self, values: Sequence[Value]) -> None:
        for index, value in enumerate(values):
            self[index] = value


class Variable:
    """One value that changes in loops and branches."""

    def __init__(self, initial: Value) -> None:
        self._array = Array(initial.type, 1, initial)

    @property
    def value(self) -> Value:
        return self._array[0]

    @value.setter
    def value(self, value: Any) -> None:
        self._array[0] = value
