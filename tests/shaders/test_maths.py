"""The maths library against numpy in extended precision, over each type's whole range.

Each function runs as it is written for the device, and as it is written for GPUs.
"""

import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import build, node, single

import anygpu
from anygpu_shaders.ir import tree

SPECIAL = [0.0, 0.5, 1.0, 2.0, 3.0, 88.7, 89.3, 709.7, 710.4, 5000.0, 10_000.0, 1e20, np.inf, np.nan]
erf = np.vectorize(lambda x: math.erf(float(x)), otypes=[np.longdouble])

# The reference, and the error allowed in units of the type's epsilon, relative to the result.
FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Log": (np.log, 2),
    "Sqrt": (np.sqrt, 1),
    "Reciprocal": (np.reciprocal, 1),
    "Tanh": (np.tanh, 4),
    "Erf": (erf, 4),
    "Softplus": (lambda x: np.logaddexp(x, 0), 4),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 4),
    "Sin": (np.sin, 3),
    "Cos": (np.cos, 3),
    "Tan": (np.tan, 5),
    "Asin": (np.arcsin, 4),
    "Acos": (np.arccos, 4),
    "Atan": (np.arctan, 3),
    "Sinh": (np.sinh, 4),
    "Cosh": (np.cosh, 4),
    "Asinh": (np.arcsinh, 4),
    "Acosh": (np.arccosh, 4),
    "Atanh": (np.arctanh, 4),
    "Round": (np.rint, 0),
    "Floor": (np.floor, 0),
    "Ceil": (np.ceil, 0),
    "Sign": (np.sign, 0),
}


@pytest.fixture(params=["float32", "float32 as on a GPU", "float64"])
def dtype(request, monkeypatch):
    if "GPU" in request.param:
        start = tree.Builder.__init__

        def start_for_gpu(self, name, workgroup_size, capabilities, *others):
            start(self, name, workgroup_size, dataclasses.replace(capabilities, is_gpu=True), *others)

        monkeypatch.setattr(tree.Builder, "__init__", start_for_gpu)
    return np.dtype(request.param.split()[0])


