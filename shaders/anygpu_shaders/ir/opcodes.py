"""The kernel IR's operations, and the signature of each.

To add one: name it in `Opcode`, give it a row in `SPECS`, and print it in both targets.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto

from .types import BOOL, F32, I32, U32, MatrixType, Scalar, Type, Words


class Opcode(StrEnum):
    """What a statement does. Where it has an attribute, the comment says what that is."""

    CONSTANT = auto()  # The number. Constants are operands only: no block holds one.

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    INDEX_ADD = auto()  # Index arithmetic never overflows, which lets compilers fold it into addresses.
    INDEX_MUL = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    SELECT = auto()

    ABS = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()
    SQRT = auto()
    RSQRT = auto()
    EXP2 = auto()
    MIN = auto()
    MAX = auto()
    FMA = auto()
    DOT_BYTES = auto()  # The sum of the products of two words' signed bytes, plus a third operand.
    FMA_HALVES = auto()  # An FMA in each of the two float16 that a word holds.
    SUM_HALVES = auto()  # Their sum, rounded to float16 and then widened.

    CONVERT = auto()
    BITCAST = auto()
    WORD = auto()  # Which half of a 64-bit value: 0 for the low one.
    JOIN = auto()
    LANE = auto()  # Which word of a vector.
    PACK_HALVES = auto()
    UNPACK_HALF = auto()  # Which half of the word.

    THREAD_ID = auto()
    WORKGROUP_ID = auto()  # The axis.
    SHUFFLE = auto()  # What is XORed with a lane's number to give its partner's.
    BARRIER = auto()  # Whether only the subgroup waits.

    IF = auto()
    LOOP = auto()  # Whether to unroll it. Its result is the counter.
    BREAK = auto()

    LOAD = auto()  # The region, and its epoch. An optional second operand masks the load.
    STORE = auto()  # The region, and the size in bytes.
    ATOMIC = auto()  # The region, and the operation.
    READ = auto()  # The private region.
    ASSIGN = auto()  # The private region.

    MATRIX_ZERO = auto()
    MATRIX_LOAD = auto()  # The region, the stride in vectors, and whether it is column-major.
    MATRIX_STORE = auto()  # The region, and the stride in vectors.
    MMA = auto()
    MATRIX_ELEMENT = auto()  # Which of this lane's elements.
    MATRIX_MAKE = auto()
    MATRIX_PACK = auto()


@dataclass(frozen=True, eq=False)
class TypeVariable:
    """Any type that `accepts` takes. Within one statement, a variable stands for one type."""

    name: str
    accepts: Callable[[Type], bool]

    def __repr__(self) -> str:
        return self.name


Pattern = Scalar | TypeVariable


@dataclass(frozen=True)
class Spec:
    """The types that an operation takes and gives, and what else it does."""

    operands: tuple[Pattern, ...]
    result: Pattern | None
    rest: Pattern | None = None  # Any number of further operands.
    spaces: tuple[str, ...] = ()  # Where the region that its attribute starts with may be.
    has_effect: bool = False  # It is kept even if nothing uses its result.
    has_body: bool = False


def _register(name: str, *kinds: str, bits: tuple[int, ...] = (32, 64)) -> TypeVariable:
    def accepts(type: Type) -> bool:
        return isinstance(type, Scalar) and type.kind in kinds and (type is BOOL or type.bits in bits)

    return TypeVariable(name, accepts)


def _matrix(*uses: str) -> TypeVariable:
    return TypeVariable(f"matrix {' or '.join(uses)}", lambda type: isinstance(type, MatrixType) and type.use in uses)


_ANY = TypeVariable("any type", lambda type: True)
_SCALAR = _register("a scalar", "bool", "int", "uint", "float")
_NUMBER = _register("a number", "int", "uint", "float")
_OTHER_NUMBER = _register("a number", "int", "uint", "float")
_WIDE = _register("a 64-bit number", "int", "uint", "float", bits=(64,))
_FLOAT = _register("a float", "float")
_INTEGER = _register("an integer", "int", "uint")
_BITS = _register("an integer or a bool", "bool", "int", "uint")
_SUM = _register("a matrix's sum", "int", "float", bits=(32,))
_WORDS = TypeVariable("a word or a vector", lambda type: type is U32 or isinstance(type, Words))
_VECTOR = TypeVariable("a vector", lambda type: isinstance(type, Words))
_A, _B, _C = _matrix("a"), _matrix("b"), _matrix("c")
_WRITABLE = ("buffer", "shared")

SPECS: dict[Opcode, Spec] = {
    Opcode.CONSTANT: Spec((), _SCALAR),
    Opcode.ADD: Spec((_NUMBER, _NUMBER), _NUMBER),
    Opcode.SUB: Spec((_NUMBER, _NUMBER), _NUMBER),
    Opcode.MUL: Spec((_NUMBER, _NUMBER), _NUMBER),
    Opcode.DIV: Spec((_NUMBER, _NUMBER), _NUMBER),
    Opcode.NEG: Spec((_FLOAT,), _FLOAT),
    Opcode.INDEX_ADD: Spec((I32, I32), I32),
    Opcode.INDEX_MUL: Spec((I32, I32), I32),
    Opcode.AND: Spec((_BITS, _BITS), _BITS),
    Opcode.OR: Spec((_BITS, _BITS), _BITS),
    Opcode.XOR: Spec((_BITS, _BITS), _BITS),
    Opcode.SHL: Spec((_INTEGER, _INTEGER), _INTEGER),
    Opcode.SHR: Spec((_INTEGER, _INTEGER), _INTEGER),
    Opcode.LT: Spec((_NUMBER, _NUMBER), BOOL),
    Opcode.LE: Spec((_NUMBER, _NUMBER), BOOL),
    Opcode.EQ: Spec((_SCALAR, _SCALAR), BOOL),
    Opcode.NE: Spec((_SCALAR, _SCALAR), BOOL),
    Opcode.SELECT: Spec((BOOL, _SCALAR, _SCALAR), _SCALAR),
    Opcode.ABS: Spec((_FLOAT,), _FLOAT),
    Opcode.FLOOR: Spec((_FLOAT,), _FLOAT),
    Opcode.CEIL: Spec((_FLOAT,), _FLOAT),
    Opcode.TRUNC: Spec((_FLOAT,), _FLOAT),
    Opcode.ROUND: Spec((_FLOAT,), _FLOAT),
    Opcode.SQRT: Spec((_FLOAT,), _FLOAT),
    Opcode.RSQRT: Spec((F32,), F32),
    Opcode.EXP2: Spec((F32,), F32),
    Opcode.MIN: Spec((_FLOAT, _FLOAT), _FLOAT),
    Opcode.MAX: Spec((_FLOAT, _FLOAT), _FLOAT),
    Opcode.FMA: Spec((_FLOAT, _FLOAT, _FLOAT), _FLOAT),
    Opcode.CONVERT: Spec((_NUMBER,), _OTHER_NUMBER),
    Opcode.BITCAST: Spec((_NUMBER,), _OTHER_NUMBER),
    Opcode.WORD: Spec((_WIDE,), U32),
    Opcode.JOIN: Spec((U32, U32), _WIDE),
    Opcode.LANE: Spec((_VECTOR,), U32),
    Opcode.PACK_HALVES: Spec((F32, F32), U32),
    Opcode.UNPACK_HALF: Spec((U32,), F32),
    Opcode.THREAD_ID: Spec((), I32),
    Opcode.WORKGROUP_ID: Spec((), I32),
    Opcode.DOT_BYTES: Spec((U32, U32, I32), I32),
    Opcode.FMA_HALVES: Spec((U32, U32, U32), U32),
    Opcode.SUM_HALVES: Spec((U32,), F32),
    Opcode.SHUFFLE: Spec((U32,), U32),
    Opcode.BARRIER: Spec((), None, has_effect=True),
    Opcode.IF: Spec((BOOL,), None, has_body=True),
    Opcode.LOOP: Spec((I32,), I32, has_body=True),
    Opcode.BREAK: Spec((), None, has_effect=True),
    Opcode.LOAD: Spec((I32,), _WORDS, rest=BOOL, spaces=(*_WRITABLE, "parameters")),
    Opcode.STORE: Spec((I32, U32), None, rest=U32, spaces=_WRITABLE, has_effect=True),
    Opcode.ATOMIC: Spec((I32, U32), U32, rest=U32, spaces=_WRITABLE, has_effect=True),
    Opcode.READ: Spec((I32,), _ANY, spaces=("private",)),
    Opcode.ASSIGN: Spec((I32, _ANY), None, spaces=("private",), has_effect=True),
    Opcode.MATRIX_ZERO: Spec((), _C),
    Opcode.MATRIX_LOAD: Spec((I32,), _matrix("a", "b", "c"), spaces=("shared",)),
    Opcode.MATRIX_STORE: Spec((I32, _C), None, spaces=("shared",), has_effect=True),
    Opcode.MMA: Spec((_A, _B, _C), _C),
    Opcode.MATRIX_ELEMENT: Spec((_C,), _SUM),
    Opcode.MATRIX_MAKE: Spec((_SUM,), _C, rest=_SUM),
    Opcode.MATRIX_PACK: Spec((U32,), _matrix("a", "b"), rest=U32),
}
