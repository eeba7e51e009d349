"""Quantisation, products of integers, and weights of a few bits."""

import numpy as np
import pytest
from onnx import helper
from support import assert_same, build, check, kernels_of, node, normal, on_onnxruntime, on_reference, plans_of, single

import anygpu


def integers(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True))


def with_weights(op_type, x, arrays, as_constants, **attributes):
    """The model and the feeds, with all inputs but the first as constants or not."""
    named = {f"w{number}": np.asarray(array) for number, array in enumerate(arrays) if array is not None}
    inputs = ["x", *("" if array is None else f"w{number}" for number, array in enumerate(arrays))]
    feeds = {"x": x} if as_constants else {"x": x, **named}
    return build([node(op_type, inputs, **attributes)], feeds, named if as_constants else None), feeds


def test_ties_round_to_even_before_the_zero_point_and_extremes_saturate(device):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e10, -1e10, np.inf, -np.inf]) * 7
    expected = np.int8([1, 3, 3, 1, -1, 127, -128, 127, -128])
    model, feeds = with_weights("QuantizeLinear", x, [np.float32(7), np.int8(1)], False)
    check(device, model, feeds, reference=lambda *_: [expected])


@pytest.mark.parametrize("shape, options", [((4,), {"axis": 0}), ((4, 3), {"axis": -1, "block_size": 4})])
def test_there_and_back_by_axis_and_by_block(device, shape, options):
    nodes = [
        node("QuantizeLinear", "x scale zero", "q", **options),
        node("DequantizeLinear", "q scale zero", **options),
    ]
    feeds = {
        "x": normal(4, 10),
        "scale": 0.01 + abs(normal(*shape, seed=1)) / 50,
        "zero": integers(*shape, dtype=np.int16),
    }
    check(device, build(nodes, feeds, outputs=["q", "y"]), feeds)


def test_dynamic_quantisation(device):
    feeds = {"x": normal(37, 5)}
    model = build([node("DynamicQuantizeLinear", "x", "y scale zero")], feeds)
    for x in (feeds["x"], abs(feeds["x"]) + 1, -abs(feeds["x"]), feeds["x"] * 0):
        check(device, model, {"x": x}, tolerance=1e-7)


@pytest.mark.parametrize(("op_type", "kernel"), [("MatMul", "matrix"), ("Softmax", "reduce"), ("Abs", "pointwise")])
def test_the_kernel_that_makes_a_tensor_finds_its_range(device, op_type, kernel):
    """Blocks overhang the result, whose range shrinks from one run to the next."""
    x, weights = np.round(normal(21, 10)), {"w": np.round(normal(10, 19, seed=1))} if op_type == "MatMul" else {}
    nodes = [
        node(op_type, ["x", *weights], "t"),
        node("Sub", "t one", "u"),
        node("DynamicQuantizeLinear", "u", "y s z"),
    ]
    model = build(nodes, {"x": x}, weights | {"one": np.float32(-300 if weights else 2)}, outputs=["y", "s", "z", "u"])
    session = anygpu.InferenceSession(model, device, fallback=False)
    for feed in (3 * x, x):
        *found, u = session.run(None, {"x": feed})
        alone = build(nodes[-1:], {"u": u})
        assert_same(found, on_onnxruntime(alone, {"u": u}), tolerance=1e-7)
    assert kernels_of(session)[:2] == ["clear", kernel] and "reduce" not in kernels_of(session)[2:]


