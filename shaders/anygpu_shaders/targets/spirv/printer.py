"""The SPIR-V printer: it turns each statement of a kernel into instructions."""

from __future__ import annotations

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.precision import precise_statements
from anygpu_shaders.ir.tree import Kernel, Op
from anygpu_shaders.ir.types import BOOL, F16, F32, F64, I32, U32, U64, Scalar, Words

from .function import Function
from .memory import NON_PRIVATE_POINTER, UNITS, Pointers
from .module import Capability, Code, Decoration, Scope, Storage, text, write

KINDS = ("float", "int", "uint", "bool")
BINARY = {
    Opcode.ADD: (Code.FAdd, Code.IAdd, Code.IAdd),
    Opcode.SUB: (Code.FSub, Code.ISub, Code.ISub),
    Opcode.MUL: (Code.FMul, Code.IMul, Code.IMul),
    Opcode.DIV: (Code.FDiv, Code.SDiv, Code.UDiv),
    Opcode.INDEX_ADD: (None, Code.IAdd),
    Opcode.INDEX_MUL: (None, Code.IMul),
    Opcode.NEG: (Code.FNegate,),
    Opcode.AND: (None, Code.BitwiseAnd, Code.BitwiseAnd, Code.LogicalAnd),
    Opcode.OR: (None, Code.BitwiseOr, Code.BitwiseOr, Code.LogicalOr),
    Opcode.XOR: (None, Code.BitwiseXor, Code.BitwiseXor, Code.LogicalNotEqual),
    Opcode.SHL: (None, Code.ShiftLeftLogical, Code.ShiftLeftLogical),
    Opcode.SHR: (None, Code.ShiftRightArithmetic, Code.ShiftRightLogical),
    Opcode.LT: (Code.FOrdLessThan, Code.SLessThan, Code.ULessThan),
    Opcode.LE: (Code.FOrdLessThanEqual, Code.SLessThanEqual, Code.ULessThanEqual),
    Opcode.EQ: (Code.FOrdEqual, Code.IEqual, Code.IEqual, Code.LogicalEqual),
    Opcode.NE: (Code.FUnordNotEqual, Code.INotEqual, Code.INotEqual, Code.LogicalNotEqual),
}
GLSL = {
    Opcode.ROUND: 2,
    Opcode.TRUNC: 3,
    Opcode.ABS: 4,
    Opcode.FLOOR: 8,
    Opcode.CEIL: 9,
    Opcode.EXP2: 29,
    Opcode.SQRT: 31,
    Opcode.RSQRT: 32,
    Opcode.FMA: 50,
    Opcode.PACK_HALVES: 58,
    Opcode.UNPACK_HALF: 62,
    Opcode.MIN: 79,
    Opcode.MAX: 80,
}
ATOMICS = {
    "and": Code.AtomicAnd, "or": Code.AtomicOr, "max": Code.AtomicUMax,
    "exchange": Code.AtomicExchange, "exchange_if": Code.AtomicCompareExchange,
}  # fmt: skip
CONTRACTIBLE = frozenset({Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV, Opcode.FMA})
SCALING = frozenset({Opcode.MUL, Opcode.DIV})
HANDLERS = {code: f"on_{code}" for code in Opcode}
BUILT_INS = {"group": 26, "thread": 29, "subgroup": 40, "lane": 41}
ACQUIRE_RELEASE_SHARED, MAKE_AVAILABLE_AND_VISIBLE = 0x108, 0x6000
PACKED_BYTES = 0
ALL_SIGNED = 0xF  # An MMA's three operands, and its result.
UNROLL, DONT_UNROLL = 1, 2
GL_COMPUTE, LOCAL_SIZE, PRESERVE_SPECIAL_FLOATS, ROUND_TO_NEAREST_EVEN = 5, 17, 4461, 4462
PRESERVE_SUBNORMALS = 4459


def _is_zero(op: Op) -> bool:
    return op.code is Opcode.CONSTANT and repr(op.attr) == "0.0"


