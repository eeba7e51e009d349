"""Choosing a device on machines of every kind. The drivers are replaced by lists of devices."""

from types import SimpleNamespace as Fake

import pytest

import anygpu
from anygpu.device import advice, discovery
from anygpu.device.interface import DeviceInfo
from anygpu_shaders.language import Capabilities


@pytest.fixture
def machine(monkeypatch):
    """Set each API's kinds of device, and return the list of APIs that get loaded."""

    def opener(info, broken):
        def open_():
            if info.id in broken:
                raise RuntimeError("the driver is unwell")
            return Fake(info=info, capabilities=Capabilities(), problem=None)

        return open_

    def install(vulkan=(), opencl=(), broken=()):
        def discover(api):
            loaded.append(api)
            kinds = enumerate({"vulkan": vulkan, "opencl": opencl}[api])
            infos = [DeviceInfo(f"{api}:{number}", f"a {kind} device", kind, "1", 0) for number, kind in kinds]
            return {info: opener(info, broken) for info in infos}

        loaded = []
        monkeypatch.setattr(discovery, "_discover", discover)
        return loaded

    monkeypatch.setattr(discovery, "_opened", {})
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.delenv("ANYGPU_LIMITS", raising=False)
    return install


@pytest.mark.parametrize("kind", ["discrete", "integrated"])
def test_a_vulkan_gpu_is_taken_without_loading_opencl(machine, kind):
    loaded = machine(vulkan=["software", kind], opencl=[kind])
    assert discovery.open_device("gpu").info.id == "vulkan:1"
    assert "opencl" not in loaded


def test_gpu_prefers_opencl_to_a_software_driver(machine):
    machine(vulkan=["software"], opencl=["software", "integrated"])
    assert discovery.find_device("gpu").id == "opencl:1" and anygpu.backend.supports_device("gpu")


def test_gpu_never_takes_a_software_driver(machine):
    machine(vulkan=["software"], opencl=["software"])
    with pytest.raises(discovery.NoDevice, match=r"no GPU was found \(there are only software drivers: vulkan:0, "):
        discovery.open_device("gpu")
    assert discovery.open_device("auto").info.id == "vulkan:0"
    assert anygpu.backend.supports_device("auto") and not anygpu.backend.supports_device("gpu")


def test_a_gpu_that_does_not_open_gives_way_to_another_gpu_only(machine):
    machine(vulkan=["discrete", "software"], opencl=["discrete"], broken=["vulkan:0"])
    assert discovery.open_device("gpu").info.id == "opencl:0"
    machine(vulkan=["discrete", "software"], broken=["vulkan:0"])
    with pytest.raises(discovery.NoDevice, match="the driver is unwell"):
        discovery.open_device("gpu")


def test_bad_limits_are_not_mistaken_for_a_missing_gpu(machine, monkeypatch):
    machine(vulkan=["discrete"])
    monkeypatch.setenv("ANYGPU_LIMITS", "nonsense")
    with pytest.raises(anygpu.Error, match="ANYGPU_LIMITS has") as raised:
        discovery.open_device("gpu")
    assert not isinstance(raised.value, discovery.NoDevice)


def test_the_environment_decides_where_the_choice_is_open(machine, monkeypatch):
    machine(vulkan=["software"], opencl=["software"])
    assert discovery.is_automatic("gpu") and not discovery.is_automatic("vulkan")
    monkeypatch.setenv("ANYGPU_DEVICE", "opencl")
    assert [discovery.find_device(name).id for name in ("auto", "gpu", "vulkan")] == ["opencl:0"] * 2 + ["vulkan:0"]
    assert not discovery.is_automatic("gpu")
    monkeypatch.setenv("ANYGPU_DEVICE", "gpu")
    assert discovery.is_automatic("auto")
    with pytest.raises(discovery.NoDevice, match="no GPU was found"):
        discovery.find_device("auto")


def test_the_message_says_why_each_api_failed(monkeypatch):
    def import_module(name):
        if "opencl" in name:
            raise ModuleNotFoundError(name="pyopencl")
        raise RuntimeError("the driver\nis unwell")

    monkeypatch.setattr(discovery, "_discover", discovery._discover.__wrapped__)
    monkeypatch.setattr(discovery, "_failures", {})
    monkeypatch.setattr(discovery, "importlib", Fake(import_module=import_module))
    reasons = "Vulkan: RuntimeError: the driver is unwell. OpenCL: the Python package pyopencl is not installed"
    with pytest.raises(discovery.NoDevice, match=reasons):
        discovery.find_device("vulkan")


@pytest.mark.parametrize(
    ("system", "manager", "words"),
    [("win32", "", "from Intel, AMD"), ("darwin", "", "brew install"), ("linux", "dnf", "dnf install")],
)
def test_advice_suits_the_system(monkeypatch, system, manager, words):
    monkeypatch.setattr(advice, "sys", Fake(platform=system))
    monkeypatch.setattr(advice, "shutil", Fake(which=lambda name: name == manager))
    assert words in advice.driver_advice() and "apt" not in advice.driver_advice()
