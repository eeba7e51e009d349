"""The `anygpu_device` fixture. pytest loads this in every project, so it imports nothing until a test asks."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("anygpu").addoption(
        "--anygpu-device",
        action="append",
        metavar="DEVICE",
        help="run tests that take anygpu_device only here: vulkan, opencl, or an id such as vulkan:0 (may be repeated)",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "anygpu_device" in metafunc.fixturenames:
        names = metafunc.config.getoption("--anygpu-device") or []
        metafunc.parametrize("anygpu_device", _device_ids(names), indirect=True, scope="session")


def _device_ids(names: list[str]) -> list[str]:
    """A name that matches nothing is kept, so that its tests fail with advice and are never skipped."""
    from anygpu.device.discovery import devices

    ids = [device.id for device in devices()]
    matches = [[each for each in ids if name in (each, each.partition(":")[0])] or [name] for name in names]
    return list(dict.fromkeys(each for match in matches for each in match)) or ids or ["auto"]


@pytest.fixture(scope="session")
def anygpu_device(request: pytest.FixtureRequest) -> str:
    """The id of each Vulkan and OpenCL device in turn. --anygpu-device narrows them."""
    from anygpu.device.discovery import find_device
    from anygpu_graph.errors import Error

    try:
        return find_device(request.param).id
    except Error as error:
        problem = str(error)
    pytest.fail(problem, pytrace=False)
