"""Finding races between a kernel's subgroups in shared memory, by following its index arithmetic. Nothing is run.

It takes the kernels of matrix units, which Oclgrind cannot, and whose races an emulator's own barriers would hide.
"""

import contextlib
import operator
from collections import defaultdict

import numpy as np

from anygpu_shaders.ir.opcodes import Opcode

ARITHMETIC = {
    Opcode.ADD: operator.add,
    Opcode.INDEX_ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.INDEX_MUL: operator.mul,
    Opcode.DIV: operator.floordiv,
    Opcode.NEG: operator.neg,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
    Opcode.SHL: operator.lshift,
    Opcode.SHR: operator.rshift,
    Opcode.LT: operator.lt,
    Opcode.LE: operator.le,
    Opcode.EQ: operator.eq,
    Opcode.NE: operator.ne,
    Opcode.MIN: np.minimum,
    Opcode.MAX: np.maximum,
    Opcode.SELECT: np.where,
    Opcode.CONVERT: operator.pos,
    Opcode.BITCAST: operator.pos,
}
ACCESSES = {
    Opcode.LOAD: "load",
    Opcode.MATRIX_LOAD: "load",
    Opcode.STORE: "store",
    Opcode.MATRIX_STORE: "store",
    Opcode.ATOMIC: "atomic",
}
CONFLICTS = {"load": ["store", "atomic"], "store": ["load", "store", "atomic"], "atomic": ["load", "store"]}
VECTOR = 4  # Words.


class Race(AssertionError):
    pass


class _Break(Exception):
    pass


def check_for_races(kernel, workgroup=0):
    """Raise Race, or return how many accesses to shared memory were checked. The kernel's sizes must be static."""
    follower = _Follower(kernel, workgroup)
    follower.follow(kernel.body, np.ones(kernel.workgroup_size, bool))
    return follower.accesses


class _Follower:
    """An integer is an array over the threads. Floats, and whatever depends on memory, are None."""

    def __init__(self, kernel, workgroup):
        self.threads, self.workgroup = np.arange(kernel.workgroup_size), workgroup
        self.subgroups = self.threads // kernel.capabilities.subgroup_size
        self.values, self.accesses = {}, 0
        self.users = defaultdict(dict)  # By region and kind of access: for each word, a bit for each subgroup.

    def follow(self, block, active):
        for op in block:
            operands = [self._value(each) for each in op.args]
            if op.code is Opcode.IF:
                if (taken := active if operands[0] is None else active & (operands[0] != 0)).any():
                    self.follow(op.body, taken)
            elif op.code is Opcode.LOOP:
                with contextlib.suppress(_Break):
                    for number in range(operands[0][0]):
                        self.values[op] = np.full_like(self.threads, number)
                        self.follow(op.body, active)
            elif op.code is Opcode.BREAK:
                assert active.all()
                raise _Break
            elif op.code is Opcode.BARRIER and not op.attr:
                assert active.all(), "some threads miss a barrier"
                self.users.clear()
            elif op.code in ACCESSES and op.attr[0].space == "shared":
                self._access(op, operands, active)
            else:
                self.values[op] = self._computed(op, operands)

    def _value(self, op):
        if op.code is Opcode.CONSTANT and not op.type.is_float:
            return np.full_like(self.threads, op.attr)
        return self.values.get(op)

    def _computed(self, op, operands):
        if op.code is Opcode.THREAD_ID:
            return self.threads
        if op.code is Opcode.WORKGROUP_ID:
            return np.full_like(self.threads, 0 if op.attr else self.workgroup)
        if op.code in ARITHMETIC and not op.type.is_float and all(each is not None for each in operands):
            return ARITHMETIC[op.code](*operands).astype(np.int64)
        return None

    def _access(self, op, operands, active):
        if op.code is Opcode.LOAD and operands[1:] and operands[1] is not None:
            active = active & (operands[1] != 0)
        region, kind = op.attr[0], ACCESSES[op.code]
        words, users = _words_of(op, operands[0][active, None]), self.users[region]
        own = np.broadcast_to(1 << self.subgroups[active, None], words.shape)
        assert (words >= 0).all() and (words < VECTOR * region.length).all(), "an access is out of range"
        np.bitwise_or.at(users.setdefault(kind, np.zeros(VECTOR * region.length, np.int64)), words, own)
        for other in CONFLICTS[kind]:
            if other in users and (users[other][words] & ~own).any():
                raise Race(f"no barrier parts a {kind} from another subgroup's {other}")
        self.accesses += 1


def _words_of(op, slots):
    """A row of words for each thread. A matrix counts whole for each of them."""
    if op.code in (Opcode.MATRIX_LOAD, Opcode.MATRIX_STORE):
        is_load = op.code is Opcode.MATRIX_LOAD
        type = op.type if is_load else op.args[1].type
        lines, length = (type.columns, type.rows) if is_load and op.attr[2] else (type.rows, type.columns)
        starts = np.arange(lines)[:, None] * op.attr[1] * VECTOR
        return slots * VECTOR + (starts + np.arange(length * type.element.bytes // 4)).ravel()
    count = op.attr[1] // 4 if op.code is Opcode.STORE else getattr(op.type, "count", 1)
    return slots * count + np.arange(count)