def test_layers_with_different_scales_share_their_kernels(device):
    nodes, constants = [], {}
    for n in range(3):
        constants |= {f"w{n}": integers(16, 16, dtype=np.int8, seed=n) // 2, f"s{n}": np.float32(2.0 ** -(6 + n))}
        nodes += [
            node("DynamicQuantizeLinear", f"x{n}", f"q{n} scale{n} zero{n}"),
            node("MatMulInteger", f"q{n} w{n} zero{n}", f"sums{n}"),
            node("Cast", f"sums{n}", f"real{n}", to=1),
            node("Mul", f"scale{n} s{n}", f"factor{n}"),
            node("Mul", f"real{n} factor{n}", f"x{n + 1}"),
        ]
    feeds = {"x0": normal(8, 16)}
    session = check(device, build(nodes, feeds, constants), feeds)
    assert kernels_of(session).count("matrix") == 3
    assert [kernel.name for kernel in plans_of(session)[0].executable.kernels].count("matrix") == 2  # One is the last.


@pytest.mark.parametrize(
    ("op_type", "shape", "weights"),
    [("MatMulInteger", (9, 64), (64, 12)), ("ConvInteger", (1, 64, 3, 3), (12, 64, 1, 1))],
)
def test_fp16_halves_a_dynamic_layer_only_once_it_is_scaled(device, op_type, shape, weights):
    """The sums are beyond float16's range. What follows them is too costly to compute twice, so it is stored."""
    nodes = [
        node("DynamicQuantizeLinear", "x", "q scale zero"),
        helper.make_node(op_type, ["q", "w", "zero"], ["sums"], "layer"),
        node("Cast", "sums", "real", to=1),
        node("Mul", "scale s", "factor"),
        node("Mul", "real factor", "y"),
        node("ReduceMax", "real", "largest"),
        node("Tanh", "y", "t"),
        node("Exp", "t", "costly"),
        node("DynamicQuantizeLinear", "costly", "codes step shift"),
        node("DequantizeLinear", "codes step shift", "result"),
    ]
    feeds, constants = {"x": abs(normal(*shape))}, {"w": integers(*weights) // 2 + 64, "s": np.float32(1e-4)}
    model = build(nodes, feeds, constants)
    assert on_onnxruntime(model, feeds)[0] > 1e5
    for kept in ([], ["layer"]):
        session = check(device, model, feeds, 1e-2, precision="fp16", keep_fp32=kept)
        assert ("float16" in {slot.dtype for slot in plans_of(session)[0].executable.slots}) == (not kept)


def test_fp16_keeps_integer_sums_whole_after_other_factors(device):
    """Neither a mask nor the first of two scales brings them within float16's range."""
    nodes = [node("MatMulInteger", "a w", "sums"), node("Cast", "sums", "real", to=1)]
    nodes += [node("Mul", "real mask", "masked"), node("ReduceMax", "masked", "top"), node("Div", "masked top", "y")]
    nodes += [node("Mul", "real half", "rows"), node("Mul", "rows small", "scaled"), node("MatMul", "scaled x", "z")]
    feeds = {"a": integers(16, 64), "mask": np.float32(normal(16, 32) > 0), "x": normal(32, 8)}
    constants = {"w": integers(64, 32, seed=1), "half": np.full((16, 1), 0.5, np.float32), "small": np.float32(1e-3)}
    check(device, build(nodes, feeds, constants), feeds, 1e-2, precision="fp16")


def test_dynamic_layers_of_one_input_are_one_gemm(device):
    nodes, constants = [node("DynamicQuantizeLinear", "x", "q scale zero")], {}
    for n, width in enumerate((6, 10, 5)):
        each = (width,) if n else ()
        constants |= {
            f"w{n}": integers(12, width, seed=n),
            f"z{n}": integers(*each, seed=n),
            f"s{n}": normal(*each) / 99,
        }
        nodes += [
            node("MatMulInteger", f"q w{n} zero z{n}", f"sums{n}"),
            node("Cast", f"sums{n}", f"real{n}", to=1),
            node("Mul", f"scale s{n}", f"factor{n}"),
            node("Mul", f"real{n} factor{n}", f"y{n}"),
        ]
    nodes.append(node("Add", "y1 bias", "biased"))
    for y in ("y0", "biased", "y2"):
        nodes += [node("Flatten", y, f"flat_{y}"), node("Neg", f"flat_{y}", f"out_{y}")]
    feeds = {"x": normal(2, 7, 12)}
    session = check(device, build(nodes, feeds, constants | {"bias": normal(10)}), feeds)
    assert kernels_of(session).count("matrix") == 1


@pytest.mark.parametrize("scale", [7, 0.1, 1 / 3, 255, 1e-25, 1e25])
def test_a_constant_scale_divides_exactly(device, scale):
    halves = (np.arange(-140, 140, dtype=np.float32) + 0.5) * np.float32(scale)
    x = np.concatenate([halves, *(np.nextafter(halves, np.float32(side)) for side in (-np.inf, np.inf))])
    x = np.append(x, np.float32([np.inf, -np.inf, 3e38, 0]))
    with np.errstate(over="ignore"):
        expected = np.clip(np.rint(x / np.float32(scale)) + 3, -128, 127).astype(np.int8)
    check(
        device,
        *with_weights("QuantizeLinear", x, [np.float32(scale), np.int8(3)], True),
        reference=lambda *_: [expected],
    )


@pytest.mark.parametrize("as_constants", [False, True])
def test_sums_beyond_float32s_whole_numbers_are_exact(device, as_constants):
    a, b = integers(2, 9, 1000) | 0xC0, integers(1000, 7, dtype=np.int8, seed=1) | 0x40
    zeros = [np.uint8(3), integers(7, dtype=np.int8, seed=2)]
    model, feeds = with_weights("MatMulInteger", a, [b, *zeros], as_constants)
    assert abs(on_reference(model, feeds)[0]).max() > 2**24
    check(device, model, feeds, reference=on_reference)


def test_a_zero_point_for_each_row(device):
    a, b, zero = integers(3, 3), integers(3, 2, seed=1), integers(3, seed=2)
    expected = (a.astype(np.int32) - zero[:, None]) @ b
    check(device, *single("MatMulInteger", a, b, zero), reference=lambda *_: [expected])


def test_qlinear_matmul_with_a_scale_for_each_column(device):
    scales = 0.01 + abs(normal(6)) / 100
    arrays = [
        np.float32(0.02),
        np.uint8(120),
        integers(20, 6),
        scales,
        integers(6, seed=3),
        np.float32(0.2),
        np.uint8(127),
    ]
    check(device, *with_weights("QLinearMatMul", integers(2, 5, 20, seed=1), arrays, True))


@pytest.mark.parametrize("group, as_constants", [(1, True), (2, False), (6, True)])
def test_quantised_convolutions_pad_with_the_zero_point(device, group, as_constants):
    x, weights, zeros = integers(2, 6, 7, 5), integers(6, 6 // group, 3, 2, seed=1), integers(6, seed=2)
    options = {"group": group, "pads": [1, 0, 2, 1], "strides": [2, 1]}
    model, feeds = with_weights("ConvInteger", x, [weights, np.uint8(99), zeros], as_constants, **options)
    check(device, model, feeds, reference=on_reference)
    scales, bias = 0.01 + abs(normal(6)) / 100, np.int32([5, -700, 0, 9000, 1, 2])
    arrays = [np.float32(0.02), np.uint8(99), weights, scales, np.uint8(130), np.float32(0.3), np.uint8(101), bias]
    check(device, *with_weights("QLinearConv", x, arrays, as_constants, **options))


@pytest.mark.parametrize(
    "bits, block, rows, zeros, as_constants",
    [(4, 32, 9, None, True), (4, 16, 1, "packed", True), (4, 32, 9, "floats", False), (8, 32, 9, "packed", True)],
)
def test_weights_of_a_few_bits(device, bits, block, rows, zeros, as_constants):
    depth, columns = 72, 37
    blocks = -(-depth // block)
    points = {"packed": integers(columns, -(-blocks * bits // 8), seed=2), "floats": 8 + normal(columns, blocks)}
    scales = normal(columns, blocks, seed=1) / 2**bits
    arrays = [integers(columns, blocks, block * bits // 8), scales, points.get(zeros), None, normal(columns)]
    options = {"domain": "com.microsoft", "K": depth, "N": columns, "bits": bits, "block_size": block}
    model, feeds = with_weights("MatMulNBits", normal(2, rows, depth), arrays, as_constants, **options)
    session = check(device, model, feeds)
    (plan,) = plans_of(session)
    executable, numbers = plan.executable, plan.last_run[1].numbers
    stored = [(weight.dtype, weight.nbytes) for weight in executable.weights]
    stored += [(slot.dtype, numbers[slot.bytes]) for slot in executable.slots[executable.first_scratch :]]
    assert all(size // np.dtype(dtype).itemsize < depth * columns for dtype, size in stored if "float" in dtype)


def test_two_bit_weights_and_a_refused_group_index(device):
    packed, scales, x = integers(5, 2, 4), normal(5, 2), normal(3, 32)
    fields = (packed[..., None] >> np.uint8([0, 2, 4, 6]) & 3).reshape(5, 2, 16)
    expected = x @ ((fields - np.float32(2)) * scales[..., None]).reshape(5, 32).T
    options = {"domain": "com.microsoft", "K": 32, "N": 5, "bits": 2, "block_size": 16}
    check(device, *with_weights("MatMulNBits", x, [packed, scales], True, **options), reference=lambda *_: [expected])
    model, _ = with_weights("MatMulNBits", x, [packed, scales, None, np.zeros(32, np.int32)], True, **options)
    with pytest.raises(anygpu.Error, match="input 4 is not supported"):
        anygpu.InferenceSession(model, device, fallback=False)
