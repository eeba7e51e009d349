"""Quantised constants take no more memory on the device than in the file."""

import ml_dtypes
import numpy as np
import pytest
from plugin_support import newest_partitions, plugin_session
from quick_drivers import on_quick_drivers
from support import assert_same, build, check, kernels_of, node, normal, on_reference, plans_of

pytestmark = on_quick_drivers

MICROSOFT = {"domain": "com.microsoft"}
INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4


def codes(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def weight_bytes(session):
    return sum(weight.nbytes for weight in {each for plan in plans_of(session) for each in plan.executable.weights})


def dequantized(dtype, shape, scales, has_zeros, **attributes):
    """A DequantizeLinear that gives `w`, its constants, and their size in the file."""
    constants = {"codes": codes(dtype, *shape), "scales": normal(*scales, seed=1) / np.float32(100)}
    if has_zeros:
        constants["zeros"] = codes(dtype, *scales, seed=2)
    bits = ml_dtypes.iinfo(dtype).bits
    size = sum(array.size * (32 if name == "scales" else bits) // 8 for name, array in constants.items())
    return node("DequantizeLinear", list(constants), "w", **attributes), constants, size


@pytest.mark.parametrize(
    ("dtype", "scales", "has_zeros", "attributes", "rows", "kernel"),
    [
        (INT4, (4, 45), False, {"axis": 0, "block_size": 32}, 1, "gemv"),
        (UINT4, (8, 45), True, {"axis": 0, "block_size": 16}, 9, "matrix"),
        (np.int8, (45,), True, {}, 2, "gemv"),
        (np.uint8, (), True, {}, 1, "gemv"),
        (INT4, (123, 3), True, {"axis": 1, "block_size": 16}, 9, "matrix"),
        (np.int8, (123,), False, {"axis": 0}, 1, "reduce"),
    ],
)
def test_a_dequantised_matrix(device, dtype, scales, has_zeros, attributes, rows, kernel):
    dequantize, constants, size = dequantized(dtype, (123, 45), scales, has_zeros, **attributes)
    feeds = {"x": normal(rows, 123)}
    session = check(device, build([dequantize, node("MatMul", "x w")], feeds, constants), feeds, 1e-4, on_reference)
    assert weight_bytes(session) <= 1.05 * size  # Rows are padded to whole vectors.
    assert kernels_of(session) == [kernel]


def test_a_dequantised_table_that_is_also_the_output_layer(device):
    dequantize, constants, size = dequantized(INT4, (70, 64), (70, 2), True, axis=1, block_size=32)
    nodes = [dequantize, node("Gather", "w ids", "rows"), node("Transpose", "w", "t"), node("MatMul", "rows t")]
    feeds = {"ids": np.int64([[3, 69]])}
    session = check(device, build(nodes, feeds, constants), feeds, reference=on_reference)
    assert weight_bytes(session) == size
    assert kernels_of(session)[-1] == "gemv"


@pytest.mark.parametrize("dtype", [np.int8, INT4])
def test_a_dequantised_convolution(device, dtype):
    dequantize, constants, size = dequantized(dtype, (29, 16, 3, 3), (29,), False, axis=0)
    feeds = {"x": normal(1, 16, 5, 5)}
    session = check(device, build([dequantize, node("Conv", "x w")], feeds, constants), feeds, 1e-4, on_reference)
    assert weight_bytes(session) == size


def test_a_dequantised_matrix_in_the_plugin(device):
    dequantize, constants, size = dequantized(INT4, (128, 64), (4, 64), False, axis=0, block_size=32)
    feeds = {"x": normal(1, 128)}
    model = build([dequantize, node("MatMul", "x w")], feeds, constants)
    session = plugin_session(model, device)
    assert_same(session.run(None, feeds), on_reference(model, feeds), 1e-4)
    (partition,) = newest_partitions()
    assert sum(weight.nbytes for plan in partition.model.plans for weight in plan.executable.weights) == size


@pytest.mark.parametrize(("dtype", "has_zeros"), [(INT4, False), (UINT4, True), (UINT4, False)])
def test_a_table_whose_type_has_four_bits(device, dtype, has_zeros):
    """As onnxruntime's quantiser writes for Gather."""
    _, constants, size = dequantized(dtype, (10, 41), (10, 3), has_zeros)
    table, *others = constants
    lookup = node("GatherBlockQuantized", [table, "ids", *others], block_size=16, **MICROSOFT)
    feeds = {"ids": np.int64([[1, 9, -3]])}
    assert weight_bytes(check(device, build([lookup], feeds, constants), feeds)) == size


def test_integer_weights_with_zero_points(device):
    feeds = {"x": codes(np.uint8, 9, 64)}
    constants = {"w": codes(np.uint8, 64, 48), "x_zero": np.uint8(3), "zeros": codes(np.uint8, 48, seed=1)}
    session = check(device, build([node("MatMulInteger", "x w x_zero zeros")], feeds, constants), feeds)
    assert weight_bytes(session) == 64 * 48 + 48 + 4 * 48  # With the zero points, and the sum of each column.


def test_a_tied_table_is_held_once(device):
    """onnxruntime-genai's builder reshapes the output layer's weight to make the embedding table."""
    constants = {"w": codes(np.uint8, 80, 2, 16), "scales": normal(80, 2), "shape": np.int64([80, 32])}
    nodes = [
        node("Reshape", "w shape", "table"),
        node("GatherBlockQuantized", "table ids scales", "rows", bits=4, block_size=32, **MICROSOFT),
        node("MatMulNBits", "rows w scales", K=64, N=80, bits=4, block_size=32, **MICROSOFT),
    ]
    feeds = {"ids": np.int64([[7]])}
    session = check(device, build(nodes, feeds, constants), feeds, 1e-3)
    assert weight_bytes(session) == constants["w"].nbytes + constants["scales"].nbytes
