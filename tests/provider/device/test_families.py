"""Telling architectures apart, and what follows from them."""

from types import SimpleNamespace

import pytest

from anygpu.device.families import AMD, APPLE, INTEL, NVIDIA, Telltales, architecture_of
from anygpu.device.interface import DeviceInfo
from anygpu.device.opencl import setup
from anygpu.device.vulkan.statistics import spilled_registers

QUALCOMM = 0x5143


@pytest.mark.parametrize(
    ("vendor", "telltales", "name", "has_matrix"),
    [
        (NVIDIA, Telltales(32, True, True, True), "NVIDIA", True),
        (AMD, Telltales(64, True), "AMD GCN", False),
        (AMD, Telltales(32, True, waves_per_simd=20), "AMD RDNA1", False),
        (AMD, Telltales(32, True, waves_per_simd=16), "AMD RDNA2", False),
        (AMD, Telltales(32, True, True), "AMD RDNA3", True),
        (AMD, Telltales(32, True, True, pci_id=0x7550), "AMD RDNA4", True),
        (AMD, Telltales(32, True, True, float8=True), "AMD RDNA4", True),
        (AMD, Telltales(), "unknown", False),
        (INTEL, Telltales(8), "Intel Gen9", False),
        (INTEL, Telltales(8, True, True), "Intel Xe", False),
        (INTEL, Telltales(16, True, True), "Intel Xe2", True),
        (APPLE, Telltales(), "Apple", False),
        (QUALCOMM, Telltales(64, True), "unknown", False),
    ],
)
def test_families(vendor, telltales, name, has_matrix):
    found = architecture_of(DeviceInfo("vulkan:0", "", "integrated", "", vendor), telltales)
    assert (found.name, bool(found.matrix), found.unified_memory) == (name, has_matrix, True)


def opencl_capabilities(vendor, extensions, **more):
    device = SimpleNamespace(
        extensions=extensions,
        platform=SimpleNamespace(name=""),
        max_work_group_size=1024,
        max_work_item_sizes=[1024],
        local_mem_size=65_536,
        max_parameter_size=2048,
        single_fp_config=~0,
        profile="FULL_PROFILE",
        **more,
    )
    return setup._capabilities(DeviceInfo("opencl:0", "", "discrete", "", vendor), device)


@pytest.mark.parametrize(
    ("name", "driver", "wave", "lanes"),
    [
        ("gfx90c:xnack-", "3614.0 (HSA1.1,LC)", 64, 64),
        ("gfx1030", "3516.0 (PAL,LC)", 32, 32),
        ("gfx1030", "3516.0 (PAL,LC)", 64, 0),
        ("gfx902", "3584.0 (PAL,HSAIL)", 64, 0),
        ("Ellesmere", "3224.5", 64, 0),
    ],
)
def test_amds_opencl_has_subgroups_with_its_llvm_compiler(name, driver, wave, lanes):
    described = {"name": name, "driver_version": driver, "wavefront_width_amd": wave, "max_compute_units": 36}
    assert opencl_capabilities(AMD, "cl_amd_device_attribute_query", **described).subgroup_size == lanes


@pytest.mark.parametrize(("engines", "sizes", "cores"), [(512, [8, 16, 32], 32), (160, [16, 32], 20)])
def test_intels_opencl_counts_vector_engines_and_has_subgroups(monkeypatch, engines, sizes, cores):
    monkeypatch.setattr(setup, "intel_subgroup_sizes", lambda _: sizes)
    found = opencl_capabilities(INTEL, "cl_khr_fp16 cl_khr_integer_dot_product", max_compute_units=engines)
    assert (found.compute_units, found.subgroup_size, found.float16, found.matrix) == (cores, sizes[0], True, None)


def test_each_drivers_word_for_spills():
    reports = [{"Spilled VGPRs": 7, "Spilled SGPRs": 30}, {"Spills": 7, "Fills": 9}, {"scratchMemUsageInBytes": 28}]
    assert [spilled_registers(each) for each in [*reports, {"Register Count": 255}]] == [7, 7, 7, 0]
