"""Sampling the tests of large kernels, each of which takes a software driver a second or more to compile."""

import os

import pytest
from random_graphs import compiles_slowly

DEVICES = os.environ.get("ANYGPU_TEST_DEVICES", "vulkan,opencl").split(",")
QUICK = [each for each in DEVICES if not compiles_slowly(each)]

# These stand in for the `device` fixture. The first leaves PoCL to ANYGPU_TEST_ALL=1, and the second leaves it out.
on_quick_drivers = pytest.mark.parametrize("device", DEVICES if os.environ.get("ANYGPU_TEST_ALL") else QUICK)
only_on_quick_drivers = pytest.mark.parametrize("device", QUICK)


def sampled(cases, count=1):
    """The first few cases, or with ANYGPU_TEST_ALL=1 all of them."""
    return list(cases) if os.environ.get("ANYGPU_TEST_ALL") else list(cases)[:count]
