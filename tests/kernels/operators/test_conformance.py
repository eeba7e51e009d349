"""ONNX's node tests on numeric tensors and sequences of them, through `anygpu.backend` with fallback off.

Software OpenCL compiles slowly, so it runs a fixed sample unless ANYGPU_TEST_ALL=1.
"""

import os
import tomllib
import warnings
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from onnx.backend.test.loader import load_model_tests

import anygpu
from anygpu_shaders.language import SCALARS

SAMPLE_ONE_IN = 32
PLAIN_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in SCALARS}
KNOWN_FAILURES = {
    name: group
    for group in tomllib.loads(Path(__file__).with_name("conformance_failures.toml").read_text())["failures"]
    if onnx.__version__.startswith(group.get("onnx", ""))
    for name in group["tests"]
}


def is_plain(type):
    return PLAIN_TYPES.intersection([type.tensor_type.elem_type, type.sequence_type.elem_type.tensor_type.elem_type])


def plain_cases():
    with warnings.catch_warnings(action="ignore"):  # The expected values overflow and divide by zero on purpose.
        cases = load_model_tests(kind="node")
    return {
        case.name.removeprefix("test_"): case
        for case in cases
        if all(is_plain(each.type) for each in (*case.model.graph.input, *case.model.graph.output))
    }


CASES = plain_cases()


def runs_every_case(device):
    is_gpu = any(each.is_gpu for each in anygpu.devices() if device in (each.id, each.id.partition(":")[0]))
    return device.startswith("vulkan") or is_gpu or os.environ.get("ANYGPU_TEST_ALL") == "1"


def expectation(name):
    """A listed test must still fail, and in the listed way: a refusal may not turn into a wrong answer."""
    if name not in KNOWN_FAILURES:
        return ()
    group = KNOWN_FAILURES[name]
    failure = anygpu.Error if group["outcome"] == "refused" else AssertionError
    return pytest.mark.xfail(reason=group["reason"], raises=failure, strict=group["outcome"] != "varies")


def chosen_cases():
    for device in DEVICES:
        one_in = 1 if runs_every_case(device) else SAMPLE_ONE_IN
        for name in CASES:
            if zlib.crc32(name.encode()) % one_in == 0:
                yield pytest.param(device, name, marks=expectation(name))


def arrays_in(item):
    if isinstance(item, (list, tuple)):
        return list(map(arrays_in, item))
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


def pairs_in(found, expected):
    """The arrays to compare, those inside sequences too."""
    for ours, theirs in zip(found, expected, strict=True):
        assert isinstance(ours, list) == isinstance(theirs, list)
        yield from pairs_in(ours, theirs) if isinstance(theirs, list) else [(ours, theirs)]


@pytest.mark.parametrize(("device", "name"), list(chosen_cases()))
def test_node(device, name):
    case = CASES[name]
    prepared = anygpu.backend.prepare(case.model, device, fallback=False)
    for inputs, outputs in case.data_sets:
        for found, expected in pairs_in(prepared.run(arrays_in(inputs)), arrays_in(outputs)):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if SCALARS[expected.dtype].is_float:
                # ONNX's own runner gives bfloat16 two units in the last place.
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), rtol, case.atol)
            else:
                np.testing.assert_array_equal(found, expected)


def test_the_known_failures_are_few_and_name_real_tests():
    assert len(CASES.keys() - KNOWN_FAILURES.keys()) >= 0.95 * len(CASES) > 1000
    if onnx.defs.onnx_opset_version() >= 29:  # Older releases lack some of the tests.
        assert KNOWN_FAILURES.keys() <= CASES.keys()
