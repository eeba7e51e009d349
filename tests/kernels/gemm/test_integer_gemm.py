"""GEMMs and convolutions of bytes: exact for every type and zero point, on dot products and on tensor cores."""

import dataclasses
import itertools
import os

import numpy as np
import pytest
from conftest import DEVICES
from matrix_emulation import HARDWARE, pretend
from quantized_support import integers
from support import IS_SHRUNK, build, check, kernels_of, node, on_reference, plans_of

from anygpu.compile import matrix_probe
from anygpu.device.discovery import open_device
from anygpu_kernels.gemm import blocking, fragment_blocking, main_loop
from anygpu_kernels.gemm.arithmetic import Arithmetic
from anygpu_shaders.ir.architectures import INTEGER_TENSOR_CORE
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.ir.tree import Builder
from anygpu_shaders.language import I8X2, I8X4, I32

pytestmark = pytest.mark.usefixtures("guarded_memory")

TYPES = list(itertools.product((np.uint8, np.int8), repeat=2))


def layer(op_type, arrays, fed="x", dynamic=None, **attributes):
    """The model and the feeds. `arrays` are the input, the weights, and their zero points."""
    named = {name: array for name, array in zip("xwzv", arrays) if array is not None}
    feeds = {name: named.pop(name) for name in fed}
    inputs = [name if array is not None else "" for name, array in zip("xwzv", arrays)]
    return build([node(op_type, inputs, **attributes)], feeds, named, dynamic=dynamic), feeds


def check_matmul(device, left, right, types=TYPES[1], zeros=((), ()), **options):
    shapes, dtypes = (left, right, *zeros), types * 2
    a, b, za, zb = (integers(*shapes[n], dtype=dtypes[n], seed=n) for n in range(4))
    expected = (a.astype(np.int32) - za) @ (b.astype(np.int32) - zb)
    return check(device, *layer("MatMulInteger", (a, b, za, zb), **options), reference=lambda *_: [expected])


def check_conv(device, image, kernel, types=TYPES[1], **options):
    shapes, dtypes = (image, kernel, (), kernel[:1]), types * 2
    x, w, zx, zw = (integers(*shapes[n], dtype=dtypes[n], seed=n) for n in range(4))
    attributes = {name: value for name, value in options.items() if name not in ("fed", "dynamic")}
    centred = {"x": x.astype(np.float64) - zx, "w": w.astype(np.float64) - zw.reshape(-1, *[1] * (w.ndim - 1))}
    (expected,) = on_reference(build([node("Conv", "x w", **attributes)], centred), centred)
    return check(device, *layer("ConvInteger", (x, w, zx, zw), **options), reference=lambda *_: [np.int32(expected)])


@pytest.fixture
def opcodes(monkeypatch):
    """Those of all the kernels that the test writes, but for the probe's."""
    found, pure, append = set(), Builder.pure, Builder.append

    def noting(method):
        def note(builder, code, *arguments, **keywords):
            if builder.name != "matrix_probe":
                found.add(code)
            return method(builder, code, *arguments, **keywords)

        return note

    monkeypatch.setattr(Builder, "pure", noting(pure))
    monkeypatch.setattr(Builder, "append", noting(append))
    return found


@pytest.fixture
def tensor_cores(device, monkeypatch):
    if not open_device(device).capabilities.integer_matrix:
        if device != DEVICES[0] or IS_SHRUNK:
            pytest.skip("emulated tensor cores are slow, and need shared memory of their own")
        pretend(monkeypatch, device, "NVIDIA")


@pytest.fixture
def patience(device):
    if not (os.environ.get("ANYGPU_TEST_ALL") or open_device(device).info.is_gpu):
        pytest.skip("emulated tensor cores take seconds over this kernel")


@pytest.mark.parametrize("types", TYPES)
def test_every_pair_of_types(device, types):
    check_matmul(device, (19, 40), (40, 21), types, ((), (21,)))


@pytest.mark.parametrize(
    ("left", "right", "zeros", "options"),
    [
        ((2, 9, 37), (37, 6), ((2, 9, 1), (6,)), {"fed": "xz"}),
        ((3, 1, 6, 10), (2, 10, 7), ((), (2, 1, 7)), {"fed": "xwzv"}),
        ((6, 3), (2, 3, 7), ((), ()), {"fed": "w"}),
        ((70,), (70, 9), ((), (9,)), {}),
        ((9, 12), (12,), ((), ()), {}),
        ((7, 21), (21, 6), ((), ()), {"fed": "xw", "dynamic": {"x": {0: "m", 1: "k"}, "w": {0: "k"}}}),
        ((7, 24), (24, 6), ((), ()), {"dynamic": {"x": {1: "k"}}}),
    ],
)
def test_shapes_that_are_no_whole_words(device, left, right, zeros, options):
    check_matmul(device, left, right, TYPES[0], zeros, **options)


def test_zero_points_come_out_in_the_epilogue(device):
    """K has as many words as the result has columns, so the row sums' kernel could take the epilogue too."""
    session = check_matmul(device, (9, 32), (32, 8))
    assert kernels_of(session) == ["reduce", "matrix"]


