"""The GEMV over quantised weights, what it fuses, and the other operators on such weights."""

import numpy as np
import pytest
from quick_drivers import on_quick_drivers, sampled
from random_graphs import compiles_slowly
from support import build, check, kernels_of, node, normal, on_onnxruntime

from anygpu.device.discovery import open_device
from anygpu_kernels.quantized import gemm, geometry, mma, selection
from anygpu_shaders.ir.opcodes import Opcode
from anygpu_shaders.language import F32, U32, Array, barrier, loop, thread_id, unravel
from anygpu_shaders.language.memory import scratch

pytestmark = on_quick_drivers

MICROSOFT = {"domain": "com.microsoft"}


def codes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def linear(x, y, k, n, bits=4, block=32, zeros=None, dtype=np.float32, seed=0, **more):
    """A MatMulNBits node, and its weights."""
    blocks = -(-k // block)
    weights = {
        f"{y}.codes": codes(n, blocks, block * bits // 8, seed=seed),
        f"{y}.scales": (normal(n, blocks, seed=seed + 1) * 3 / 2**bits / k**0.5).astype(dtype),
    }
    if zeros == "packed":
        weights[f"{y}.zeros"] = codes(n, -(-blocks * bits // 8), seed=seed + 2)
    elif zeros:
        weights[f"{y}.zeros"] = (2 ** (bits - 1) + normal(n, blocks, seed=seed + 2)).astype(dtype)
    return node("MatMulNBits", [x, *weights], y, K=k, N=n, bits=bits, block_size=block, **more, **MICROSOFT), weights


def exactly(x, weights, bits, block):
    """x times the weights of `linear`, in float64."""

    def fields(packed):
        parts = packed[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1
        return parts.reshape(len(packed), -1).astype(np.float64)

    packed, scales, *zeros = weights.values()
    zero = 2 ** (bits - 1)
    if zeros:
        zero = (fields(zeros[0])[:, : scales.shape[1]] if zeros[0].dtype == np.uint8 else zeros[0])[..., None]
    matrix = (fields(packed).reshape(len(packed), -1, block) - zero) * scales[..., None]
    return (x @ matrix.reshape(len(packed), -1)[:, : x.shape[-1]].T).astype(x.dtype)


def check_linear(device, rows, k, n, bits=4, block=32, zeros=None, dtype=np.float32, tolerance=None, **more):
    feeds = {"x": normal(rows, k, dtype=dtype)}
    product, weights = linear("x", "y", k, n, bits, block, zeros, dtype, **more)
    expected = exactly(feeds["x"], weights, bits, block)
    return check(device, build([product], feeds, weights), feeds, tolerance, lambda *_: [expected])


FORMATS = [(1, 4, 32, None), (3, 8, 16, "packed"), (2, 2, 16, "floats"), (5, 4, 128, "packed")]


@pytest.mark.parametrize(("rows", "bits", "block", "zeros"), sampled(FORMATS, 2))
def test_each_format_in_one_kernel(device, rows, bits, block, zeros):
    assert kernels_of(check_linear(device, rows, 300, 19, bits, block, zeros)) == ["gemv"]


@pytest.mark.parametrize(("rows", "bits", "block", "zeros"), sampled(FORMATS[:3]))
def test_integer_dot_products_where_the_model_allows_them(
    device, monkeypatch, written_kernels, rows, bits, block, zeros
):
    if not open_device(device).capabilities.integer_dot:
        pytest.skip("the device has no integer dot product")
    monkeypatch.setattr(selection, "has_integer_dot", lambda: True)
    session = check_linear(device, rows, 300, 19, bits, block, zeros, tolerance=2e-4, accuracy_level=4)
    assert any(Opcode.DOT_BYTES in kernel.codes for kernel in written_kernels)
    x = np.zeros((rows, 300), np.float32)
    assert not session.run(None, {"x": x})[0].any()
    x[0, 7] = np.nan
    assert np.isnan(session.run(None, {"x": x})[0][0]).all()


class EmulatedAccumulators:
    """What the tensor cores do for `mma.Accumulators`, for devices that have none."""

    def __init__(self, count):
        self.sums = Array(F32, 8 * count, 0.0)

    def add(self, number, a, b):
        words = scratch("operands", U32, 8 * (thread_id().bounds[1] + 1))
        barrier()
        words.store((thread_id() * 8 + n, word) for n, word in enumerate([*a, *b]))
        barrier()
        line, lane = divmod(thread_id(), 4)
        for step in loop(64):
            upper, further, odd, source, word = unravel(step, [2, 2, 2, 4, 2])
            left = words[(line * 4 + source) * 8 + upper * 2 + word]
            right = words[((line // 8 * 8 + lane * 2 + odd) * 4 + source) * 8 + 4 + further * 2 + word]
            for x, y in zip(mma.halves_of([left]), mma.halves_of([right])):
                self.sums[number * 8 + step // 8] += x * y

    def elements(self, number):
        return [self.sums[number * 8 + n] for n in range(8)]


@pytest.fixture
def tensor_cores(device, monkeypatch):
    if compiles_slowly(device):
        pytest.skip("the emulation checks the same kernels on Vulkan, in a tenth of the time")
    if not open_device(device).info.is_gpu:
        monkeypatch.setattr(mma, "has_tensor_cores", lambda: True)
        monkeypatch.setattr(mma, "Accumulators", EmulatedAccumulators)


@pytest.mark.parametrize(
    ("bits", "blocking"), sampled([(8, gemm.Blocking(32, 1)), (4, gemm.Blocking(16, 2, split_k=2))])
)
def test_a_prompt_on_tensor_cores(device, tensor_cores, monkeypatch, bits, blocking):
    monkeypatch.setattr(gemm, "candidates", lambda *_: [blocking])
    check_linear(device, 37, 300, 70, bits, 32, "packed", np.float16, 4e-3)


@pytest.mark.parametrize(("rows", "bits", "block", "zeros"), sampled(FORMATS))
def test_each_format_on_tensor_cores(device, tensor_cores, rows, bits, block, zeros):
    check_linear(device, rows, 300, 19, bits, block, zeros, np.float16)


@pytest.mark.parametrize(("k", "shape"), [(1100, (2, 2, 2, 2)), (9000, (1, 4, 2, 1))], ids=["whole", "in parts"])
def test_a_gpus_geometry(device, monkeypatch, k, shape):
    monkeypatch.setattr(selection, "candidates", lambda *given: [geometry.fitted(*given, *shape)])
    check_linear(device, 2, k, 40, block=16, tolerance=1e-4)


def gated_block(norm, dtype):
    """Two residual steps of a decoder's layer, as onnxruntime-genai's builder writes them."""
    layers = [
        linear("x", "mixed", 64, 64, dtype=dtype),
        linear("normed", "gate", 64, 96, dtype=dtype, seed=3),
        linear("normed", "up", 64, 96, dtype=dtype, seed=6),
        linear("hidden", "down", 96, 64, dtype=dtype, seed=9),
    ]
    mix, gate, up, down = (each for each, _ in layers)
    nodes = [mix, node(norm, "x mixed gamma", "normed _ _ stream", epsilon=1e-5, **MICROSOFT), gate, up]
    nodes += [node("Sigmoid", "gate", "s"), node("Mul", "gate s", "silu"), node("Mul", "silu up", "hidden"), down]
    weights = {name: array for _, each in layers for name, array in each.items()}
    return [*nodes, node("Add", "stream down")], weights | {"gamma": normal(64, seed=12, dtype=dtype)}


@pytest.mark.parametrize(
    ("norm", "dtype", "rows"),
    sampled([("SkipSimplifiedLayerNormalization", np.float16, 1), ("SkipLayerNormalization", np.float32, 2)]),
)
def test_norms_gates_and_residuals_need_no_kernels(device, tensor_cores, norm, dtype, rows):
    feeds = {"x": normal(1, rows, 64, dtype=dtype)}
    nodes, weights = gated_block(norm, dtype)
    session = check(device, build(nodes, feeds, weights), feeds, 1e-2 if dtype is np.float16 else 1e-4)
    assert kernels_of(session) == ["gemv"] * 3


def test_a_normalised_row_that_is_also_an_output(device):
    feeds = {"x": normal(2, 64)}
    product, weights = linear("normed", "y", 64, 8)
    nodes = [node("RMSNormalization", "x gamma", "normed"), product]
    check(device, build(nodes, feeds, weights | {"gamma": normal(64)}, opset=23, outputs=["y", "normed"]), feeds)


def bitsandbytes(x, k, **options):
    weights = {"codes": codes((7 * k + 1) // 2), "largest": abs(normal(-(-7 * k // 32), seed=1))}
    product = node("MatMulBnb4", "x codes largest", K=k, N=7, block_size=32, **options, **MICROSOFT)
    return build([product], {"x": x}, weights), {"x": x}


@pytest.mark.parametrize(("rows", "k", "kind"), [(1, 64, 1), (9, 64, 0), (2, 25, 1)])
def test_bitsandbytes_weights(device, rows, k, kind):
    check(device, *bitsandbytes(normal(rows, k), k, quant_type=kind))


def test_bitsandbytes_weights_that_are_not_transposed(device):
    """onnxruntime's CPU provider departs from the schema here, so it only gives the matrix."""
    (matrix,) = on_onnxruntime(*bitsandbytes(np.eye(32, dtype=np.float32), 32, quant_type=0))
    x = normal(2, 7)
    check(device, *bitsandbytes(x, 32, quant_type=0, transB=0), reference=lambda *_: [x @ matrix.T])


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (4, True), (8, True), (2, True)])
def test_a_quantised_table(device, bits, zeros):
    feeds = {"ids": np.int64([[1, 9, -2]])}
    weights = {"table": codes(10, 6 * bits), "scales": normal(10, 3)}
    weights |= {"zeros": codes(10, -(-3 * bits // 8), seed=1)} if zeros else {}
    lookup = node("GatherBlockQuantized", ["table", "ids", *list(weights)[1:]], bits=bits, block_size=16, **MICROSOFT)
    session = check(device, build([lookup], feeds, weights), feeds)
    assert not session.run(None, {"ids": np.int64([[10, -11, 2**40]])})[0].any()  # These are out of range.