class Printer(Function):
    """Prints one kernel. Each opcode that is in no table has a method, `on_` and its name."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel, self.pointers = kernel, Pointers(self, kernel)
        self.inputs: dict[str, int] = {}
        self.loop_exits: list[int] = []
        self.precise = precise_statements(kernel) if kernel.capabilities.slow_precise_maths else None  # None: all.
        self.converts_to_halves = kernel.capabilities.float16 and Opcode.PACK_HALVES in kernel.codes
        if kernel.uses_matrices:
            self.module.capabilities |= {Capability.CooperativeMatrix, Capability.VulkanMemoryModel}

    def binary(self) -> bytes:
        module, kernel = self.module, self.kernel
        self.block(kernel.body)
        main = module.new_id()
        write(module.names, Code.Name, main, *text(kernel.name))
        entry: list[int] = []
        write(entry, Code.EntryPoint, GL_COMPUTE, main, *text("main"), *self.inputs.values())
        write(entry, Code.ExecutionMode, main, LOCAL_SIZE, kernel.workgroup_size, 1, 1)
        for type in (F32, F64):
            if type in module.known and kernel.capabilities.preserves_special_floats:
                module.capabilities.add(Capability.SignedZeroInfNanPreserve)
                write(entry, Code.ExecutionMode, main, PRESERVE_SPECIAL_FLOATS, type.bits)
        if self.converts_to_halves:  # Some drivers want one rounding mode for all widths.
            module.capabilities.add(Capability.RoundingModeRTE)
            for type in (F16, F32, F64):
                if type in module.known:
                    write(entry, Code.ExecutionMode, main, ROUND_TO_NEAREST_EVEN, type.bits)
        if kernel.uses_packed_halves and kernel.capabilities.is_gpu:  # lavapipe keeps them, but does not promise to.
            module.capabilities.add(Capability.DenormPreserve)
            write(entry, Code.ExecutionMode, main, PRESERVE_SUBNORMALS, F16.bits)
        if self.converts_to_halves or kernel.uses_packed_halves:
            module.capabilities.add(Capability.SignedZeroInfNanPreserve)
            write(entry, Code.ExecutionMode, main, PRESERVE_SPECIAL_FLOATS, F16.bits)
        return module.assemble(entry, self.finish(main))

    def block(self, block: list[Op]) -> None:
        ids = self.ids
        for op in block:
            args = list(map(self.id_of, op.args))
            if op.code in BINARY or op.code in GLSL:
                ids[op] = self.arithmetic(op, args)
            else:
                ids[op] = getattr(self, HANDLERS[op.code])(op, *args)

    # Arithmetic

    def arithmetic(self, op: Op, args: list[int]) -> int:
        if op.code in BINARY:
            code = BINARY[op.code][KINDS.index(op.args[0].type.kind)]
            assert code is not None, f"{op.code} does not take {op.args[0].type}"
            if op.code in SCALING and not self.kernel.capabilities.is_gpu and any(map(_is_zero, op.args)):
                # lavapipe takes x * 0 for 0 and x / 0 for undefined, whatever x is, but does not recognise -0.
                args[0 if _is_zero(op.args[0]) else 1] = self.module.constant(op.type, -0.0)
                id = self.make(code, op.type, *args)
                self.module.decorate(id, Decoration.NoContraction)
                return self.make(Code.FNegate, op.type, id)
            id = self.make(code, op.type, *args)
        elif op.code in (Opcode.PACK_HALVES, Opcode.UNPACK_HALF):
            return self.halves(op, args)
        else:
            id = self.make(Code.ExtInst, op.type, self.module.glsl, GLSL[op.code], *args)
        if op.type.is_float and op.code in CONTRACTIBLE and (self.precise is None or op in self.precise):
            self.module.decorate(id, Decoration.NoContraction)
        return id

    def halves(self, op: Op, args: list[int]) -> int:
        pair, function = self.module.pair(F32), (self.module.glsl, GLSL[op.code])
        if op.code is Opcode.PACK_HALVES:
            singles = self.make(Code.CompositeConstruct, pair, *args)
            if self.converts_to_halves:
                return self.make(Code.Bitcast, U32, self.make(Code.FConvert, self.module.pair(F16), singles))
            return self.make(Code.ExtInst, U32, *function, singles)
        return self.make(Code.CompositeExtract, F32, self.make(Code.ExtInst, pair, *function, *args), op.attr)

    def on_select(self, op: Op, *args: int) -> int:
        return self.make(Code.Select, op.type, *args)

    def on_dot_bytes(self, op: Op, a: int, b: int, addend: int) -> int:
        self.module.capabilities |= {Capability.DotProduct, Capability.DotProductInput4x8BitPacked}
        return self.make(Code.IAdd, I32, self.make(Code.SDot, I32, a, b, PACKED_BYTES), addend)

    def on_fma_halves(self, op: Op, *words: int) -> int:
        pair = self.module.pair(F16)
        pairs = [self.make(Code.Bitcast, pair, word) for word in words]
        return self.make(Code.Bitcast, U32, self.make(Code.ExtInst, pair, self.module.glsl, GLSL[Opcode.FMA], *pairs))

    def on_sum_halves(self, op: Op, word: int) -> int:
        pair = self.make(Code.Bitcast, self.module.pair(F16), word)
        halves = [self.make(Code.CompositeExtract, F16, pair, position) for position in (0, 1)]
        return self.make(Code.FConvert, F32, self.make(Code.FAdd, F16, *halves))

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

    def on_workgroup_id(self, op: Op) -> int:
        return self.make(Code.Bitcast, I32, self.built_in("group", op.attr))

    def on_thread_id(self, op: Op) -> int:
        if not self.kernel.uses_subgroups:
            return self.make(Code.Bitcast, I32, self.built_in("thread"))
        # Vulkan does not promise that a subgroup's invocations have neighbouring local indices.
        self.module.capabilities.add(Capability.GroupNonUniform)
        first = self.make(Code.IMul, U32, self.built_in("subgroup"), self.uint(self.kernel.capabilities.subgroup_size))
        return self.make(Code.IAdd, I32, first, self.built_in(Opcode.LANE))

    def on_shuffle(self, op: Op, word: int) -> int:
        self.module.capabilities.add(Capability.GroupNonUniformShuffle)
        return self.make(Code.GroupNonUniformShuffleXor, U32, self.uint(Scope.Subgroup), word, self.uint(op.attr))

    def on_barrier(self, op: Op) -> None:
        scope = self.uint(Scope.Subgroup if op.attr else Scope.Workgroup)
        semantics = ACQUIRE_RELEASE_SHARED | MAKE_AVAILABLE_AND_VISIBLE * self.kernel.uses_matrices
        self.do(Code.ControlBarrier, scope, scope, self.uint(semantics))

    # Control flow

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

    def on_load(self, op: Op, _: int, mask: int | None = None) -> int:
        before, after = self.label, None if mask is None else self.branch_in(mask)
        region, size = op.attr[0], 4 * getattr(op.type, "count", 1)
        places, access = self.pointers.to(region, size, op.args[0]), self.pointers.access(region, size)
        parts = [self.make(Code.Load, op.type if len(places) == 1 else U32, place, *access) for place in places]
        loaded = parts[0] if len(parts) == 1 else self.make(Code.CompositeConstruct, op.type, *parts)
        if after is None:
            return loaded
        inside = self.label
        self.branch_out(after)
        return self.make(Code.Phi, op.type, loaded, inside, self.module.constant(op.type), before)

    def on_store(self, op: Op, _: int, *words: int) -> None:
        region, size = op.attr
        places = self.pointers.to(region, size, op.args[0])
        if size < 4:
            words = (self.make(Code.UConvert, UNITS[size], *words),)
        elif len(places) < len(words):
            words = (self.make(Code.CompositeConstruct, UNITS[size], *words),)
        for place, word in zip(places, words):
            self.do(Code.Store, place, word, *self.pointers.access(region, size))

    def on_atomic(self, op: Op, _: int, *operands: int) -> int:
        region, operation = op.attr
        everywhere = Scope.QueueFamily if self.kernel.uses_matrices else Scope.Device
        scope = Scope.Workgroup if region.space == "shared" else everywhere
        relaxed = [self.uint(0)] * len(operands)
        (place,) = self.pointers.to(region, 4, op.args[0])
        return self.make(ATOMICS[operation], U32, place, self.uint(scope), *relaxed, *reversed(operands))

    def on_read(self, op: Op, index: int) -> int:
        return self.make(Code.Load, op.type, self.pointers.private(op.attr[0], index))

    def on_assign(self, op: Op, index: int, value: int) -> None:
        self.do(Code.Store, self.pointers.private(op.attr[0], index), value)

    # Cooperative matrices

    def on_matrix_zero(self, op: Op) -> int:
        return self.make(Code.CompositeConstruct, op.type, self.module.constant(op.type.element, 0))

    def on_matrix_load(self, op: Op, _: int) -> int:
        region, stride, column_major = op.attr
        layout = self.uint(column_major), self.uint(stride), NON_PRIVATE_POINTER
        return self.make(Code.CooperativeMatrixLoad, op.type, *self.pointers.to(region, 16, op.args[0]), *layout)

    def on_matrix_store(self, op: Op, _: int, matrix: int) -> None:
        region, stride = op.attr
        layout = self.uint(0), self.uint(stride), NON_PRIVATE_POINTER
        self.do(Code.CooperativeMatrixStore, *self.pointers.to(region, 16, op.args[0]), matrix, *layout)

    def on_mma(self, op: Op, *matrices: int) -> int:
        signs = [] if op.type.element.is_float else [ALL_SIGNED]
        return self.make(Code.CooperativeMatrixMulAdd, op.type, *matrices, *signs)

    on_matrix_element = on_lane

    def on_matrix_pack(self, op: Op, *words: int) -> int:
        if op.type.element is F16:
            pairs = [self.make(Code.Bitcast, self.module.pair(F16), word) for word in words]
            elements = [self.make(Code.CompositeExtract, F16, pair, half) for pair in pairs for half in (0, 1)]
        else:  # NVIDIA's compiler does take words apart into bytes, and shifts cost it the least.
            parts = [self.make(Code.ShiftRightLogical, U32, word, self.uint(8 * n)) for word in words for n in range(4)]
            elements = [self.make(Code.SConvert, op.type.element, part) for part in parts]
        return self.on_matrix_make(op, *elements)

    def on_matrix_make(self, op: Op, *elements: int) -> int:
        matrix = self.make(Code.CompositeConstruct, op.type, elements[0])
        for position, element in enumerate(elements[1:], 1):
            matrix = self.make(Code.CompositeInsert, op.type, element, matrix, position)
        return matrix
