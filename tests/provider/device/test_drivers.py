"""Drivers that do what the specs allow and ours do not. The real driver is wrapped, with a few answers changed."""

import dataclasses
import functools
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace as Fake

import numpy as np
import pytest
from conftest import DEVICES
from support import build, check, i64, node, normal, plans_of, single
from test_weak_devices import run_python

import anygpu
from anygpu.device import discovery
from anygpu.device.interface import KernelCode

on_vulkan, on_opencl = (
    pytest.mark.parametrize("device", [name for name in DEVICES if name.startswith(api)]) for api in discovery.APIS
)
MB = 1 << 20


class Changed:
    """An object or a C library, with some attributes replaced."""

    def __init__(self, real, **changes):
        vars(self).update(changes, _real=real)

    def __getattr__(self, name):
        return getattr(self._real, name)


@pytest.fixture(autouse=True)
def fresh_drivers(monkeypatch):
    monkeypatch.setattr(discovery, "_opened", {})
    monkeypatch.setattr(discovery, "_discover", functools.cache(discovery._discover.__wrapped__))
    monkeypatch.delenv("ANYGPU_LIMITS", raising=False)


@pytest.fixture
def change(monkeypatch):
    """Replace attributes of what one of the runtimes' modules calls `name`."""

    def replace(module, name, **changes):
        module = pytest.importorskip(f"anygpu.device.{module}")
        monkeypatch.setattr(module, name, Changed(getattr(module, name), **changes))

    return replace


def negation(device):
    return check(device, *single("Neg", normal(3, 37)))


def test_drivers_are_never_given_freed_memory(device):
    """glibc spoils what is freed, so a struct that died before its call gives a crash or other capabilities."""
    script = f"from anygpu.device.discovery import open_device; print(open_device({device!r}).capabilities)"
    printed = run_python("-c", script, GLIBC_TUNABLES="glibc.malloc.tcache_count=0:glibc.malloc.perturb=165")
    assert printed.strip() == str(discovery.open_device(device).capabilities)


@on_vulkan
def test_vulkan_1_1_gets_its_features_from_extensions(device, monkeypatch):
    """The validation layer complains of a module whose extensions were not enabled."""
    from anygpu.device.vulkan import adapter, setup

    newest = discovery.open_device(device).capabilities
    for module in (adapter, setup):
        monkeypatch.setattr(module, "NEWEST", adapter.VULKAN_1_1)
    discovery._opened.clear()
    discovery._discover.cache_clear()
    assert discovery.open_device(device).capabilities == newest
    check(device, *single("Neg", np.arange(37, dtype=np.int8)))
    check(device, *single("Softmax", normal(5, 40)))


@on_vulkan
def test_kernels_may_reach_their_buffers_by_address(device, monkeypatch):
    """With every width of access, atomics, a status word, parameters, and a tensor in several bindings."""
    from anygpu.device.vulkan import features

    monkeypatch.setattr(features, "FASTER_BY_ADDRESS", {discovery.find_device(device).vendor_id})
    monkeypatch.setenv("ANYGPU_LIMITS", "binding_bytes=4096")
    if not discovery.open_device(device).capabilities.buffer_addresses:
        pytest.skip("the device has no buffer addresses")
    for dtype in (np.int8, np.float16, np.int64):
        check(device, *single("Neg", np.arange(37).astype(dtype)))
    check(device, *single("ScatterElements", np.ones(5, np.int32), i64(1, 1), np.int32([3, 4]), reduction="add"))
    feeds = {"x": normal(3, 700)}
    model = build(
        [node("Pad", "x pads", "p"), node("Softmax", "p")], feeds, {"pads": i64(0, 2, 0, 1)}, 21, {"x": {0: "n"}}
    )
    check(device, model, feeds)
    with pytest.raises(anygpu.Error, match="Gather"):
        anygpu.InferenceSession((case := single("Gather", normal(4), i64(9)))[0], device).run(None, case[1])


