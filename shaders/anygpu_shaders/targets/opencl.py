"""Print a kernel as OpenCL C 1.2, with each vendor's own spelling of subgroups, and NVIDIA's MMAs as inline PTX."""

from __future__ import annotations

import math
from typing import Any

from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Kernel, Op, Region
from anygpu_shaders.ir.types import BOOL, F32, F64, I32, I64, U32, U64, MatrixType, Scalar, Words

NAMES = {BOOL: "bool", I32: "int", U32: "uint", I64: "long", U64: "ulong", F32: "float", F64: "double"}
# Bytes may alias anything in C, and vectors their own elements, so one buffer can be accessed in all of these.
UNITS = {1: "uchar", 2: "uchar2", 4: "uint", 8: "uint2", 16: "uint4"}
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE)"
PTX_SUBGROUP_BARRIER = '__asm__ volatile("bar.warp.sync -1;" ::: "memory")'
INFIX = {
    Opcode.ADD: "+",
    Opcode.SUB: "-",
    Opcode.MUL: "*",
    Opcode.DIV: "/",
    Opcode.AND: "&",
    Opcode.OR: "|",
    Opcode.XOR: "^",
    Opcode.SHL: "<<",
    Opcode.SHR: ">>",
    Opcode.LT: "<",
    Opcode.LE: "<=",
    Opcode.EQ: "==",
    Opcode.NE: "!=",
    Opcode.INDEX_ADD: "+",
    Opcode.INDEX_MUL: "*",
}
FUNCTIONS = {
    Opcode.NEG: "-",
    Opcode.ABS: "fabs",
    Opcode.FLOOR: "floor",
    Opcode.CEIL: "ceil",
    Opcode.TRUNC: "trunc",
    Opcode.ROUND: "rint",
    Opcode.SQRT: "sqrt",
    Opcode.RSQRT: "rsqrt",
    Opcode.EXP2: "exp2",
    Opcode.MIN: "fmin",
    Opcode.MAX: "fmax",
    Opcode.FMA: "fma",
    Opcode.DOT_BYTES: "dot_bytes",
    Opcode.FMA_HALVES: "fma_halves",
    Opcode.SUM_HALVES: "sum_halves",
    Opcode.PACK_HALVES: "pack_halves",
    Opcode.MMA: "tile_multiply",
}
ATOMICS = {
    "and": "atomic_and",
    "or": "atomic_or",
    "max": "atomic_max",
    "exchange": "atomic_xchg",
    "exchange_if": "atomic_cmpxchg",
}

