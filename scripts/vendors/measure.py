"""Compile cases for one pretend GPU, and print its compiler's statistics. spills.py starts it.

measure.py TARGET PRECISIONS CASE...
"""

import os
import sys

import targets
from cases import case_named
from offline_opencl import PRETEND
from targets import Statistics

import anygpu
from anygpu.compile import segments
from anygpu.compile.spills import MOST_SPILLS
from anygpu.device.discovery import open_device
from anygpu.device.transfers import DeferredError
from anygpu_shaders.ir.opcodes import Opcode

# How many iterations each compiler's estimate of cycles gives a loop, by how deeply it is nested.
ITERATIONS = {"anv": (10, 10, 10), "radv": (8, 4, 2)}
MAIN_LOOPS = "matrix", "attention", "winograd"


def vulkan_statistics(device, pipeline, kernel):
    found = device.statistics(pipeline)
    assert {"Spilled VGPRs", "Spills", "Spill Count"} & set(found), f"the driver counts no spills: {found}"
    cycles = found.get("Inverse Throughput") or found.get("Cycles") or found.get("Cycle Count")
    lanes = kernel.subgroup_size or found.get("Max dispatch width", 64)
    return Statistics(device.spills(pipeline), lanes, cycles, found.get("Subgroups per SIMD"))


def pretend(target):
    device = PRETEND[target.compiler](target.gpu) if target.compiler in PRETEND else open_device("vulkan")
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
    model, feeds = case_named(name)
    os.environ.pop("ANYGPU_CHECK_MEMORY", None)  # A pretend GPU runs nothing, so its memory cannot be checked.
    session = anygpu.InferenceSession(model, api, precision, fallback=False)
    session.run(None, feeds)
    codes = [code for plan in session._model.plans for code in plan.executable.kernels]
    return {code: session._engine.pipelines.start(code).result() for code in codes}


def main(name, precisions, *cases):
    target, written, emit = targets.TARGETS[name], {}, segments.emit
    is_opencl = target.compiler in PRETEND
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