@on_vulkan
def test_a_portability_driver_is_listed_and_opened_as_one(device, change):
    """The loader hides MoltenVK from an instance that does not ask for it, and its subset must be enabled."""
    import vulkan as vk

    listing, subset, requests = "VK_KHR_portability_enumeration", "VK_KHR_portability_subset", {}

    def instance_request(flags, ppEnabledExtensionNames, **fields):
        requests.update(flags=flags, instance=ppEnabledExtensionNames)
        return vk.VkInstanceCreateInfo(**fields)

    def device_request(ppEnabledExtensionNames, **fields):
        requests.update(device=ppEnabledExtensionNames)
        return vk.VkDeviceCreateInfo(ppEnabledExtensionNames=list({*ppEnabledExtensionNames} - {subset}), **fields)

    def device_extensions(*arguments):
        names = [each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(*arguments)]
        return [Fake(extensionName=name) for name in [*names, subset]]

    change(
        "vulkan.setup",
        "vk",
        vkEnumerateInstanceExtensionProperties=lambda _: [Fake(extensionName=listing)],
        VkInstanceCreateInfo=instance_request,
        VkDeviceCreateInfo=device_request,
    )
    change("vulkan.adapter", "vk", vkEnumerateDeviceExtensionProperties=device_extensions)
    negation(device)
    assert requests["flags"] == vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
    assert requests["instance"] == [listing] and subset in requests["device"]


@on_vulkan
def test_a_device_that_cannot_compute_is_not_listed(device, change):
    change("vulkan.setup", "vk", vkGetPhysicalDeviceQueueFamilyProperties=lambda _: [Fake(queueFlags=4)])
    assert not discovery.devices("vulkan")


@on_vulkan
def test_a_loss_that_only_the_submit_reports(device, change):
    import vulkan as vk

    session = negation(device)
    lost = session._engine.device
    change(
        "vulkan.runtime",
        "lib",
        vkQueueSubmit=lambda queue, *a: (
            vk.VK_ERROR_DEVICE_LOST if queue == lost._queue else vk.lib.vkQueueSubmit(queue, *a)
        ),
    )
    with pytest.raises(anygpu.Error, match=r"the device was lost.*a new session opens it again"):
        session.run(None, {"x0": normal(3, 37)})
    assert negation(device)._engine.device is not lost


@on_vulkan
@pytest.mark.parametrize(("is_discrete", "largest", "tried"), [(True, 2 * MB, [1]), (False, 64 * MB, [2, 3])])
def test_an_integrated_gpu_goes_on_in_the_shared_heap(device, change, is_discrete, largest, tried):
    """Like AMD's: a small heap of the GPU's own, which is full, and types that need a feature."""
    import vulkan as vk

    from anygpu.device.vulkan.memory import DEVICE_LOCAL, MAPPABLE, Allocator

    coherent, asked = vk.VK_MEMORY_PROPERTY_DEVICE_COHERENT_BIT_AMD, []
    kinds = [(DEVICE_LOCAL | coherent, 0), (DEVICE_LOCAL, 0), (DEVICE_LOCAL | MAPPABLE, 0), (MAPPABLE, 1)]
    memory = Fake(
        memoryTypeCount=len(kinds),
        memoryTypes=[Fake(propertyFlags=flags, heapIndex=heap) for flags, heap in kinds],
        memoryHeaps=[Fake(size=2 * MB), Fake(size=64 * MB)],
    )

    def requirements(device, buffer, needs):
        needs.size, needs.memoryTypeBits = MB, 0b1111

    def allocate(device, request, *_):
        asked.append(request.memoryTypeIndex)
        return vk.VK_ERROR_OUT_OF_DEVICE_MEMORY

    handle = discovery.open_device(device).handle
    change("vulkan.memory", "vk", vkGetPhysicalDeviceMemoryProperties=lambda _: memory)
    change("vulkan.memory", "lib", vkGetBufferMemoryRequirements=requirements, vkAllocateMemory=allocate)
    allocator = Allocator(handle, None, 10, is_discrete)
    with pytest.raises(anygpu.Error, match="the device is out of memory"):
        allocator.on_device(MB, mapped=not is_discrete)
    assert (allocator.largest, asked) == (largest, tried)


