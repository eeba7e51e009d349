"""A seeded random graph gives the same results with its inputs fed to kernels, and made constant and folded."""

import os

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from support import build, kernels_of, node

import anygpu
from anygpu_graph.importing.loading import load
from anygpu_graph.passes.folding import RULES
from anygpu_graph.passes.reference import TRUSTED
from anygpu_graph.passes.simplify import simplify

ALL = os.environ.get("ANYGPU_TEST_ALL") == "1"
SEEDS = range(18 if ALL else 6)
FLOATS = {np.dtype("f2"): 4e-3, np.dtype("f4"): 2e-5, np.dtype(ml_dtypes.bfloat16): 3e-2}  # With their tolerances.
TYPES = [*FLOATS, np.dtype("i4"), np.dtype("i1"), np.dtype("i8"), np.dtype("u1"), np.dtype("u4"), np.dtype("?")]

# Each form is "operator inputs", and its attributes. a and b are matrices of one shape, `long` has many rows, p and q
# are masks. Those inputs are fed or folded; the others are always constant.
ANY = [
    *[(f"{name} a", {}) for name in ("Identity", "Transpose", "Flatten", "Shape", "Size", "NonZero", "Trilu")],
    *[("Cast a", {"to": to}) for to in (1, 3, 6, 7, 9, 10, 16)],
    ("CastLike p a", {}), ("Equal a b", {}), ("Where p a b", {}), ("Concat a b", {"axis": -1}),
    ("Gather a back", {"axis": 1}), ("GatherElements a places", {"axis": 1}), ("GatherND a pairs", {}),
    ("ScatterND a rows b", {}), ("Reshape a flat", {}), ("Unsqueeze a back", {}), ("Squeeze a", {}),
    ("Slice a back far one step", {}), ("Expand a larger", {}), ("Tile a twice", {}), ("Pad a pads", {}),
    ("Pad a pads", {"mode": "reflect"}), ("Pad a cuts", {"mode": "edge"}), ("Split a", {"num_outputs": 1}),
    ("Compress a choice", {"axis": 1}), ("EyeLike a", {"k": 1}), ("Trilu a back", {"upper": 0}),
    ("ConstantOfShape twice", {}), ("Not p", {}), ("And p q", {}), ("Or p q", {}), ("Xor p q", {}),
]  # fmt: skip
NUMERIC = [
    *[(f"{name} a b", {}) for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Less", "LessOrEqual", "Greater")],
    *[(f"{name} a", {}) for name in ("Abs", "Sign", "Clip", "ArgMax", "ArgMin", "ReduceMax", "Neg", "Relu")],
    ("GreaterOrEqual a b", {}), ("Clip a low high", {}), ("Clip a high low", {}), ("Mod a b", {"fmod": 1}),
    ("ArgMax a", {"axis": 1, "select_last_index": 1}), ("ReduceMin a one", {"keepdims": 0}), ("Pow a small", {}),
    ("ReduceSum a one", {}), ("ReduceSum long zero", {}), ("ReduceMean long zero", {}), ("CumSum long axis", {}),
    ("CumSum a axis", {"exclusive": 1, "reverse": 1}), ("ReduceProd vector", {}), ("Sum a b a", {}),
    ("MatMul long square", {}), ("Einsum long long", {"equation": "ki,kj->ij"}), ("Einsum long", {"equation": "ij->j"}),
    ("ScatterND a same b", {"reduction": "add"}), ("ScatterND a same b", {"reduction": "max"}),
]  # fmt: skip
REAL = [
    *[(f"{name} a", {}) for name in ("Sqrt", "Floor", "Ceil", "Round", "Reciprocal", "Exp", "Log", "Sigmoid", "Tanh")],
    *[(f"{name} a", {}) for name in ("Sin", "Cos", "IsNaN", "IsInf")],
    ("Pow a b", {}), ("QuantizeLinear a high", {}), ("DequantizeLinear bytes high", {}), ("AffineGrid theta image", {}),
]  # fmt: skip
WHOLE = [("Mod a b", {}), ("BitwiseAnd a b", {}), ("BitwiseOr a b", {}), ("BitwiseXor a b", {}), ("BitwiseNot a", {})]
# Their inputs decide their shapes, so they are folded even when those are fed.
ONLY_FOLDED = {"BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix", "Range"}
INDICES = {
    "back": [-1], "one": [1], "zero": [0], "axis": 0, "far": [-99], "step": [-2], "flat": [0, -1, 1], "twice": [2, 1],
    "larger": [2, 1, 1], "pads": [1, 0, 2, 3], "cuts": [1, -1, 0, 2], "places": [[-1, 0, 2]] * 4, "image": [1, 1, 3, 2],
    "pairs": [[-1, 2], [0, -5]], "rows": [[3], [-4], [2], [1]], "same": [[1], [1], [0], [1]], "small": 3,
}  # fmt: skip


def values(random, dtype, *shape):
    """Ordinary numbers, with the type's awkward ones strewn among them."""
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype in FLOATS:
        usual, awkward = random.standard_normal(shape) * 3, [0, 0.5, -2.5, 1, 300, -6e4, np.inf, -np.inf, np.nan]
    else:
        usual, awkward = (
            random.integers(-9, 9, shape),
            np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype),
        )
    return np.where(random.random(shape) < 0.25, random.choice(awkward, shape).astype(dtype), usual.astype(dtype))


