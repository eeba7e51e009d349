"""Tests that take `device` run on the best device of each API, under Vulkan's validation layers if installed."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

SCRATCH = tempfile.TemporaryDirectory(prefix="anygpu-tests-")
VALIDATION_LOG = Path(SCRATCH.name, "validation.log")
DEVICES = os.environ.get("ANYGPU_TEST_DEVICES", "vulkan,opencl").split(",")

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
    os.environ["VK_LAYER_SETTINGS_PATH"] = str(layer_settings)
    os.environ.setdefault("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
    os.environ.setdefault("ANYGPU_CACHE_DIR", str(Path(SCRATCH.name, "cache")))


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def validation_layers_are_silent():
    before = VALIDATION_LOG.stat().st_size if VALIDATION_LOG.exists() else 0
    yield
    assert not VALIDATION_LOG.exists() or not VALIDATION_LOG.read_bytes()[before:].decode()
