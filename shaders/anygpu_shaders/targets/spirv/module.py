"""The binary layout of a SPIR-V module: its sections, and the types and constants that they share."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Hashable
from enum import IntEnum
from typing import Any

from anygpu_shaders.ir.types import BOOL, F16, F32, F64, I8, I64, U8, U16, U32, U64, MatrixType, Scalar, Words

VERSION = 0x0001_0300  # SPIR-V 1.3, which every Vulkan 1.1 driver takes.
LOGICAL, PHYSICAL_STORAGE_BUFFER_64 = 0, 5348
GLSL_MODEL, VULKAN_MODEL = 1, 3


class Code(IntEnum):
    Name, Extension, ExtInstImport, ExtInst, MemoryModel, EntryPoint, ExecutionMode = 5, 10, 11, 12, 14, 15, 16
    Capability, TypeVoid, TypeBool, TypeInt, TypeFloat, TypeVector, TypeArray = 17, 19, 20, 21, 22, 23, 28
    TypeRuntimeArray, TypeStruct, TypePointer, TypeFunction = 29, 30, 32, 33
    ConstantTrue, ConstantFalse, Constant, ConstantNull, Function, FunctionEnd = 41, 42, 43, 46, 54, 56
    Variable, Load, Store, AccessChain, Decorate, MemberDecorate = 59, 61, 62, 65, 71, 72
    CompositeConstruct, CompositeExtract, CompositeInsert = 80, 81, 82
    ConvertFToU, ConvertFToS, ConvertSToF, ConvertUToF, UConvert, SConvert, FConvert = range(109, 116)
    ConvertUToPtr = 120
    Bitcast, FNegate, IAdd, FAdd, ISub, FSub, IMul, FMul, UDiv, SDiv, FDiv = 124, *range(127, 137)
    LogicalEqual, LogicalNotEqual, LogicalOr, LogicalAnd, Select, IEqual, INotEqual = 164, 165, 166, 167, 169, 170, 171
    ULessThan, SLessThan, ULessThanEqual, SLessThanEqual, FOrdEqual = range(176, 181)
    FUnordNotEqual, FOrdLessThan, FOrdLessThanEqual = 183, 184, 188
    ShiftRightLogical, ShiftRightArithmetic, ShiftLeftLogical, BitwiseOr, BitwiseXor, BitwiseAnd = range(194, 200)
    AtomicUMax = 239
    ControlBarrier, AtomicExchange, AtomicCompareExchange, AtomicAnd, AtomicOr = 224, 229, 230, 240, 241
    Phi, LoopMerge, SelectionMerge, Label, Branch, BranchConditional, Return = *range(245, 251), 253
    GroupNonUniformShuffleXor = 346
    SDot = 4450
    TypeCooperativeMatrix, CooperativeMatrixLoad, CooperativeMatrixStore, CooperativeMatrixMulAdd = range(4456, 4460)


class Capability(IntEnum):
    Shader, Float16, Float64, Int64, GroupNonUniform, GroupNonUniformShuffle = 1, 9, 10, 11, 61, 65
    StorageBuffer16BitAccess, StorageBuffer8BitAccess, SignedZeroInfNanPreserve = 4433, 4448, 4466
    Int8, RoundingModeRTE = 39, 4467
    DenormPreserve = 4464
    DotProductInput4x8BitPacked, DotProduct = 6018, 6019
    VulkanMemoryModel, PhysicalStorageBufferAddresses, CooperativeMatrix = 5345, 5347, 6022


class Storage(IntEnum):
    Input, Uniform, Workgroup, Function, PushConstant, StorageBuffer, PhysicalStorageBuffer = 1, 2, 4, 7, 9, 12, 5349


class Decoration(IntEnum):
    Block, ArrayStride, BuiltIn, Aliased, NonWritable, Binding, DescriptorSet, Offset = 2, 6, 11, 20, 24, 33, 34, 35
    Restrict, NoContraction = 19, 42


class Scope(IntEnum):
    Device, Workgroup, Subgroup, QueueFamily = 1, 2, 3, 5


EXTENSIONS = {
    Capability.StorageBuffer8BitAccess: "SPV_KHR_8bit_storage",
    Capability.SignedZeroInfNanPreserve: "SPV_KHR_float_controls",
    Capability.DenormPreserve: "SPV_KHR_float_controls",
    Capability.RoundingModeRTE: "SPV_KHR_float_controls",
    Capability.VulkanMemoryModel: "SPV_KHR_vulkan_memory_model",
    Capability.PhysicalStorageBufferAddresses: "SPV_KHR_physical_storage_buffer",
    Capability.DotProduct: "SPV_KHR_integer_dot_product",
    Capability.CooperativeMatrix: "SPV_KHR_cooperative_matrix",
}
TYPE_CAPABILITIES = {
    U8: Capability.StorageBuffer8BitAccess,
    U16: Capability.StorageBuffer16BitAccess,
    I8: Capability.Int8,
    F16: Capability.Float16,
    F64: Capability.Float64,
    I64: Capability.Int64,
    U64: Capability.Int64,
}


def text(string: str) -> array[int]:
    data = string.encode()
    return array("I", data + bytes(4 - len(data) % 4))


def write(section: list[int], code: int, *operands: int) -> None:
    section.append(len(operands) + 1 << 16 | code)
    section.extend(operands)


class Module:
    """A module's global sections. Equal types and constants are declared once."""

    def __init__(self) -> None:
        self.capabilities = {Capability.Shader}
        self.names: list[int] = []
        self.decorations: list[int] = []
        self.globals: list[int] = []
        self.known: dict[Hashable, int] = {}
        self.last_id = 0
        self.glsl = self.new_id()

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def decorate(self, id: int, decoration: Decoration, *operands: int) -> None:
        write(self.decorations, Code.Decorate, id, decoration, *operands)

    def declare(self, code: Code, *operands: int, unique: bool = False) -> int:
        """Declare a type once; a unique one is new each time, to take decorations of its own."""
        key = (code, operands)
        if unique or key not in self.known:
            write(self.globals, code, id := self.new_id(), *operands)
            if unique:
                return id
            self.known[key] = id
        return self.known[key]

    def type(self, type: Any) -> int:
        id = self.known.get(type)
        if id is None:
            id = self.known[type] = self._declare_type(type)
        return id

    def _declare_type(self, type: Scalar | Words | MatrixType) -> int:
        if isinstance(type, Words):
            return self.declare(Code.TypeVector, self.type(U32), type.count)
        if isinstance(type, MatrixType):
            numbers = (Scope.Subgroup, type.rows, type.columns, "abc".index(type.use))
            element = self.type(type.element)
            return self.declare(Code.TypeCooperativeMatrix, element, *(self.constant(U32, n) for n in numbers))
        self.capabilities.add(TYPE_CAPABILITIES.get(type, Capability.Shader))
        if type is BOOL:
            return self.declare(Code.TypeBool)
        if type.is_float:
            return self.declare(Code.TypeFloat, type.bits)
        return self.declare(Code.TypeInt, type.bits, type.kind == "int")

    def pair(self, type: Scalar) -> int:
        return self.declare(Code.TypeVector, self.type(type), 2)

    def block(self, type: Any, stride: int, length: int | None, *decorations: Decoration) -> int:
        """A new struct that holds one array, which is how memory outside the kernel is declared."""
        code, size = (Code.TypeRuntimeArray, ()) if length is None else (Code.TypeArray, [self.constant(U32, length)])
        array = self.declare(code, self.type(type), *size, unique=True)
        block = self.declare(Code.TypeStruct, array, unique=True)
        self.decorate(array, Decoration.ArrayStride, stride)
        self.decorate(block, Decoration.Block)
        write(self.decorations, Code.MemberDecorate, block, 0, Decoration.Offset, 0)
        for decoration in decorations:
            write(self.decorations, Code.MemberDecorate, block, 0, decoration)
        return block

    def pointer(self, storage: Storage, type_id: int) -> int:
        return self.declare(Code.TypePointer, storage, type_id)

    def constant(self, type: Any, number: Any = None) -> int:
        """A constant; with no number, the type's zero."""
        if number.__class__ is not int:
            return self._declare_constant(type, number)
        id = self.known.get((type, number))  # Addresses ask for the same few integers again and again.
        if id is None:
            id = self.known[type, number] = self._declare_constant(type, number)
        return id

    def _declare_constant(self, type: Any, number: Any) -> int:
        words: tuple[int, ...] = ()
        if number is None or type is BOOL:
            code = Code.ConstantNull if number is None else Code.ConstantTrue if number else Code.ConstantFalse
        elif type.is_float:
            code, words = Code.Constant, tuple(array("I", struct.pack("f" if type is F32 else "d", number)))
        else:
            code, words = Code.Constant, tuple(number >> bit & 0xFFFF_FFFF for bit in range(0, type.bits, 32))
        key = (code, type, words)
        if key not in self.known:
            type_id = self.type(type)
            self.known[key] = self.new_id()
            write(self.globals, code, type_id, self.known[key], *words)
        return self.known[key]

    def variable(self, storage: Storage, type_id: int, name: str, section: list[int] | None = None) -> int:
        pointer, id = self.pointer(storage, type_id), self.new_id()
        write(self.globals if section is None else section, Code.Variable, pointer, id, storage)
        write(self.names, Code.Name, id, *text(name))
        return id

    def assemble(self, entry: list[int], function: list[int]) -> bytes:
        words = [0x0723_0203, VERSION, 0, self.last_id + 1, 0]
        for capability in sorted(self.capabilities):
            write(words, Code.Capability, capability)
        for capability in sorted(self.capabilities & EXTENSIONS.keys()):
            write(words, Code.Extension, *text(EXTENSIONS[capability]))
        write(words, Code.ExtInstImport, self.glsl, *text("GLSL.std.450"))
        has_addresses = Capability.PhysicalStorageBufferAddresses in self.capabilities
        model = VULKAN_MODEL if Capability.VulkanMemoryModel in self.capabilities else GLSL_MODEL
        write(words, Code.MemoryModel, PHYSICAL_STORAGE_BUFFER_64 if has_addresses else LOGICAL, model)
        return array("I", words + entry + self.names + self.decorations + self.globals + function).tobytes()
