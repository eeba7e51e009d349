"""Pretend OpenCL GPUs: the vendor's offline compiler builds the kernels, and a software driver holds the buffers."""

import functools
import hashlib
import re
import subprocess
import tempfile
import types
from pathlib import Path

import targets
from targets import Statistics

from anygpu.device.discovery import open_device
from anygpu.device.families import AMD, INTEL
from anygpu.device.interface import DeviceInfo
from anygpu.device.opencl import runtime, setup

# As clinfo shows them: vector engines, the largest workgroup, the subgroup sizes.
INTEL_DEVICES = {"tgllp": (96, 512, [8, 16, 32]), "dg2": (512, 1024, [8, 16, 32]), "bmg": (160, 1024, [16, 32])}
AMD_DEVICES = {"gfx90c": (8, 64), "gfx1100": (48, 32)}  # Compute units, and the lanes of a wave.


def source_file(compiler, gpu, kernel):
    """These compilers take seconds over a kernel, so their output is kept beside this file."""
    source = targets.FOLDER / "compiled" / compiler / gpu / f"{hashlib.sha256(kernel.code).hexdigest()}.cl"
    source.parent.mkdir(parents=True, exist_ok=True)
    source.write_bytes(kernel.code)
    return source


def amd_assembly(gpu, kernel):
    source = source_file("clang-17", gpu, kernel)
    if not (assembly := source.with_suffix(".s")).exists():
        options = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={gpu}", "-cl-std=CL1.2", "-O3", "-w", "-S"]
        subprocess.run([*targets.clang(), *options, source, "-o", assembly], check=True)
    return assembly.read_text()


def compile_with_clang(gpu, kernel, _cached):
    found = dict(re.findall(r"(vgpr_spill_count|wavefront_size|Occupancy): +(\d+)", amd_assembly(gpu, kernel)))
    return Statistics(int(found["vgpr_spill_count"]), int(found["wavefront_size"]), waves=int(found["Occupancy"])), b""


def binary_of(gpu, kernel):
    command = targets.ocloc()
    source = source_file(command[-1].name, gpu, kernel)
    if not (binary := source.with_suffix(".bin")).exists():
        output = ["-out_dir", source.parent, "-output", binary.stem, "-output_no_suffix"]
        subprocess.run(
            [*command, "compile", "-q", "-file", source, "-device", gpu, "-options", "-w", *output], check=True
        )
    return binary


def intel_assembly(gpu, kernel):
    with tempfile.TemporaryDirectory() as folder:
        command = [*targets.ocloc(), "disasm", "-file", binary_of(gpu, kernel), "-device", gpu, "-dump", folder]
        subprocess.run(command, check=True, capture_output=True)
        return next(Path(folder).glob(".text.anygpu_*.asm")).read_text()


def compile_with_ocloc(gpu, kernel, _cached):
    binary = binary_of(gpu, kernel)
    found = dict(re.findall(r"^\s+(simd_size|spill_size):\s+(\d+)", binary.read_text("latin1"), re.MULTILINE))
    register_bytes = 4 * INTEL_DEVICES[gpu][2][0]
    spills = -(-int(found.get("spill_size", 0)) // register_bytes)
    return Statistics(spills, int(found["simd_size"]), spills_in_loop=spills > 0 and spills_in_loop(gpu, kernel)), b""


def spills_in_loop(gpu, kernel):
    """Whether scratch memory is touched between a label and a jump back to it, or nowhere that can be seen."""
    text = intel_assembly(gpu, kernel)
    labels = {match[1]: match.start() for match in re.finditer(r"^(L\d+):", text, re.MULTILINE)}
    loops = [range(labels[match[1]], match.start()) for match in re.finditer(r" (L\d+)\b", text)]
    accesses = [match.start() for match in re.finditer(r"scratch|\bss\[", text)]
    return not accesses or any(access in loop for access in accesses for loop in loops)


def pretend_intel(gpu):
    engines, threads, sizes = INTEL_DEVICES[gpu]
    setup.intel_subgroup_sizes = lambda _: sizes
    extensions = "cl_khr_fp16 cl_khr_integer_dot_product"
    device = pretend(gpu, INTEL, compile_with_ocloc, threads, extensions=extensions, max_compute_units=engines)
    device.reports_spills = True
    return device


def pretend_amd(gpu):
    units, lanes = AMD_DEVICES[gpu]
    described = {"max_compute_units": units, "wavefront_width_amd": lanes, "driver_version": "3614.0 (HSA1.1,LC)"}
    return pretend(
        gpu, AMD, compile_with_clang, 256, extensions="cl_khr_fp16 cl_amd_device_attribute_query", **described
    )


def pretend(gpu, vendor, compiler, threads, **properties):
    """Nothing is launched on it."""
    described = types.SimpleNamespace(
        name=gpu,
        platform=types.SimpleNamespace(name="pretend"),
        profile="FULL_PROFILE",
        max_work_group_size=threads,
        max_work_item_sizes=[threads],
        local_mem_size=65_536,
        max_parameter_size=2048,
        single_fp_config=~0,
        **properties,
    )
    device = open_device("opencl")
    device.capabilities = setup._capabilities(DeviceInfo("opencl:0", gpu, "discrete", "", vendor), described)
    assert device.capabilities.subgroup_size
    device.compile = functools.partial(compiler, gpu)
    device.spills = lambda statistics: statistics.spills
    device.record = lambda commands: runtime.Recording([], commands, [])
    return device


PRETEND = {"ocloc": pretend_intel, "clang": pretend_amd}
ASSEMBLY = {"ocloc": intel_assembly, "clang": amd_assembly}
