"""Compile cases for one pretend GPU, and print its compiler's statistics. spills.py starts it.

measure.py TARGET PRECISIONS CASE...
"""

import functools
import hashlib
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import targets
from cases import CASES

import anygpu
from anygpu.compile import segments
from anygpu.compile.spills import MOST_SPILLS
from anygpu.device.discovery import open_device
from anygpu.device.interface import DeviceInfo
from anygpu.device.transfers import DeferredError
from anygpu_models import zoo
from anygpu_shaders.ir.opcodes import Opcode

# How many iterations each compiler's estimate of cycles gives a loop, by how deeply it is nested.
ITERATIONS = {"anv": (10, 10, 10), "radv": (8, 4, 2)}
MAIN_LOOPS = "matrix", "attention", "winograd"
# As clinfo shows them: vector engines, the largest workgroup, the subgroup sizes.
INTEL_DEVICES = {"tgllp": (96, 512, [8, 16, 32]), "dg2": (512, 1024, [8, 16, 32]), "bmg": (160, 1024, [16, 32])}
INTEL_EXTENSIONS = "cl_khr_fp16 cl_khr_integer_dot_product"


class Statistics(NamedTuple):
    spills: int
    lanes: int
    cycles: int | None = None
    waves: int | None = None  # Resident on each SIMD.
    spills_in_loop: bool = False


def vulkan_statistics(device, pipeline, kernel):
    found = device.statistics(pipeline)
    assert {"Spilled VGPRs", "Spills", "Spill Count"} & set(found), f"the driver counts no spills: {found}"
    cycles = found.get("Inverse Throughput") or found.get("Cycles") or found.get("Cycle Count")
    lanes = kernel.subgroup_size or found.get("Max dispatch width", 64)
    return Statistics(device.spills(pipeline), lanes, cycles, found.get("Subgroups per SIMD"))


def binary_of(gpu, kernel):
    """Intel's compiler takes seconds over a kernel, so its output is kept."""
    command = targets.ocloc()
    source = targets.FOLDER / "compiled" / command[-1].name / gpu / f"{hashlib.sha256(kernel.code).hexdigest()}.cl"
    if not (binary := source.with_suffix(".bin")).exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_bytes(kernel.code)
        output = ["-out_dir", source.parent, "-output", binary.stem, "-output_no_suffix"]
        subprocess.run(
            [*command, "compile", "-q", "-file", source, "-device", gpu, "-options", "-w", *output], check=True
        )
    return binary


def disassembled(gpu, binary):
    with tempfile.TemporaryDirectory() as folder:
        command = [*targets.ocloc(), "disasm", "-file", binary, "-device", gpu, "-dump", folder]
        subprocess.run(command, check=True, capture_output=True)
        return next(Path(folder).glob(".text.anygpu_*.asm")).read_text()


