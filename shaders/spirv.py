"""Print a kernel as SPIR-V for Vulkan 1.1. Binding n of set 0 is the kernel's nth buffer."""

from __future__ import annotations

from typing import Any

from .spirv_module import Capability, Code, Decoration, Module, Scope, Storage, text, write
from .tree import Kernel, Op, Region
from .types import BOOL, F32, F64, I32, U8, U16, U32, U64, Scalar, Words

UNITS = {1: U8, 2: U16, 4: U32, 8: Words(2), 16: Words(4)}
KINDS = ("float", "int", "uint", "bool")
BINARY = {
    "add": (Code.FAdd, Code.IAdd, Code.IAdd),
    "sub": (Code.FSub, Code.ISub, Code.ISub),
    "mul": (Code.FMul, Code.IMul, Code.IMul),
    "div": (Code.FDiv, Code.SDiv, Code.UDiv),
    "index_add": (None, Code.IAdd),
    "index_mul": (None, Code.IMul),
    "neg": (Code.FNegate,),
    "and": (None, Code.BitwiseAnd, Code.BitwiseAnd, Code.LogicalAnd),
    "or": (None, Code.BitwiseOr, Code.BitwiseOr, Code.LogicalOr),
    "xor": (None, Code.BitwiseXor, Code.BitwiseXor, Code.LogicalNotEqual),
    "shl": (None, Code.ShiftLeftLogical, Code.ShiftLeftLogical),
    "shr": (None, Code.ShiftRightArithmetic, Code.ShiftRightLogical),
    "lt": (Code.FOrdLessThan, Code.SLessThan, Code.ULessThan),
    "le": (Code.FOrdLessThanEqual, Code.SLessThanEqual, Code.ULessThanEqual),
    "eq": (Code.FOrdEqual, Code.IEqual, Code.IEqual, Code.LogicalEqual),
    "ne": (Code.FUnordNotEqual, Code.INotEqual, Code.INotEqual, Code.LogicalNotEqual),
}
GLSL = {
    "round": 2, "trunc": 3, "abs": 4, "floor": 8, "ceil": 9, "exp2": 29, "sqrt": 31, "rsqrt": 32,
    "fma": 50, "pack_halves": 58, "unpack_half": 62, "min": 79, "max": 80,
}  # fmt: skip
ATOMICS = {
    "and": Code.AtomicAnd, "or": Code.AtomicOr, "max": Code.AtomicUMax,
    "exchange": Code.AtomicExchange, "exchange_if": Code.AtomicCompareExchange,
}  # fmt: skip
BUILT_INS = {"group": 26, "thread": 29, "subgroup": 40, "lane": 41}
ACQUIRE_RELEASE_SHARED, MAKE_AVAILABLE_AND_VISIBLE, NON_PRIVATE_POINTER = 0x108, 0x6000, 0x20
UNROLL, DONT_UNROLL = 1, 2
GL_COMPUTE, LOCAL_SIZE, PRESERVE_SPECIAL_FLOATS = 5, 17, 4461