PORTABLE_HALVES = """
uint pack_halves(float a, float b) { uchar4 h; vstore_half2_rte((float2)(a, b), 0, (half*)&h); return as_uint(h); }
float unpack_half(uint w, int i) { uchar4 h = as_uchar4(w); return vload_half(i, (const half*)&h); }
"""
# PoCL's own rounding casts to int, so a kernel that it sees rounding infinity is undefined, and loses its stores.
NATIVE_ROUNDING = "".join(
    f"#ifdef POCL_DEVICE_ADDRESS_BITS\n#undef {name}\n"
    f"#define {name}(x) __builtin_choose_expr(sizeof(x) == 4, __builtin_{name}f(x), __builtin_{name}(x))\n#endif\n"
    for name in ("rint", "floor", "ceil", "trunc")
)
NATIVE_HALVES = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
uint pack_halves(float a, float b) { return as_uint(convert_half2_rte((float2)(a, b))); }
float unpack_half(uint w, int i) { half2 h = as_half2(w); return i ? h.y : h.x; }
"""
NATIVE_PACKED = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
uint fma_halves(uint a, uint b, uint c) { return as_uint(fma(as_half2(a), as_half2(b), as_half2(c))); }
float sum_halves(uint w) { half2 h = as_half2(w); return h.x + h.y; }
"""
INTEL_SHUFFLE = """
#pragma OPENCL EXTENSION cl_intel_subgroups : enable
#define shuffle_xor intel_sub_group_shuffle_xor
"""
# A wave holds consecutive threads, and the instruction takes a lane's number in bytes.
AMD_SHUFFLE = """
uint shuffle_xor(uint w, int distance) {
  uint lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0u));
  return __builtin_amdgcn_ds_bpermute((lane ^ distance) * 4, w);
}
"""
PTX_HALVES = """
inline uint pack_halves(float a, float b) {
  uint w; __asm__("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(w) : "f"(a), "f"(b)); return w;
}
inline float unpack_half(uint w, int i) {
  float x; __asm__("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((ushort)(w >> 16 * i))); return x;
}
"""
PTX_PACKED = """
inline uint fma_halves(uint a, uint b, uint c) {
  uint r; __asm__("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r;
}
inline float sum_halves(uint w) {
  float x;
  __asm__("{.reg .f16 a, b; mov.b32 {a, b}, %1; add.rn.f16 a, a, b; cvt.f32.f16 %0, a;}" : "=f"(x) : "r"(w));
  return x;
}
"""
PTX_DOT = """
inline int dot_bytes(uint a, uint b, int c) {
  int r; __asm__("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r;
}
"""
# Intel's compiler has cl_khr_integer_dot_product in every version of the language, but declares it only in 3.0.
KHR_DOT = """
int __attribute__((overloadable)) dot_4x8packed_ss_int(uint a, uint b);
#define dot_bytes(a, b, c) as_int(as_uint(dot_4x8packed_ss_int(a, b)) + as_uint(c))
"""
PTX_SHUFFLE = """
inline uint shuffle_xor(uint w, int distance) {
  uint r; __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(r) : "r"(w), "r"(distance)); return r;
}
"""
PTX_MMA = """
#define TILE_LOAD(name, modifier) inline uint4 name(__local const uint4* row) { uint a, b, c, d; \\
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \\
    : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((uint)(size_t)row) : "memory"); return (uint4)(a, b, c, d); }
TILE_LOAD(tile_load, "")
TILE_LOAD(tile_load_transposed, ".trans")
#define TILE_MULTIPLY(T, held, form) inline T##4 half_tile_multiply(uint4 a, uint2 b, T##4 c) { \\
  T x = c.x, y = c.y, z = c.z, w = c.w; \\
  __asm__("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \\
    : held(x), held(y), held(z), held(w) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y)); \\
  return (T##4)(x, y, z, w); } \\
inline T##8 tile_multiply(uint4 a, uint4 b, T##8 c) { \\
  T##4 left = half_tile_multiply(a, b.lo, c.s0145), right = half_tile_multiply(a, b.hi, c.s2367); \\
  return (T##8)(left.lo, right.lo, left.hi, right.hi); }
"""
PTX_MMA_BY_OPERAND = {
    "float16": 'TILE_MULTIPLY(float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")\n',
    "int8x2": 'TILE_MULTIPLY(int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")\n',
}


def emit(kernel: Kernel) -> str:
    """Each binding is two arguments: a buffer, and an offset into it in 16-byte vectors."""
    if "opencl" not in kernel.printed:
        kernel.printed["opencl"] = _Printer(kernel).source()
    return kernel.printed["opencl"]


def _type(type: Any) -> str:
    if isinstance(type, MatrixType):
        return f"{NAMES[type.element]}8" if type.use == "c" else "uint4"
    return f"uint{type.count}" if isinstance(type, Words) else NAMES[type]


def _literal(number: Any, type: Scalar) -> str:
    if type is BOOL:
        return "true" if number else "false"
    if type.is_integer:
        if type is I32 and number > -(1 << 31):
            return f"({number})" if number < 0 else str(number)
        return f"({NAMES[type]}){number % (1 << type.bits)}u{'l' if type.bits == 64 else ''}"
    if not math.isfinite(number):
        return f"({NAMES[type]})({'NAN' if math.isnan(number) else 'INFINITY' if number > 0 else '-INFINITY'})"
    return f"({number!r}{'f' if type is F32 else ''})"