def compile_with_ocloc(gpu, kernel, _cached):
    binary = binary_of(gpu, kernel)
    found = dict(re.findall(r"^\s+(simd_size|spill_size):\s+(\d+)", binary.read_text("latin1"), re.MULTILINE))
    register_bytes = 4 * INTEL_DEVICES[gpu][2][0]
    spills = -(-int(found.get("spill_size", 0)) // register_bytes)
    return Statistics(spills, int(found["simd_size"]), spills_in_loop=spills > 0 and spills_in_loop(gpu, binary)), b""


def spills_in_loop(gpu, binary):
    """Whether scratch memory is touched between a label and a jump back to it, or nowhere that can be seen."""
    text = disassembled(gpu, binary)
    labels = {match[1]: match.start() for match in re.finditer(r"^(L\d+):", text, re.MULTILINE)}
    loops = [range(labels[match[1]], match.start()) for match in re.finditer(r" (L\d+)\b", text)]
    accesses = [match.start() for match in re.finditer(r"scratch|\bss\[", text)]
    return not accesses or any(access in loop for access in accesses for loop in loops)


def pretend_intel_opencl(gpu):
    """A software driver holds the buffers, and nothing is launched."""
    from anygpu.device.opencl import runtime, setup

    engines, threads, sizes = INTEL_DEVICES[gpu]
    limits = {"max_compute_units": engines, "max_work_group_size": threads, "max_work_item_sizes": [threads]}
    limits |= {"local_mem_size": 65_536, "max_parameter_size": 2048, "single_fp_config": ~0, "profile": "FULL_PROFILE"}
    described = types.SimpleNamespace(
        **limits, extensions=INTEL_EXTENSIONS, platform=types.SimpleNamespace(name="Intel")
    )
    device = open_device("opencl")
    setup.intel_subgroup_sizes = lambda _: sizes
    device.capabilities = setup._capabilities(DeviceInfo("opencl:0", gpu, "discrete", "", setup.INTEL), described)
    device.compile = functools.partial(compile_with_ocloc, gpu)
    device.reports_spills, device.spills = True, lambda statistics: statistics.spills
    device.record = lambda commands: runtime.Recording([], commands, [])
    return device


def pretend(target):
    device = pretend_intel_opencl(target.gpu) if target.compiler == "ocloc" else open_device("vulkan")
    assert device.capabilities.architecture.name == target.family, device.capabilities.architecture.name
    DeferredError.fault = lambda _: None  # No kernel runs, so their status words hold anything.
    return device


def multiply_adds(block, kernel, iterations, depth=0):
    """Those in one thread's loops, counted as the compiler's estimate counts their cycles."""
    total = 0
    for op in block:
        if op.code is Opcode.LOOP and not op.attr:
            total += iterations[min(depth, 2)] * multiply_adds(op.body, kernel, iterations, depth + 1)
        elif op.body:
            repeats = op.args[0].attr if op.code is Opcode.LOOP else 1
            total += repeats * multiply_adds(op.body, kernel, iterations, depth)
        elif op.code is Opcode.MMA:
            matrix = kernel.capabilities.matrix
            total += matrix.m * matrix.n * matrix.k // matrix.subgroup_size
        elif op.code is Opcode.FMA and depth:
            total += 1
        elif op.code is Opcode.FMA_HALVES and depth:
            total += 2
    return total


def describe(kernel, found, compiler):
    parts = [f"{kernel.name:10} {kernel.workgroup_size:4} threads of {found.lanes:2} lanes", f"{found.spills} spilled"]
    if found.spills_in_loop:
        parts.append("in a loop")
    if kernel.uses_matrices:
        parts.append("MMA")
    if found.cycles and (count := multiply_adds(kernel.body, kernel, ITERATIONS[compiler])):
        parts.append(f"{1000 * found.cycles / (count * found.lanes):.0f} cycles for 1,000 multiply-adds")
    if found.waves:
        parts.append(f"{found.waves} waves")
    return ", ".join(parts)


def kept_kernels(api, name, precision):
    """Each kernel of a case's executables, with what the driver made of it."""
    model, feeds = CASES[name]() if name in CASES else zoo.fetch(name)
    session = anygpu.InferenceSession(model, api, precision, fallback=False)
    session.run(None, feeds)
    codes = [code for plan in session._model.plans for code in plan.executable.kernels]
    return {code: session._engine.pipelines.start(code).result() for code in codes}


def main(name, precisions, *cases):
    target, written, emit = targets.TARGETS[name], {}, segments.emit
    is_opencl = target.compiler == "ocloc"
    device = pretend(target)

    def emit_and_note(kernel, api):
        written[code := emit(kernel, api)] = kernel
        return code

    segments.emit = emit_and_note
    spills, failures = {}, 0
    for precision in precisions.split(","):
        for case in cases:
            for code, program in kept_kernels(device.info.api, case, precision).items():
                found = program if is_opencl else vulkan_statistics(device, program, code)
                fails = found.spills > MOST_SPILLS or found.spills_in_loop
                if fails or found.spills or (code.name in MAIN_LOOPS and code not in spills):
                    line = describe(written[code], found, target.compiler)
                    print(f"{'FAILED' if fails else '':6} {case:16} {precision} {line}", flush=True)
                spills[code] = found.spills
                failures += fails
    print(f"{name}: {len(spills)} kernels, of which the worst spills {max(spills.values())} registers")
    print(f"Passed over for spilling: {len(written) - len(spills)}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