@on_opencl
def test_memory_that_runs_out_at_first_use_is_freed_and_tried_again(device, change):
    from anygpu.device.opencl.runtime import OUT_OF_MEMORY

    session, statuses = negation(device), [0, OUT_OF_MEMORY[0]]
    change("opencl.runtime", "lib", clEnqueueMigrateMemObjects=lambda *_: statuses.pop())
    np.testing.assert_array_equal(session.upload(x := normal(9000)).numpy(), x)
    assert not statuses


@on_opencl
@pytest.mark.parametrize(("limit", "threads"), [(192, 128), (64, 64)])
def test_a_kernel_with_too_many_threads_is_built_again_smaller(device, change, limit, threads):
    """With the kernels of a GPU, whose workgroups are the large ones."""

    def at_most(kernel, device, name, size, value, written):
        value[0] = limit
        return 0

    change("opencl.runtime", "lib", clGetKernelWorkGroupInfo=at_most)
    opened = discovery.open_device(device)
    opened.limits_each_kernel = True
    opened.capabilities = dataclasses.replace(opened.capabilities, is_gpu=True)
    feeds = {"x": normal(40, 600)}
    model = build([node("Softmax", "x", "p"), node("MatMul", "p w")], feeds, {"w": normal(600, 40)})
    (plan,) = plans_of(check(device, model, feeds))
    assert max(kernel.workgroup_size for kernel in plan.executable.kernels) == threads


@on_opencl
def test_a_failed_build_shows_the_drivers_log(device):
    kernel = KernelCode("broken", b"kernel void anygpu_broken() { no_such_name = 1; }", 1, (), 0, False)
    with pytest.raises(anygpu.Error, match=r"broken: BUILD_PROGRAM_FAILURE. The driver's log: .*no_such_name"):
        discovery.open_device(device).compile(kernel, None)


@on_vulkan
@pytest.mark.parametrize(
    ("system", "given", "text"),
    [
        ("linux", ("radv", "Mesa 25.0.7", 0x1002, 1), "radv Mesa 25.0.7"),
        ("linux", ("", "", 0x10DE, 0x912C8100), "580.178.04"),
        ("win32", ("Intel", "Intel driver", 0x8086, 101 << 14 | 6449), "Intel 101.6449"),
        ("linux", ("", "", 0x8086, 22 << 22 | 3 << 12 | 6), "22.3.6"),
        ("linux", ("Adreno", "Build: 12\nDate: 3\n", 0x5143, 1), "Adreno Build: 12 Date: 3"),
    ],
)
def test_a_drivers_version_is_readable(device, change, system, given, text):
    from anygpu.device.vulkan.versions import driver_text

    assert "0x" not in discovery.find_device(device).driver
    change("vulkan.versions", "sys", platform=system)
    assert driver_text(*given) == text


@on_vulkan
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_loader_is_found_where_the_sdk_puts_it(device, tmp_path):
    """This system's loader stands in for a Mac's. The first that is found is not a library at all."""
    discovery.find_device(device)
    real = next(word for word in Path("/proc/self/maps").read_text().split() if "/libvulkan.so" in word)
    for prefix in ("sdk", "brew"):
        (tmp_path / prefix / "lib").mkdir(parents=True)
    (tmp_path / "sdk/lib/libvulkan.1.dylib").write_text("for another processor")
    copy = shutil.copy(real, tmp_path / "brew/lib/libvulkan.1.dylib")
    script = f"""
from anygpu.device import discovery
from anygpu.device.vulkan import loader
loader.import_binding(loader.macos_loaders())
print(discovery.open_device({device!r}).info.id, open("/proc/self/maps").read())
"""
    printed = run_python("-c", script, VULKAN_SDK=str(tmp_path / "sdk"), HOMEBREW_PREFIX=str(tmp_path / "brew"))
    assert printed.startswith("vulkan:") and str(copy) in printed and real not in printed


@on_opencl
def test_the_limits_of_the_embedded_profile(device):
    from anygpu.device.opencl.setup import _capabilities, _is_usable

    opened = discovery.open_device(device)
    assert _capabilities(opened.info, Changed(opened._device, max_parameter_size=256)).bindings == 15
    assert _is_usable(opened._device)
    assert not _is_usable(Changed(opened._device, local_mem_size=1024))
    assert not _is_usable(Changed(opened._device, max_work_group_size=64))