def _has_barrier(block: list[Op]) -> bool:
    return any(op.code is Opcode.BARRIER or _has_barrier(op.body or []) for op in block)


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.names: dict[Op, str] = {}
        self.regions = {region: f"{region.space}{number}" for number, region in enumerate(kernel.regions)}
        self.on_gpu, self.on_nvidia = kernel.capabilities.is_gpu, kernel.capabilities.ptx > 0
        self.on_amd = kernel.capabilities.architecture.vendor == "AMD"
        self.has_intel_subgroups = kernel.uses_subgroups and not (self.on_nvidia or self.on_amd)

    def source(self) -> str:
        kernel, arguments = self.kernel, []
        for region, name in self.regions.items():
            if region.space == "shared":
                self.lines.append(f"  __local uint4 {name}[{region.length}];")
            elif region.space == "private":
                self.lines.append(f"  {_type(region.type)} {name}[{region.length}];")
            else:
                restrict = "" if region.paced else "restrict "
                arguments += [f"{self.space(region)} uint4* {restrict}{name}", f"uint {name}_start"]
                self.lines.append(f"  {name} += {name}_start;")
        self.block(kernel.body, "  ")
        attribute = f"__attribute__((reqd_work_group_size({kernel.workgroup_size}, 1, 1)))"
        if self.has_intel_subgroups:
            attribute += f" __attribute__((intel_reqd_sub_group_size({kernel.capabilities.subgroup_size})))"
        head = f"__kernel {attribute}\nvoid anygpu_{kernel.name}({', '.join(arguments)}) {{"
        return "\n".join([self.prelude(), head, *self.lines, "}\n"])

    def prelude(self) -> str:
        codes, device = self.kernel.codes, self.kernel.capabilities
        parts = ["#pragma OPENCL FP_CONTRACT OFF\n"]
        if device.float64:
            parts.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n")
        if not device.is_gpu and codes & {Opcode.ROUND, Opcode.FLOOR, Opcode.CEIL, Opcode.TRUNC}:
            parts.append(NATIVE_ROUNDING)
        if codes & {Opcode.PACK_HALVES, Opcode.UNPACK_HALF}:
            parts.append(PTX_HALVES if device.ptx >= 8 else NATIVE_HALVES if device.float16 else PORTABLE_HALVES)
        if self.kernel.uses_packed_halves:
            parts.append(PTX_PACKED if self.on_nvidia else NATIVE_PACKED)
        if Opcode.DOT_BYTES in codes:
            parts.append(PTX_DOT if self.on_nvidia else KHR_DOT)
        if Opcode.SHUFFLE in codes:
            parts.append(PTX_SHUFFLE if self.on_nvidia else AMD_SHUFFLE if self.on_amd else INTEL_SHUFFLE)
        if self.kernel.uses_matrices:
            assert device.matrix
            parts += [PTX_MMA, PTX_MMA_BY_OPERAND[device.matrix.operand_type]]
        return "".join(parts)

    @staticmethod
    def space(region: Region) -> str:
        return "__local" if region.space == "shared" else "__global" if region.written else "__global const"

    def place(self, region: Region, size: int, slot: str) -> str:
        name = self.regions[region]
        return f"{name}[{slot}]" if size == 16 else f"(({self.space(region)} {UNITS[size]}*){name})[{slot}]"

    def block(self, block: list[Op], indent: str) -> None:
        for op in block:
            args = [_literal(arg.attr, arg.type) if arg.code is Opcode.CONSTANT else self.names[arg] for arg in op.args]
            name = self.names[op] = f"v{len(self.names)}"
            if op.body is None:
                line = self.statement(op, args) if op.type is None else self.definition(op, name, args)
                self.lines.append(f"{indent}{line};")
                continue
            if op.code is Opcode.IF:
                self.lines.append(f"{indent}if ({args[0]}) {{")
            else:
                self.lines.append(f"{indent}#pragma unroll{'' if op.attr and self.on_gpu else ' 1'}")
                self.lines.append(f"{indent}for (int {name} = 0; {name} < {args[0]}; {name}++) {{")
            self.block(op.body, indent + "  ")
            if op.code is Opcode.IF and not self.on_gpu and _has_barrier(op.body):
                # Without it, PoCL lets the first thread decide the last branch in here for the whole workgroup.
                self.lines.append(f"{indent}  {BARRIER};")
            self.lines.append(indent + "}")

    def statement(self, op: Op, args: list[str]) -> str:
        match op.code:
            case Opcode.STORE:
                region, size = op.attr
                value = f"as_uchar2((ushort){args[1]})" if size == 2 else f"({UNITS[size]})({', '.join(args[1:])})"
                return f"{self.place(region, size, args[0])} = {value}"
            case Opcode.ASSIGN:
                return f"{self.regions[op.attr[0]]}[{args[0]}] = {args[1]}"
            case Opcode.BARRIER:
                return PTX_SUBGROUP_BARRIER if op.attr and self.on_nvidia else BARRIER
            case Opcode.BREAK:
                return "break"
        raise NotImplementedError(op.code)

    def definition(self, op: Op, name: str, args: list[str]) -> str:
        return f"const {_type(op.type)} {name} = {self.expression(op, args)}"

    def expression(self, op: Op, args: list[str]) -> str:
        code, type = op.code, _type(op.type)
        if code in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.SHL) and op.type.kind == "int":
            # Signed overflow is undefined in C.
            return f"({type})((u{type}){args[0]} {INFIX[code]} (u{type}){args[1]})"
        if self.on_nvidia and op.type is F32 and code in (Opcode.EXP2, Opcode.RSQRT, Opcode.SQRT, Opcode.DIV):
            # Several times faster. The spec promises no accuracy, but NVIDIA's is Vulkan's, which is enough.
            return f"native_{'divide' if code == 'div' else code}({', '.join(args)})"
        if code in INFIX:
            return f"{args[0]} {INFIX[code]} {args[1]}"
        if code in FUNCTIONS:
            return f"{FUNCTIONS[code]}({', '.join(args)})"
        match code:
            case Opcode.SELECT:
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case Opcode.CONVERT:
                return f"({type}){args[0]}"
            case Opcode.BITCAST:
                return f"as_{type}({args[0]})"
            case Opcode.WORD:
                return f"as_uint2({args[0]}).s{op.attr}"
            case Opcode.JOIN:
                return f"as_{type}((uint2)({args[0]}, {args[1]}))"
            case Opcode.LANE | Opcode.MATRIX_ELEMENT:
                return f"{args[0]}.s{op.attr}"
            case Opcode.UNPACK_HALF:
                return f"unpack_half({args[0]}, {op.attr})"
            case Opcode.THREAD_ID if self.has_intel_subgroups:
                return f"get_sub_group_id() * {self.kernel.capabilities.subgroup_size} + get_sub_group_local_id()"
            case Opcode.THREAD_ID:
                return "get_local_id(0)"
            case Opcode.WORKGROUP_ID:
                return f"get_group_id({op.attr})"
            case Opcode.READ:
                return f"{self.regions[op.attr[0]]}[{args[0]}]"
            case Opcode.LOAD:
                place = self.place(op.attr[0], 4 * getattr(op.type, "count", 1), args[0])
                return f"{args[1]} ? {place} : ({type})(0)" if len(args) > 1 else place
            case Opcode.ATOMIC:
                return f"{ATOMICS[op.attr[1]]}(&{self.place(op.attr[0], 4, args[0])}, {', '.join(args[1:])})"
            case Opcode.SHUFFLE:
                return f"shuffle_xor({args[0]}, {op.attr})"
            case Opcode.MATRIX_ZERO:
                return f"({type})(0)"
            case Opcode.MATRIX_MAKE:
                return f"({type})({', '.join(args)})"
            case (
                Opcode.MATRIX_PACK
            ):  # PTX takes the left operand's 8 x 8 blocks down first, and the right one's across.
                return f"(uint4)({', '.join(args[n] for n in ((0, 2, 1, 3) if op.type.use == 'a' else range(4)))})"
            case Opcode.MATRIX_LOAD:
                return self.matrix_load(op, args[0])
        raise NotImplementedError(code)

    def matrix_load(self, op: Op, start: str) -> str:
        """Each lane names one row of one of the matrix's four 8 x 8 blocks, which go down first."""
        region, stride, column_major = op.attr
        lane = "(int)get_local_id(0)"
        if column_major:
            row = f"({lane} % 8 + {lane} / 16 % 2 * 8) * {stride} + {lane} / 8 % 2"
        else:
            row = f"{lane} % 16 * {stride} + {lane} / 16 % 2"
        function = "tile_load_transposed" if column_major == (op.type.use == "a") else "tile_load"
        return f"{function}({self.regions[region]} + ({row}) + {start})"