def test_a_view_that_starts_inside_a_word(device):
    feeds, weights = {"x": integers(9, 22)}, {"w": integers(16, 8, dtype=np.int8)}
    bounds = {"start": np.int64([3]), "end": np.int64([19]), "axis": np.int64([1])}
    model = build([node("Slice", "x start end axis", "a"), node("MatMulInteger", "a w")], feeds, weights | bounds)
    check(device, model, feeds, reference=lambda *_: [feeds["x"][:, 3:19].astype(np.int32) @ weights["w"]])


@pytest.mark.parametrize(
    ("image", "kernel", "types", "options"),
    [
        ((2, 3, 7, 6), (8, 3, 3, 3), TYPES[3], {"pads": [1, 2, 1, 0], "strides": [2, 1]}),
        ((1, 16, 5, 4), (6, 16, 3, 2), TYPES[1], {"pads": [2, 1, 2, 1], "dilations": [2, 1], "fed": "xz"}),
        ((2, 10, 6), (12, 5, 3), TYPES[2], {"pads": [1, 1], "group": 2, "dynamic": {"x": {0: "n", 2: "t"}}}),
        ((1, 24, 3, 3), (10, 12, 2, 2), TYPES[0], {"pads": [1] * 4, "group": 2, "fed": "xwzv"}),
        ((1, 8, 5, 6), (16, 1, 3, 3), TYPES[1], {"pads": [1] * 4, "group": 8}),
    ],
)
def test_convolutions_pad_with_the_zero_point(device, image, kernel, types, options):
    check_conv(device, image, kernel, types, **options)


def test_operands_stay_bytes_and_meet_in_a_dot_product(device, opcodes):
    capabilities = open_device(device).capabilities
    (plan,) = plans_of(check_matmul(device, (40, 64), (64, 48)))
    assert max(weight.nbytes for weight in plan.executable.weights) == 64 * 48
    assert (Opcode.DOT_BYTES in opcodes) == capabilities.integer_dot
    assert (Opcode.MMA in opcodes) == bool(capabilities.integer_matrix)


@pytest.mark.parametrize(("k", "columns"), [(40, 24), (136, 64)], ids=["shared tiles", "fragments"])
def test_tensor_cores(device, tensor_cores, opcodes, k, columns):
    check_matmul(device, (20, k), (k, columns))
    assert Opcode.MMA in opcodes


def test_a_convolution_on_tensor_cores(device, patience, tensor_cores):
    check_conv(device, (1, 8, 5, 4), (8, 8, 3, 3), pads=[1] * 4)


def test_a_convolution_from_a_tile_with_a_halo(device, patience, tensor_cores, monkeypatch):
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [blocking.Blocking(32, 32, 32, 1, 1, has_halo=True)])
    assert "halo_conv" in kernels_of(check_conv(device, (1, 64, 3, 5), (32, 64, 3, 3), pads=[1] * 4))


@pytest.mark.parametrize("fed", ["x", "xw"])
def test_a_first_layer_whose_windows_are_widened(device, fed):
    x, w = integers(2, 3, 9, 10), integers(8, 3, 5, 5)
    options = {"pads": [2, 1, 0, 2], "strides": [2, 2], "dynamic": {"x": {3: "width"}} if fed == "x" else None}
    check(device, *layer("ConvInteger", (x, w, np.uint8(77), np.uint8(128)), fed, **options), reference=on_reference)


def test_a_gemv_reads_fragments(device, tensor_cores):
    check_matmul(device, (2, 136), (136, 70))


@pytest.mark.parametrize("device", DEVICES[:1])
def test_the_probe_confirms_the_lane_maps(device, monkeypatch):
    assert matrix_probe.probe_integers(pretend(monkeypatch, device, "NVIDIA", is_probed=True)) == INTEGER_TENSOR_CORE


@pytest.mark.parametrize("device", DEVICES[:1])
def test_other_lane_maps_leave_the_work_to_dot_products(device, monkeypatch, opcodes):
    hardware = HARDWARE["NVIDIA"]._replace(b_of_bytes=lambda lane: HARDWARE["NVIDIA"].b_of_bytes(lane)[::-1])
    pretend(monkeypatch, device, "NVIDIA", hardware, is_probed=True)
    check_matmul(device, (20, 136), (136, 64))
    assert Opcode.MMA not in opcodes


@pytest.mark.parametrize("kind", ["dot", "shared tiles", "fragments"])
def test_every_blocking_that_a_gpu_may_get(device, monkeypatch, kind):
    capabilities = dataclasses.replace(open_device(device).capabilities, is_gpu=True)
    matrix = None if kind == "dot" else capabilities.integer_matrix
    if (kind != "dot" and not matrix) or not os.environ.get("ANYGPU_TEST_ALL"):
        pytest.skip("it takes ANYGPU_TEST_ALL=1, and for matrices a device that has them")
    monkeypatch.setattr(matrix_probe, "_probe", lambda *_: matrix)
    for module in (blocking, fragment_blocking):
        monkeypatch.setattr(module, "MOST_CANDIDATES", None)
    arithmetic = Arithmetic(I8X2 if matrix else I8X4, I32, matrix)
    problem = blocking.Problem(1, 150, 264, 720 // arithmetic.operand.packing, arithmetic, kind == "fragments")
    for option in main_loop.candidates(problem, capabilities):
        if option.split_k == 1:
            monkeypatch.setattr(main_loop, "candidates", lambda *_, option=option: [option])
            check_matmul(device, (150, 720), (720, 264), fed="xw" if kind == "shared tiles" else "x")