def samples(dtype, seed=0):
    """Normal numbers only: GPUs may flush the others to zero."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)
    sizes = [
        SPECIAL,
        [limits.tiny, limits.max],
        2.0 ** random.uniform(limits.minexp, limits.maxexp - 1, 3000),
        2.0 ** random.uniform(-12, 30, 3000),
        random.uniform(0, 8, 3000),
        1 + np.outer([1, -1], 2.0 ** -random.uniform(1, limits.nmant, 200)).ravel(),
        random.integers(1, 2**20, 500) * (np.pi / 2),
        np.arange(1, 3000) * (np.pi / 2),
    ]
    positive = np.concatenate(sizes).astype(dtype)
    return np.concatenate([positive, -positive])


def run(device, model, feeds):
    return anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)


def assert_near(found, exact, epsilons, name="", floor=0.0):
    limits = np.finfo(found.dtype)
    rounded = exact.astype(found.dtype)
    near = np.abs(found - exact) <= epsilons * limits.eps * np.maximum(np.abs(exact), floor) + limits.tiny
    right = np.where(np.isfinite(rounded), near, (found == rounded) | (np.isnan(found) & np.isnan(rounded)))
    assert right.all(), f"{name}: {found[~right][:5]} for {rounded[~right][:5]} at {np.flatnonzero(~right)[:5]}"


@np.errstate(all="ignore")
def test_functions_of_one_argument(device, dtype):
    x = samples(dtype)
    model = build([node(name, "x", name) for name in FUNCTIONS], {"x": x})
    for found, (name, (reference, epsilons)) in zip(run(device, model, {"x": x}), FUNCTIONS.items()):
        exact = reference(x.astype(np.longdouble))
        assert_near(found, exact, 32 if (name, dtype) == ("Erf", "float64") else epsilons, name)
        zeros = (x == 0) & (exact == 0)
        assert np.array_equal(np.signbit(found[zeros]), np.signbit(exact[zeros])) or name == "Sign", name


@np.errstate(all="ignore")
def test_smooth_steps_are_accurate_beside_one(device, dtype):
    x = samples(dtype)
    wide = x.astype(np.longdouble)
    nodes = [node("Sigmoid", "x", "a"), node("Gelu", "x", "b"), node("Gelu", "x", "c", approximate="tanh")]
    sigmoid, gelu, tanh_gelu = run(device, build(nodes, {"x": x}), {"x": x})
    assert_near(sigmoid, 1 / (1 + np.exp(-wide)), 100, "tail")
    assert_near(sigmoid, 1 / (1 + np.exp(-wide)), 2, floor=1)
    assert_near(gelu, wide * (1 + erf(wide / math.sqrt(2))) / 2, 3 if dtype == "float32" else 64, floor=1)
    assert_near(tanh_gelu, wide * (1 + np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))) / 2, 3, floor=1)


@np.errstate(all="ignore")
def test_functions_of_two_arguments(device, dtype):
    special = np.array([*SPECIAL, *np.negative(SPECIAL)], dtype)
    a = np.concatenate([np.repeat(special, len(special)), samples(dtype)])
    b = np.concatenate([np.tile(special, len(special)), np.random.default_rng(1).permutation(samples(dtype, 1))])
    # Residuals and remainders are as small as an operand's last bit, which must not be flushed to zero.
    a, b = (np.where(np.abs(each) < np.finfo(dtype).tiny * 2.0**55, each * 2.0**55, each) for each in (a, b))
    nodes = [node(name, "a b", name) for name in ("Div", "Pow", "Max", "Min")]
    nodes += [node("Mod", "a b", "fmod", fmod=1), node("Mod", "a b", "mod")]
    quotient, power, larger, smaller, fmod, mod = run(device, build(nodes, {"a": a, "b": b}), {"a": a, "b": b})
    x, y = a.astype(np.longdouble), b.astype(np.longdouble)
    assert_near(quotient, x / y, 1, "Div")
    # The logarithm's last bit is magnified by the exponent, up to the size of the result's own logarithm.
    magnified = np.nan_to_num(np.minimum(np.abs(y), np.abs(y * np.log(np.abs(x)))), posinf=0)
    assert_near(power, x**y, 3 + 2 * magnified, "Pow")
    assert_near(larger, np.maximum(x, y), 0, "Max")
    assert_near(smaller, np.minimum(x, y), 0, "Min")
    assert_near(fmod, np.fmod(x, y), 0, "fmod")
    assert_near(mod, np.mod(a, b), 0, "mod")


def test_whole_results_are_exact(device, dtype):
    n = np.arange(1, 4096, dtype=dtype)
    nodes = [node("Sqrt", "square", "root"), node("Div", "square n", "quotient"), node("Pow", "two small", "power")]
    feeds = {"n": n, "square": n * n, "two": np.full_like(n, 2), "small": n % 200 - 100}
    root, quotient, power = run(device, build(nodes, feeds), feeds)
    assert np.array_equal(root, n) and np.array_equal(quotient, n) and np.array_equal(power, 2 ** feeds["small"])


@np.errstate(all="ignore")
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_to_nearest_even(device, narrow):
    every = np.arange(2**15, dtype=np.uint16).view(narrow).astype(np.float32)
    ties = every[:-1] / 2 + every[1:] / 2
    x = np.concatenate([every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([65_520, 3.4e38])])
    x = np.concatenate([x, -x])
    x = x[~(np.abs(x) < np.finfo(np.float32).tiny)]
    (found,) = run(device, *single("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(narrow))))
    np.testing.assert_array_equal(found.astype(np.float32), x.astype(narrow).astype(np.float32))


@pytest.mark.parametrize("integer", [np.int32, np.uint32, np.int64, np.uint64])
def test_floats_saturate_into_integers(device, integer):
    x, limits = samples(np.float32), np.iinfo(integer)
    expected = [0 if math.isnan(each) else int(min(max(each, limits.min), limits.max)) for each in x.tolist()]
    (found,) = run(device, *single("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(integer))))
    assert found.tolist() == expected
