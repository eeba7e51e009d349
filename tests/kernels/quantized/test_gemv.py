"""The GEMV over quantised weights, what it fuses, and the other operators on such weights."""

import numpy as np
import pytest
from support import build, check, kernels_of, node, normal, on_onnxruntime

from anygpu.device.discovery import open_device
from anygpu_kernels.quantized import geometry, multipliers, selection
from anygpu_shaders.language import F16, F32, U32, Index, Variable, barrier, constant, fma, loop, thread_id
from anygpu_shaders.language.conversions import unpack
from anygpu_shaders.language.memory import scratch

MICROSOFT = {"domain": "com.microsoft"}


def codes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def linear(x, y, k, n, bits=4, block=32, zeros=None, dtype=np.float32, seed=0):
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
    return node("MatMulNBits", [x, *weights], y, K=k, N=n, bits=bits, block_size=block, **MICROSOFT), weights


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


def check_linear(device, rows, k, n, bits=4, block=32, zeros=None, dtype=np.float32, tolerance=None, **options):
    feeds = {"x": normal(rows, k, dtype=dtype)}
    product, weights = linear("x", "y", k, n, bits, block, zeros, dtype)
    expected = exactly(feeds["x"], weights, bits, block)
    return check(device, build([product], feeds, weights), feeds, tolerance, lambda *_: [expected], **options)


FORMATS = [(1, 4, 32, None), (3, 8, 16, "packed"), (2, 2, 16, "floats"), (5, 4, 128, "packed")]


@pytest.mark.parametrize(("rows", "bits", "block", "zeros"), FORMATS)
def test_each_format_in_one_kernel(device, rows, bits, block, zeros):
    assert kernels_of(check_linear(device, rows, 300, 19, bits, block, zeros)) == ["gemv"]


def multiply_in_shared_memory(a, b):
    """What the tensor cores do for `multiply_words`, for devices that have none."""
    count, threads = len(a[0]), thread_id().bounds[1] + 1
    memory = scratch("words", U32, threads * 4 * count)
    barrier()
    memory.store((thread_id() * 4 * count + n, word) for n, word in enumerate([*a[0], *a[1], *b[0], *b[1]]))
    barrier()
    quad, lane = divmod(thread_id(), 4)
    sums = [Variable(constant(0, F32)) for _ in range(8)]
    for step in loop(4 * count):
        source, word = divmod(step, count)
        for n, total in enumerate(sums):
            left = memory[((quad * 4 + source) * 4 + n // 4) * count + word]
            right = memory[(((quad // 8 * 8 + lane * 2 + n % 2) * 4 + source) * 4 + 2 + n // 2 % 2) * count + word]
            for side in range(2):
                total.value = fma(*(unpack([each], Index((), side), F16) for each in (left, right)), total.value)
    return [total.value for total in sums]


@pytest.fixture
def tensor_cores(device, monkeypatch):
    if not open_device(device).info.is_gpu:
        monkeypatch.setattr(selection, "has_tensor_cores", lambda: True)
        monkeypatch.setattr(multipliers, "multiply_words", multiply_in_shared_memory)


@pytest.mark.parametrize(("rows", "bits", "block", "zeros"), FORMATS)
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
    [("SkipSimplifiedLayerNormalization", np.float16, 1), ("SkipLayerNormalization", np.float32, 3)],
)
def test_norms_gates_and_residuals_need_no_kernels(device, tensor_cores, norm, dtype, rows):
    feeds = {"x": normal(1, rows, 64, dtype=dtype)}
    nodes, weights = gated_block(norm, dtype)
    model = build(nodes, feeds, weights, dynamic={"x": {1: "tokens"}})
    session = check(device, model, feeds, 1e-2 if dtype is np.float16 else 1e-4)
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
    feeds = {"ids": np.int64([[1, 9, -2, 10]])}  # The last is out of range.
    weights = {"table": codes(10, 6 * bits), "scales": normal(10, 3)}
    weights |= {"zeros": codes(10, -(-3 * bits // 8), seed=1)} if zeros else {}
    lookup = node("GatherBlockQuantized", ["table", "ids", *list(weights)[1:]], bits=bits, block_size=16, **MICROSOFT)
    check(device, build([lookup], feeds, weights), feeds)
