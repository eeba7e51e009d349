"""Tests that take `device` run on the best device of each API.

Every test also runs under Vulkan's validation layers, and its SPIR-V goes through spirv-val, if those are installed.
test_spirv.py shows that both are at work.
"""

import os
import shutil
import subprocess
import tempfile
import uuid
import weakref
import zlib
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Importing onnxruntime starts a thread that hangs a forked child's exit.

import pytest
from hypothesis import HealthCheck, settings
from random_graphs import compiles_slowly

from anygpu import opening
from anygpu.compile import segments
from anygpu.device.discovery import open_device
from anygpu.executable.store import Store
from anygpu_graph.symbolic.sizes import key_of
from anygpu_kernels.codegen.reuse import KernelCache
from anygpu_shaders.ir.text import format_kernel
from anygpu_shaders.ir.tree import Builder
from anygpu_shaders.ir.verifier import verify
from anygpu_shaders.targets import spirv

SCRATCH = tempfile.TemporaryDirectory(prefix="anygpu-tests-")
VALIDATION_LOG = Path(SCRATCH.name, "validation.log")
DEVICES = os.environ.get("ANYGPU_TEST_DEVICES", "vulkan,opencl").split(",")
# PoCL takes a third of a second over each kernel, so it runs a sample of the operators that only compose other kernels.
SAMPLED = {
    f"test_{name}.py"
    for name in ("attention", "einsum", "microsoft_fused", "opsets", "quantizing", "resizing", "sequences")
}
# These add hardly a kernel of their own. PoCL runs one in 12, and one in 3 with ANYGPU_TEST_ALL.
THINLY_SAMPLED = {
    f"test_{name}.py"
    for name in ("integer_to_float", "optimizer_outputs", "qlinear", "qordered", "tensor_sequences", "trimming")
}
SAMPLED |= {"test_experts.py", "test_host_caches.py", "test_hybrid_layers.py"}
THINLY_SAMPLED |= {"test_integer_gemm.py", "test_qdq.py"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=12, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    layer_settings = Path(SCRATCH.name, "vk_layer_settings.txt")
    layer_settings.write_text(
        f"khronos_validation.log_filename = {VALIDATION_LOG}\n"
        "khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG\n"
        "khronos_validation.report_flags = error,warn\n"
        "khronos_validation.enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT\n"
    )
    search_path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]  # Child processes use the helpers too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    os.environ["VK_LAYER_SETTINGS_PATH"] = str(layer_settings)
    os.environ.setdefault("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
    os.environ.setdefault("ANYGPU_CACHE_DIR", str(Path(SCRATCH.name, "cache")))


def one_in(file):
    """How sparse PoCL's sample of a file's tests is."""
    if os.environ.get("ANYGPU_TEST_ALL"):
        return 3 if file in THINLY_SAMPLED else 1
    return 12 if file in THINLY_SAMPLED else 3 if file in SAMPLED else 1


def pytest_runtest_setup(item):
    device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    if device and zlib.crc32(item.name.encode()) % one_in(item.path.name) and compiles_slowly(device):
        pytest.skip("PoCL compiles slowly, so it takes a sample: ANYGPU_TEST_ALL=1 runs more")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if "the device has no float64" in str(error) and not all(open_device(d).capabilities.float64 for d in DEVICES):
            pytest.skip("the device has no float64, or ANYGPU_LIMITS has turned it off")
        raise


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    return request.param


class Checkers:
    """Each method returns what its checker has found since the last call."""

    def __init__(self):
        self.modules, self.seen, self.log_position = [], set(), 0

    def note(self, module):
        if hash(module) not in self.seen:
            self.seen.add(hash(module))
            self.modules.append(module)
        return module

    def spirv_complaints(self):
        modules, self.modules = self.modules, []
        if not shutil.which("spirv-val"):
            return ""
        command = ["spirv-val", "--target-env", "vulkan1.1", "-"]
        results = [subprocess.run(command, input=module, capture_output=True) for module in modules]
        return "".join(f"spirv-val: {each.stderr.decode()}" for each in results if each.returncode)

    def layer_complaints(self):
        log = VALIDATION_LOG.read_bytes() if VALIDATION_LOG.exists() else b""
        start, self.log_position = self.log_position, len(log)
        return log[start:].decode()


@pytest.fixture(autouse=True, scope="session")
def checkers():
    checkers, emit = Checkers(), spirv.emit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spirv, "emit", lambda *arguments: checkers.note(emit(*arguments)))
        yield checkers


@pytest.fixture(autouse=True, scope="session")
def verified_kernels():
    """Every kernel goes through the IR's verifier as it is finished."""
    finish = Builder.finish

    def finish_and_verify(builder):
        kernel = finish(builder)
        verify(kernel)
        return kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Builder, "finish", finish_and_verify)
        yield


@pytest.fixture(autouse=True, scope="session")
def checked_reuse():
    """The first time that a kernel serves another fusion group, that group's own is written too, and must match."""
    rebind, checked = KernelCache.rebind, weakref.WeakKeyDictionary()

    def described(dispatch):
        sizes = key_of((*dispatch.workgroups, *dispatch.parameters, dispatch.flops))
        return format_kernel(dispatch.kernel), sizes, dispatch.bindings, dispatch.faults

    def rebind_and_compare(cache, first, dispatch, own, group):
        reused = rebind(cache, first, dispatch, own, group)
        if id(dispatch) not in checked.setdefault(cache, set()):
            checked[cache].add(id(dispatch))
            assert described(reused) == described(cache.write(group))
        return reused

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelCache, "rebind", rebind_and_compare)
        yield


@pytest.fixture(autouse=True)
def separate_executables(request):
    """Tests patch the compiler, so no session finds another's executables, unless it asks for `shared_executables`.

    Every executable is still read back from the cache, and must be what was written.
    """
    write = Store.write_executable

    def write_and_read_back(store, executable):
        key = write(store, executable)
        assert store._key is None or store.read_executable(key) == executable
        return key

    with pytest.MonkeyPatch.context() as patch:
        if "shared_executables" not in request.fixturenames:
            patch.setattr(opening, "module_key", lambda *_: uuid.uuid4().hex)
            if request.path.name != "test_cache.py":  # Its caches cannot be written.
                patch.setattr(Store, "write_executable", write_and_read_back)
        yield


@pytest.fixture
def shared_executables(tmp_path, monkeypatch):
    """An empty cache, which the test's sessions and child processes share."""
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(folder := tmp_path / "cache"))
    return folder


@pytest.fixture
def written_kernels(monkeypatch):
    """The kernel IR of whatever the test compiles."""
    kernels, emit = [], segments.emit
    monkeypatch.setattr(segments, "emit", lambda kernel, api: kernels.append(kernel) or emit(kernel, api))
    return kernels


@pytest.fixture(autouse=True)
def checkers_are_silent(checkers):
    yield
    assert not checkers.spirv_complaints() + checkers.layer_complaints()


@pytest.fixture(scope="module")
def guarded_memory():
    """Runs are rehearsed between guard bytes. It costs a third more time, so only some files ask for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYGPU_CHECK_MEMORY", os.environ.get("ANYGPU_CHECK_MEMORY", "1"))
        yield


@pytest.fixture
def unguarded_memory():
    """For tests that count copies or waits, which rehearsals would add to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ANYGPU_CHECK_MEMORY", raising=False)
        yield
