#!/usr/bin/env python3
"""Fail unless AMD's and Intel's compilers turn the packed-half kernels into float16 multiply-adds.

packed_halves.py [TARGET...]

Matrix units are off. Intel's GPUs do not take these kernels by themselves, so they are made to. Nothing is run.
"""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile

import measure
import targets
from offline_opencl import ASSEMBLY

from anygpu_kernels.conv.winograd import blocks

CASES = {"linear_minilm": "matrix", "conv3x3_small": "winograd", "attn_d32": "attention"}
INTEL_MAD = r"\bmad ?\(\S+\)\s+\S+(:hf|HF)\b"  # Each half has an instruction of its own.
AMD_FMA = r"v_pk_fmac?_f16"
INSTRUCTIONS = {"radv": AMD_FMA, "clang": AMD_FMA, "anv": INTEL_MAD, "ocloc": INTEL_MAD}
TARGETS = [name for name in targets.TARGETS if name != "renoir-opencl"]  # OpenCL does not tell Vega from older GCN.
PRINT_ASSEMBLY = {"RADV_DEBUG": "shaders", "INTEL_DEBUG": "cs"}


@contextlib.contextmanager
def standard_error_in(file):
    original = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)


def assembly_of(target, device, case, precision):
    """The assembly of a case's kernels, and their names."""
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        with standard_error_in(printed):
            kernels = measure.kept_kernels(device.info.api, case, precision)
        printed.seek(0)
        text = printed.read()
    if target.compiler in ASSEMBLY:
        text = "".join(ASSEMBLY[target.compiler](target.gpu, code) for code in kernels)
    return text, [code.name for code in kernels]


def check_here(name):
    target, failures = targets.TARGETS[name], 0
    device = measure.pretend(target)
    architecture = dataclasses.replace(device.capabilities.architecture, splits_halves=False)
    device.capabilities = dataclasses.replace(device.capabilities, architecture=architecture, matrix=None)
    device.reports_spills = False  # One candidate is enough.
    blocks.MARGIN = float("inf")  # Winograd, even where a GEMM would do better.
    for case, kernel in CASES.items():
        counts = {}
        for precision in ("fp32", "fp16"):
            text, kernels = assembly_of(target, device, case, precision)
            assert kernel in kernels, kernels
            counts[precision] = len(re.findall(INSTRUCTIONS[target.compiler], text))
        fails = counts["fp32"] or not counts["fp16"]
        print(f"{'FAILED' if fails else '':6} {name:16} {kernel:10} float16 multiply-adds: {counts}", flush=True)
        failures += bool(fails)
    return failures


def passes(name):
    return targets.succeeds(name, __file__, "--here", name, **PRINT_ASSEMBLY)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        sys.exit(check_here(sys.argv[2]))
    if failed := [name for name in sys.argv[1:] or TARGETS if not passes(name)]:
        sys.exit(f"Failed: {', '.join(failed)}")
