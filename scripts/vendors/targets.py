"""The GPUs whose compilers run here without the hardware, and how to set each up from Debian's packages."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
FOLDER = Path(os.environ.get("ANYGPU_VENDORS_DIR") or HERE.parents[1] / ".venv/vendors").resolve()
STABLE, NEWEST = "trixie", "sid"
MESA = "mesa-vulkan-drivers", "mesa-drm-shim", "libdrm-dev"
LIBRARIES = "usr/lib/x86_64-linux-gnu"


class Target(NamedTuple):
    compiler: str  # Mesa's "radv" or "anv", Intel's "ocloc", or "clang" with ROCm's libraries, as in AMD's OpenCL.
    gpu: str  # As that compiler or its shim names it.
    family: str  # The architecture that anygpu must take it for.
    suite: str = NEWEST


class Statistics(NamedTuple):
    """What a compiler says of a kernel."""

    spills: int
    lanes: int
    cycles: int | None = None
    waves: int | None = None  # Resident on each SIMD.
    spills_in_loop: bool = False


TARGETS = {
    "a770": Target("anv", "0x56a0", "Intel Xe"),
    "a770-stable": Target("anv", "0x56a0", "Intel Xe", STABLE),
    "b580": Target("anv", "0xe20b", "Intel Xe2"),
    "iris-xe": Target("anv", "0x9a49", "Intel Xe"),
    "renoir": Target("radv", "renoir", "AMD GCN"),
    "rdna2": Target("radv", "navi21", "AMD RDNA2"),
    "rdna3": Target("radv", "navi31", "AMD RDNA3"),
    "rdna3-stable": Target("radv", "navi31", "AMD RDNA3", STABLE),
    "rdna4": Target("radv", "gfx1201", "AMD RDNA4"),
    "a770-opencl": Target("ocloc", "dg2", "Intel Xe"),
    "b580-opencl": Target("ocloc", "bmg", "Intel Xe2"),
    "iris-xe-opencl": Target("ocloc", "tgllp", "Intel Xe"),
    "renoir-opencl": Target("clang", "gfx90c", "AMD GCN", STABLE),
    "rdna3-opencl": Target("clang", "gfx1100", "AMD RDNA1", STABLE),  # OpenCL does not tell RDNA's generations apart.
}


def unpacked(name, suite, *packages):
    root = FOLDER / f"{name}-{suite}"
    if not (root / ".complete").exists():
        print(f"Unpacking from Debian {suite}: {', '.join(packages)}", flush=True)
        subprocess.run([HERE / "unpack", suite, root, *packages], check=True)
        (root / ".complete").touch()
    return root


def loader(root, *options):
    """The start of a command that runs a program on an unpacked suite's C library and other libraries."""
    path = os.pathsep.join(map(str, [root / LIBRARIES, root / LIBRARIES / "intel-opencl"]))
    return [root / LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", path, *options]


def ocloc():
    root = unpacked("ocloc", NEWEST, "intel-ocloc", "intel-opencl-icd")
    return [*loader(root), next(root.glob("usr/bin/ocloc-*"))]


def clang():
    root = unpacked("rocm", STABLE, "clang-17", "rocm-device-libs-17")
    resources = root / "usr/lib/llvm-17/lib/clang/17"
    paths = ["-resource-dir", resources, f"--rocm-device-lib-path={resources}/amdgcn/bitcode"]
    return [*loader(root), root / "usr/lib/llvm-17/bin/clang", "-fintegrated-cc1", *paths]


OPENCL_COMPILERS = {"ocloc": ocloc, "clang": clang}


def prepare(target):
    """Set the target up. Returns the start of a command that sees it, and that command's environment."""
    if target.compiler in OPENCL_COMPILERS:
        OPENCL_COMPILERS[target.compiler]()
        return [], {}
    root = unpacked("mesa", target.suite, *MESA)
    if target.compiler == "radv":
        driver, shim, variable = "radeon", root / LIBRARIES / "libamdgpu_noop_drm_shim.so", "AMDGPU_GPU_ID"
    else:
        driver, shim, variable = "intel", root / "pretend_intel.so", "PRETEND_INTEL"
        headers = ["-I", root / "usr/include/libdrm", "-idirafter", root / "usr/include"]
        subprocess.run(["cc", "-shared", "-fPIC", *headers, HERE / "pretend_intel.c", "-o", shim], check=True)
    environment = {
        variable: target.gpu,
        "VK_DRIVER_FILES": str(next(root.glob(f"usr/share/vulkan/icd.d/{driver}_icd*.json"))),
        "VK_INSTANCE_LAYERS": "",
        "MESA_SHADER_CACHE_DISABLE": "true",
        "MESA_VK_IGNORE_CONFORMANCE_WARNING": "true",
    }
    return loader(root, "--preload", shim), environment


def succeeds(name, script, *arguments, **variables):
    """Run a Python script that sees this target, with an empty cache and these environment variables."""
    command, environment = prepare(TARGETS[name])
    with tempfile.TemporaryDirectory() as cache:
        environment |= variables | {"ANYGPU_CACHE_DIR": cache}
        return (
            subprocess.run([*command, sys.executable, script, *arguments], env=os.environ | environment).returncode == 0
        )
