"""Threads, branches, loops and private variables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .index import LIMIT, Index, as_index
from .tree import Region, current
from .types import BOOL, I32, Scalar
from .values import Value, as_value, constant


def thread_id() -> Index:
    """This thread's number in its group."""
    builder = current()
    return Index.of(Value(builder.pure("thread_id", I32)), 0, builder.group_size - 1)


def group_id(axis: int = 0, count: int = LIMIT) -> Index:
    return Index.of(Value(current().pure("group_id", I32, attr=axis)), 0, count - 1)


def barrier(subgroup: bool = False) -> None:
    """Wait for the whole group, and see its writes to shared memory. Every thread must get here."""
    builder = current()
    builder.append("barrier", None, attr=subgroup)
    builder.epoch += 1


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Run a block where the condition holds. Values made inside leave it only through a Variable."""
    builder, condition = current(), as_value(condition, BOOL)
    if condition.number:
        yield
        return
    with builder.inside(branch := builder.append("if", None, condition.op)):
        yield
    if condition.number is not None:
        branch.body = []


@contextmanager
def masked(condition: Value | bool) -> Iterator[None]:
    """Where the condition fails, loads in the block give zero and stores do nothing. No branch is made."""
    builder = current()
    outer, mask = builder.mask, active() & condition
    builder.mask = None if mask.number else mask.op
    yield
    builder.mask = outer


def active() -> Value:
    """Whether the enclosing `masked` blocks all hold."""
    mask = current().mask
    return constant(True, BOOL) if mask is None else Value(mask)


def loop(count: Any, unroll: bool = False) -> Iterator[Index]:
    """`for i in loop(n)` runs on the device, where `for i in range(n)` repeats the code."""
    count = as_index(count)
    if count.number is not None and count.number <= 1:
        yield from [Index()] * count.number
        return
    builder = current()
    counter = builder.append("loop", I32, count.op, attr=unroll and count.number is not None)
    with builder.inside(counter):
        yield Index.of(Value(counter), 0, max(min(count.bounds[1], LIMIT) - 1, 0))


def break_if(condition: Value) -> None:
    with when(condition):
        current().append("break", None)


class Array:
    """A thread's own values. They stay in registers if every index is constant once loops unroll."""

    def __init__(self, type: Scalar, length: int, fill: Any = None) -> None:
        self.type = type.register
        self.region = Region("private", length, self.type)
        if fill is not None:
            for index in loop(length, unroll=True):
                self[index] = fill

    def __getitem__(self, index: Any) -> Value:
        return Value(current().append("read", self.type, as_index(index).op, attr=(self.region,)))

    def __setitem__(self, index: Any, value: Any) -> None:
        operands = as_index(index).op, as_value(value, self.type).op
        current().append("assign", None, *operands, attr=(self.region,))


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