def emit(kernel: Kernel) -> bytes:
    if "spirv" not in kernel.printed:
        kernel.printed["spirv"] = _Printer(kernel).binary()
    return kernel.printed["spirv"]


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.module = kernel, Module()
        self.code: list[int] = []
        self.locals: list[int] = []
        self.ids: dict[Op, int] = {}
        self.variables: dict[Any, int] = {}
        self.inputs: dict[str, int] = {}
        self.loop_exits: list[int] = []
        self.label = self.module.new_id()
        # Cooperative matrices need the Vulkan memory model, where shared accesses must say that they are shared.
        self.has_tiles = "tile_load" in kernel.codes
        if self.has_tiles:
            self.module.capabilities |= {Capability.CooperativeMatrix, Capability.VulkanMemoryModel}

    def binary(self) -> bytes:
        module, kernel, first_label = self.module, self.kernel, self.label
        self.block(kernel.body)
        main, void = module.new_id(), module.declare(Code.TypeVoid)
        write(module.names, Code.Name, main, *text(kernel.name))
        entry: list[int] = []
        write(entry, Code.EntryPoint, GL_COMPUTE, main, *text("main"), *self.inputs.values())
        write(entry, Code.ExecutionMode, main, LOCAL_SIZE, kernel.group_size, 1, 1)
        for type in (F32, F64):
            if type in module.known and kernel.capabilities.preserves_special_floats:
                module.capabilities.add(Capability.SignedZeroInfNanPreserve)
                write(entry, Code.ExecutionMode, main, PRESERVE_SPECIAL_FLOATS, type.bits)
        function: list[int] = []
        write(function, Code.Function, void, main, 0, module.declare(Code.TypeFunction, void))
        write(function, Code.Label, first_label)
        self.do(Code.Return)
        self.do(Code.FunctionEnd)
        return module.assemble(entry, function + self.locals + self.code)

    def do(self, code: Code, *operands: int) -> None:
        write(self.code, code, *operands)

    def make(self, code: Code, type: Any, *operands: int) -> int:
        """Add an instruction with a result; `type` is a language type or a SPIR-V id."""
        id = self.module.new_id()
        write(self.code, code, type if isinstance(type, int) else self.module.type(type), id, *operands)
        return id

    def uint(self, number: int) -> int:
        return self.module.constant(U32, int(number))

    def start(self, label: int) -> None:
        self.do(Code.Label, label)
        self.label = label

    def block(self, block: list[Op]) -> None:
        ids, constant = self.ids, self.module.constant
        for op in block:
            args = [constant(arg.type, arg.attr) if arg.code == "constant" else ids[arg] for arg in op.args]
            if op.code in BINARY or op.code in GLSL:
                ids[op] = self.arithmetic(op, args)
            else:
                ids[op] = getattr(self, f"on_{op.code}")(op, *args)

    # Arithmetic

    def arithmetic(self, op: Op, args: list[int]) -> int:
        if op.code in BINARY:
            code = BINARY[op.code][KINDS.index(op.args[0].type.kind)]
            assert code is not None, f"{op.code} does not take {op.args[0].type}"
            zeros = [arg.code == "constant" and repr(arg.attr) == "0.0" for arg in op.args]
            if op.code in ("mul", "div") and any(zeros) and not self.kernel.capabilities.is_gpu:
                # lavapipe takes x * 0 for 0 and x / 0 for undefined, whatever x is, but does not recognise -0.
                args[zeros.index(True)] = self.module.constant(op.type, -0.0)
                id = self.make(code, op.type, *args)
                self.module.decorate(id, Decoration.NoContraction)
                return self.make(Code.FNegate, op.type, id)
            id = self.make(code, op.type, *args)
        elif op.code in ("pack_halves", "unpack_half"):
            return self.halves(op, args)
        else:
            id = self.make(Code.ExtInst, op.type, self.module.glsl, GLSL[op.code], *args)
        if op.type.is_float and op.code in ("add", "sub", "mul", "div", "fma"):
            self.module.decorate(id, Decoration.NoContraction)
        return id

    def halves(self, op: Op, args: list[int]) -> int:
        pair = self.module.declare(Code.TypeVector, self.module.type(F32), 2)
        function = self.module.glsl, GLSL[op.code]
        if op.code == "pack_halves":
            return self.make(Code.ExtInst, U32, *function, self.make(Code.CompositeConstruct, pair, *args))
        return self.make(Code.CompositeExtract, F32, self.make(Code.ExtInst, pair, *function, *args), op.attr)

    def on_select(self, op: Op, *args: int) -> int:
        return self.make(Code.Select, op.type, *args)

    def on_bitcast(self, op: Op, value: int) -> int:
        return self.make(Code.Bitcast, op.type, value)

    def on_convert(self, op: Op, value: int) -> int:
        source: Scalar = op.args[0].type
        signed = source.kind == "int"
        if source.is_float:
            codes = {"float": Code.FConvert, "int": Code.ConvertFToS, "uint": Code.ConvertFToU}
            return self.make(codes[op.type.kind], op.type, value)
        if op.type.is_float:
            return self.make(Code.ConvertSToF if signed else Code.ConvertUToF, op.type, value)
        if signed and op.type.bits == 64:
            # Mesa 22 miscompiles comparing a sign-extended integer with a constant, unless it is built from words.
            sign = self.make(Code.ShiftRightArithmetic, source, value, self.uint(31))
            return self.on_join(op, *(self.make(Code.Bitcast, U32, word) for word in (value, sign)))
        if signed:
            return self.make(Code.SConvert, op.type, value)
        resized = self.make(Code.UConvert, U64 if op.type.bits == 64 else U32, value)
        return self.make(Code.Bitcast, op.type, resized) if op.type.kind == "int" else resized

    def on_word(self, op: Op, value: int) -> int:
        return self.make(Code.CompositeExtract, U32, self.make(Code.Bitcast, Words(2), value), op.attr)

    def on_join(self, op: Op, *words: int) -> int:
        return self.make(Code.Bitcast, op.type, self.make(Code.CompositeConstruct, Words(2), *words))

    def on_lane(self, op: Op, vector: int) -> int:
        return self.make(Code.CompositeExtract, op.type, vector, op.attr)

    # Threads

    def built_in(self, name: str, *component: int) -> int:
        type = Words(3) if component else U32
        if name not in self.inputs:
            self.inputs[name] = self.module.variable(Storage.Input, self.module.type(type), name)
            self.module.decorate(self.inputs[name], Decoration.BuiltIn, BUILT_INS[name])
        loaded = self.make(Code.Load, type, self.inputs[name])
        return self.make(Code.CompositeExtract, U32, loaded, *component) if component else loaded

    def on_group_id(self, op: Op) -> int:
        return self.make(Code.Bitcast, I32, self.built_in("group", op.attr))

    def on_thread_id(self, op: Op) -> int:
        if not self.kernel.uses_subgroups:
            return self.make(Code.Bitcast, I32, self.built_in("thread"))
        # Vulkan does not promise that a subgroup's invocations have neighbouring local indices.
        self.module.capabilities.add(Capability.GroupNonUniform)
        first = self.make(Code.IMul, U32, self.built_in("subgroup"), self.uint(self.kernel.capabilities.subgroup_size))
        return self.make(Code.IAdd, I32, first, self.built_in("lane"))

    def on_shuffle(self, op: Op, word: int) -> int:
        self.module.capabilities.add(Capability.GroupNonUniformShuffle)
        return self.make(Code.GroupNonUniformShuffleXor, U32, self.uint(Scope.Subgroup), word, self.uint(op.attr))

    def on_barrier(self, op: Op) -> None:
        scope = self.uint(Scope.Subgroup if op.attr else Scope.Workgroup)
        semantics = ACQUIRE_RELEASE_SHARED | MAKE_AVAILABLE_AND_VISIBLE * self.has_tiles
        self.do(Code.ControlBarrier, scope, scope, self.uint(semantics))

    # Control flow

    def branch_in(self, condition: int) -> int:
        inside, after = self.module.new_id(), self.module.new_id()
        self.do(Code.SelectionMerge, after, 0)
        self.do(Code.BranchConditional, condition, inside, after)
        self.start(inside)
        return after

    def branch_out(self, after: int) -> None:
        self.do(Code.Branch, after)
        self.start(after)

    def on_if(self, op: Op, condition: int) -> None:
        after = self.branch_in(condition)
        self.block(op.body or [])
        self.branch_out(after)

    def on_loop(self, op: Op, count: int) -> int:
        header, inside, latch, after, following = (self.module.new_id() for _ in range(5))
        before = self.label
        self.branch_out(header)
        counter = self.ids[op] = self.make(Code.Phi, I32, self.module.constant(I32, 0), before, following, latch)
        more = self.make(Code.SLessThan, BOOL, counter, count)
        self.do(Code.LoopMerge, after, latch, UNROLL if op.attr else DONT_UNROLL)
        self.do(Code.BranchConditional, more, inside, after)
        self.start(inside)
        self.loop_exits.append(after)
        self.block(op.body or [])
        self.loop_exits.pop()
        self.branch_out(latch)
        self.do(Code.IAdd, self.module.type(I32), following, counter, self.module.constant(I32, 1))
        self.do(Code.Branch, header)
        self.start(after)
        return counter

    def on_break(self, op: Op) -> None:
        self.do(Code.Branch, self.loop_exits[-1])
        self.start(self.module.new_id())

    # Memory

    def variable(self, region: Region, size: int) -> int:
        """Declare a region. A buffer is declared again for each size in which it is accessed."""
        key = (region, size if region.space == "buffer" else 0)
        if key not in self.variables:
            self.variables[key] = self.declare(region, size)
        return self.variables[key]

    def declare(self, region: Region, size: int) -> int:
        module, name = self.module, f"{region.space}{self.kernel.regions.index(region)}"
        if region.space in ("private", "shared"):
            array = module.declare(Code.TypeArray, module.type(region.type or Words(4)), self.uint(region.length))
            if region.space == "shared":
                return module.variable(Storage.Workgroup, array, name)
            return module.variable(Storage.Function, array, name, self.locals)
        if region.space == "parameters":
            storage, size = Storage.Uniform, 16
            array = module.declare(Code.TypeArray, module.type(Words(4)), self.uint(region.length), unique=True)
        else:
            storage, array = (
                Storage.StorageBuffer,
                module.declare(Code.TypeRuntimeArray, module.type(UNITS[size]), unique=True),
            )
        block = module.declare(Code.TypeStruct, array, unique=True)
        module.decorate(array, Decoration.ArrayStride, size)
        module.decorate(block, Decoration.Block)
        write(module.decorations, Code.MemberDecorate, block, 0, Decoration.Offset, 0)
        id = module.variable(storage, block, name)
        module.decorate(id, Decoration.DescriptorSet, 0)
        module.decorate(id, Decoration.Binding, self.kernel.bindings.index(region))
        if region.space == "buffer" and not region.written:
            write(module.decorations, Code.MemberDecorate, block, 0, Decoration.NonWritable)
        if region.space == "buffer":  # Restrict lets the driver start an epilogue's loads before its stores.
            module.decorate(id, Decoration.Aliased if region.written and region.loaded else Decoration.Restrict)
        return id

    def places(self, region: Region, size: int, slot: int) -> list[int]:
        """Pointers to a slot. Memory declared as 16-byte vectors gives smaller slots word by word."""
        module, variable = self.module, self.variable(region, size)
        storage = {"buffer": Storage.StorageBuffer, "parameters": Storage.Uniform}.get(region.space, Storage.Workgroup)
        path = [variable] if region.space == "shared" else [variable, self.uint(0)]
        if region.space == "buffer" or size == 16:
            return [self.make(Code.AccessChain, module.pointer(storage, module.type(UNITS[size])), *path, slot)]
        pointer, words = module.pointer(storage, module.type(U32)), size // 4
        vector = self.make(Code.ShiftRightLogical, U32, slot, self.uint(3 - words))
        first = self.make(Code.BitwiseAnd, U32, self.make(Code.IMul, U32, slot, self.uint(words)), self.uint(3))
        lanes = [first] + [self.make(Code.BitwiseOr, U32, first, self.uint(1))] * (words - 1)
        return [self.make(Code.AccessChain, pointer, *path, vector, lane) for lane in lanes]

    def access(self, region: Region) -> list[int]:
        return [NON_PRIVATE_POINTER] if self.has_tiles and region.space == "shared" else []

    def on_load(self, op: Op, slot: int, mask: int | None = None) -> int:
        region, before = op.attr[0], self.label
        after = None if mask is None else self.branch_in(mask)
        places = self.places(region, 4 * getattr(op.type, "count", 1), slot)
        parts = [self.make(Code.Load, op.type if len(places) == 1 else U32, p, *self.access(region)) for p in places]
        loaded = parts[0] if len(parts) == 1 else self.make(Code.CompositeConstruct, op.type, *parts)
        if after is None:
            return loaded
        inside = self.label
        self.branch_out(after)
        return self.make(Code.Phi, op.type, loaded, inside, self.module.constant(op.type), before)

    def on_store(self, op: Op, slot: int, *words: int) -> None:
        region, size = op.attr
        places = self.places(region, size, slot)
        if size < 4:
            words = (self.make(Code.UConvert, UNITS[size], *words),)
        elif len(places) < len(words):
            words = (self.make(Code.CompositeConstruct, UNITS[size], *words),)
        for place, word in zip(places, words):
            self.do(Code.Store, place, word, *self.access(region))

    def on_atomic(self, op: Op, slot: int, *operands: int) -> int:
        region, operation = op.attr
        scope = Scope.Workgroup if region.space == "shared" else Scope.QueueFamily if self.has_tiles else Scope.Device
        relaxed = [self.uint(0)] * len(operands)
        place = self.places(region, 4, slot)[0]
        return self.make(ATOMICS[operation], U32, place, self.uint(scope), *relaxed, *reversed(operands))

    def private(self, region: Region, index: int) -> int:
        pointer = self.module.pointer(Storage.Function, self.module.type(region.type))
        return self.make(Code.AccessChain, pointer, self.variable(region, 0), index)

    def on_read(self, op: Op, index: int) -> int:
        return self.make(Code.Load, op.type, self.private(op.attr[0], index))

    def on_assign(self, op: Op, index: int, value: int) -> None:
        self.do(Code.Store, self.private(op.attr[0], index), value)

    # Matrix tiles

    def on_tile_zero(self, op: Op) -> int:
        return self.make(Code.CompositeConstruct, op.type, self.module.constant(F32, 0.0))

    def on_tile_load(self, op: Op, start: int) -> int:
        region, stride, by_columns = op.attr
        layout = self.uint(by_columns), self.uint(stride), NON_PRIVATE_POINTER
        return self.make(Code.CooperativeMatrixLoad, op.type, *self.places(region, 16, start), *layout)

    def on_tile_store(self, op: Op, start: int, tile: int) -> None:
        region, stride = op.attr
        layout = self.uint(0), self.uint(stride), NON_PRIVATE_POINTER
        self.do(Code.CooperativeMatrixStore, *self.places(region, 16, start), tile, *layout)

    def on_tile_multiply(self, op: Op, *tiles: int) -> int:
        return self.make(Code.CooperativeMatrixMulAdd, op.type, *tiles)

    on_tile_element = on_lane

    def on_tile_make(self, op: Op, *elements: int) -> int:
        tile = self.make(Code.CompositeConstruct, op.type, elements[0])
        for position, element in enumerate(elements[1:], 1):
            tile = self.make(Code.CompositeInsert, op.type, element, tile, position)
        return tile
