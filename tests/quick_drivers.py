"""A mark for files of large kernels, each of which takes PoCL seconds to compile."""

import os

import pytest
from random_graphs import compiles_slowly

DEVICES = os.environ.get("ANYGPU_TEST_DEVICES", "vulkan,opencl").split(",")

# It stands in for the `device` fixture, and leaves PoCL to ANYGPU_TEST_ALL=1.
on_quick_drivers = pytest.mark.parametrize(
    "device", [each for each in DEVICES if os.environ.get("ANYGPU_TEST_ALL") or not compiles_slowly(each)]
)
