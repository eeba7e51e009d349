"""Pointwise operators, in every type that they take. Each test is one model, so that its kernels fuse."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support import assert_same, build, check, kernels_of, node, normal, on_reference, single

import anygpu
from anygpu.device.discovery import open_device

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def run(device, model, feeds):
    return anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)


def pairs(values, dtype):
    values = np.array(values, dtype)
    return {"a": np.repeat(values, len(values)), "b": np.tile(values, len(values))}


def truncated_remainder(a, b):
    return 0 if b == 0 else abs(a) % abs(b) * (-1 if a < 0 else 1)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_at_the_ends_of_their_range(device, dtype):
    limits = np.iinfo(dtype)
    values = [0, 1, 3, 7, limits.bits - 1, limits.bits, limits.max - 1, limits.max]
    feeds = pairs(values + ([-1, -3, -7, limits.min] if limits.min else []), dtype)
    cases = [
        ("Mod", {}, lambda a, b: a % b if b else 0),
        ("Mod", {"fmod": 1}, truncated_remainder),
        ("Max", {}, max),
        ("Min", {}, min),
        ("BitwiseAnd", {}, lambda a, b: a & b),
        ("BitwiseOr", {}, lambda a, b: a | b),
        ("BitwiseXor", {}, lambda a, b: a ^ b),
        ("BitShift", {"direction": "LEFT"}, lambda a, b: a << b if 0 <= b < limits.bits else 0),
        ("BitShift", {"direction": "RIGHT"}, lambda a, b: a >> (b if 0 <= b < limits.bits else 64)),
    ]
    nodes = [node(name, "a b", f"y{n}", **attributes) for n, (name, attributes, _) in enumerate(cases)]
    nodes += [node("Less", "a b", "less"), node("BitwiseNot", "a", "inverse"), node("Sign", "a", "sign")]
    a, b = feeds.values()
    exact = [[function(x, y) % 2**64 for x, y in zip(a.tolist(), b.tolist())] for _, _, function in cases]
    expected = [*np.array(exact, np.uint64).astype(dtype), a < b, ~a, np.sign(a)]
    assert_same(run(device, build(nodes, feeds, opset=28), feeds), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_comparisons_of_special_floats(device, dtype):
    feeds = pairs([0.0, -0.0, 1.5, -2, np.inf, -np.inf, np.nan], dtype)
    nodes = [node(name, "a b", name) for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")]
    nodes += [node("IsNaN", "a", "nan"), node("IsInf", "a", "inf"), node("IsInf", "a", "low", detect_positive=0)]
    nodes += [node("Less", "a b", "c"), node("Where", "c a b", "least"), node("Relu", "a", "relu")]
    a, b = feeds.values()
    expected = [a == b, a < b, a <= b, a > b, a >= b, np.isnan(a), np.isinf(a), a == -np.inf, np.where(a < b, a, b)]
    assert_same(run(device, build(nodes, feeds), feeds), [*expected, np.where(a < 0, dtype(0), a)])


def test_logic(device):
    feeds = pairs([False, True], bool)
    nodes = [node(name, "a b", name) for name in ("And", "Or", "Xor", "Equal")]
    nodes += [node("Not", "a", "n"), node("Where", "b a n", "chosen")]
    check(device, build(nodes, feeds), feeds, reference=on_reference)


@pytest.mark.parametrize("opset", [10, 22])
def test_activations_in_old_and_new_opsets(device, opset):
    feeds = {"x": normal(3, 40) * 4, "slope": normal(40, seed=1)}
    names = ["Elu", "Selu", "Softplus", "Softsign", "HardSigmoid", "LeakyRelu", "ThresholdedRelu", "Shrink"]
    nodes = [node(name, "x", name) for name in names + (["Celu", "Mish", "HardSwish"] if opset > 18 else [])]
    nodes += [node("PRelu", "x slope", "prelu"), node("Selu", "x", "scaled", alpha=0.5, gamma=3.0)]
    check(device, build(nodes, feeds, opset=opset), feeds)


def test_float_attributes_on_integers(device):
    feeds = {"x": np.arange(-8, 8, dtype=np.int32)}
    check(device, build([node("Shrink", "x", bias=1.5, lambd=2.5)], feeds), feeds)


def test_many_operands_broadcast_and_outnumber_the_bindings(device):
    feeds = {f"x{n}": normal(*[(5,), (3, 1), (2, 1, 1)][n % 3], seed=n) for n in range(40)}
    check(device, build([node("Mean", list(feeds), "mean"), node("Max", list(feeds), "max")], feeds), feeds)


def test_a_float16_mean_does_not_overflow(device):
    x = np.full(8, 60_000, np.float16)
    assert_same(run(device, *single("Mean", x, x, x)), [x])


def test_a_chain_of_activations_is_one_kernel(device):
    feeds = {"x": normal(4, 64)}
    nodes = [node("Gelu", "x", "a"), node("Sigmoid", "a", "b"), node("Mul", "a b", "c"), node("Mish", "c")]
    assert len(kernels_of(check(device, build(nodes, feeds), feeds))) == 1


@pytest.mark.parametrize(
    ("source", "target", "code"),
    [(np.float64, np.int64, TensorProto.INT64), (np.float16, np.int16, TensorProto.INT16)],
)
def test_bit_cast(device, source, target, code):
    x = np.array([0.0, -0.0, 1.5, -np.inf, 6e-8, 1000], source)
    assert_same(run(device, *single("BitCast", x, opset=26, to=code)), [x.view(target)])


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_a_widened_integer_compares_with_a_constant(device, dtype):
    """Mesa 22 gets this wrong when it sees the sign extension."""
    feeds = {"x": np.array([-100, -5, 0, 1, 2, 3, 7, 100], dtype)}
    nodes = [node("Cast", "x", "wide", to=TensorProto.INT64), node("Less", "wide two", "a")]
    nodes += [node("Less", "two wide", "b"), node("GreaterOrEqual", "wide two", "c")]
    check(device, build(nodes, feeds, {"two": np.array(2)}), feeds)


def test_a_constant_infinity_is_rounded_to_float16(device):
    """PoCL's own rint makes such a kernel undefined."""
    feeds = {"x": np.zeros(2, np.float16)}
    check(device, build([node("CastLike", "low x")], feeds, {"low": np.float32([-np.inf])}), feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_zero_meets_special_values(device, dtype):
    if not open_device(device).capabilities.preserves_special_floats:
        pytest.skip("the driver may assume that there is no NaN or infinity")
    feeds = {"x": np.array([1, -1, 0, np.nan, np.inf], dtype)}
    nodes = [node("Mul", "x zero", "a"), node("Div", "x zero", "b"), node("Div", "zero x", "c")]
    nodes += [node("Mul", "zero x", "d"), node("Reciprocal", "d", "e")]
    check(device, build(nodes, feeds, {"zero": dtype(0)}), feeds)