def draw(seed, count):
    """Nodes, the arrays that may be fed, and the constants."""
    random, dtype = np.random.default_rng(seed), TYPES[seed % len(TYPES)]
    forms = ANY + ([] if dtype.kind == "b" else NUMERIC + (REAL if dtype in FLOATS else WHOLE))
    if dtype.itemsize == 1:
        forms = [each for each in forms if not each[0].startswith("MatMul")]  # ONNX has none for bytes.
    chosen = [forms[n] for n in random.permutation(len(forms))[:count]]
    nodes = [node(*form.split(" ", 1), f"y{n}", **attributes) for n, (form, attributes) in enumerate(chosen)]
    arrays = {name: values(random, dtype, 4, 5) for name in "ab"}
    arrays |= {name: values(random, np.dtype(bool), 4, 5) for name in "pq"}
    arrays |= {
        "long": random.uniform(0.5, 3, (3000, 2)).astype(dtype),
        "vector": random.uniform(0.5, 3, 9).astype(dtype),
    }
    arrays |= {"bytes": values(random, np.dtype("i1"), 7), "theta": random.uniform(0, 2, (1, 2, 3)).astype(dtype)}
    constants = {name: np.int64(items) for name, items in INDICES.items()}
    constants |= {"low": np.array(1, dtype), "high": np.array(3, dtype), "square": np.ones((2, 2), dtype)}
    return nodes, arrays, constants | {"choice": np.array([True, False, True])}


def assert_folds_as_it_runs(device, nodes, arrays, constants):
    def results(model, feeds):
        return anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)

    fed = results(build(nodes, arrays, constants), arrays)
    folded = results(model := build(nodes, {}, constants | arrays), {})
    makers = {each.output[0]: each for each in nodes}
    for output, on_host, on_device in zip(model.graph.output, folded, fed, strict=True):
        what = helper.printable_node(makers[output.name])
        assert (on_host.shape, on_host.dtype) == (on_device.shape, on_device.dtype), what
        if bound := FLOATS.get(on_host.dtype):
            np.testing.assert_allclose(on_host.astype("f8"), on_device.astype("f8"), bound, bound, err_msg=what)
        else:
            np.testing.assert_array_equal(on_host, on_device, err_msg=what)
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_folded_nodes_agree_with_their_kernels(device, seed):
    nodes, arrays, constants = draw(seed, count=8 if ALL else 4)
    simplify(model := load(assert_folds_as_it_runs(device, nodes, arrays, constants)), lambda _: False)
    assert len(model.graph) < len(nodes), "nothing was folded"


def test_the_forms_cover_every_operator_that_is_folded():
    assert {form.split()[0] for form, _ in ANY + NUMERIC + REAL + WHOLE} == {*RULES, *TRUSTED} - ONLY_FOLDED


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sums_and_chains_of_16_bit_floats_are_folded_in_float32(device, dtype):
    nodes = [
        node("ReduceMean", "ones zero", "mean"),
        node("CumSum", "ones axis", "running"),
        node("Mul", "large large", "square"),
        node("Transpose", "square", "moved"),
        node("Div", "moved large", "back"),
    ]
    arrays = {"ones": np.ones((5000, 2), dtype), "large": np.full((2, 2), 301, dtype)}
    model = assert_folds_as_it_runs(device, nodes, arrays, {"zero": np.int64([0]), "axis": np.int64(0)})
    session = anygpu.InferenceSession(model, device, fallback=False)
    mean, running, back = session.run(None, {})
    assert (mean == 1).all() and (running[-1] == dtype(5000)).all() and (back == dtype(301)).all()
    assert not kernels_of(session)
