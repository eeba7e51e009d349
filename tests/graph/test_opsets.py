"""The operators against every version of their schemas, and the corners of the spec that node tests miss."""

from collections import defaultdict

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import assert_same, build, check, i64, kernels_of, node, normal, on_reference, single

import anygpu
from anygpu_kernels import operators  # noqa: F401  (importing the operators registers them)
from anygpu_kernels.operators import registry

OLDEST = 7
INF, LARGEST = np.inf, np.finfo(np.float32).max


def histories():
    """By registered operator, its schemas from the one in force at the oldest opset on."""
    found = defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda each: each.since_version):
        if (schema.domain, schema.name) in registry.OPERATORS:
            key = schema.domain, schema.name
            found[key] = [*found[key], schema] if schema.since_version > OLDEST else [schema]
    return [(registry.OPERATORS[key].signature, schemas) for key, schemas in found.items()]


def test_every_version_fits_its_function():
    """With all its inputs and attributes, and with only those that are required or have defaults."""
    misfits = []
    for signature, schemas in histories():
        supplied = {"opset", "outputs"} & signature.parameters.keys()
        for schema in schemas:
            always = {name for name, each in schema.attributes.items() if each.required or each.default_value.type}
            for inputs, attributes in ((len(schema.inputs), schema.attributes), (schema.min_input, always)):
                try:
                    signature.bind(*range(inputs), **dict.fromkeys({*attributes, *supplied}))
                except TypeError as error:
                    misfits.append(f"{schema.name} {schema.since_version}: {error}")
    assert not misfits


def test_a_version_that_lacks_an_attribute_gets_its_later_default():
    """The exceptions are the attributes whose arrival, or removal, changed the behaviour."""
    differing = set()
    for signature, schemas in histories():
        defaults = {name: each.default_value for schema in schemas for name, each in schema.attributes.items()}
        for name, default in defaults.items():
            if default.type and any(name not in schema.attributes for schema in schemas):
                ours, theirs = signature.parameters[name].default, ir.serde.deserialize_attribute(default).value
                if (np.float32(ours) if isinstance(ours, float) else ours) != theirs:
                    differing.add(f"{schemas[0].name} {name}")
    assert differing == {"Clip min", "Clip max", "DFT axis", "RoiAlign coordinate_transformation_mode"}


def check_value(device, op_type, arrays, expected, opset=21, **attributes):
    """With the arrays as inputs, and as constants, which the host may fold."""
    named = {f"x{number}": array for number, array in enumerate(arrays)}
    nodes = [node(op_type, list(named), **attributes)]
    for feeds, constants in ((named, {}), ({}, named)):
        check(device, build(nodes, feeds, constants, opset), feeds, reference=lambda *_: expected)


def test_defaults_are_the_schemas_float32_numbers(device):
    check(device, *single("LeakyRelu", np.float64([-1000, 2])), reference=on_reference)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_missing_bound_of_clip_is_the_last_finite_value(device, dtype):
    x, expected = (
        np.array([low, 2, high, np.nan], dtype) for low, high in [(-INF, INF), (1, ml_dtypes.finfo(dtype).max)]
    )
    check_value(device, "Clip", [x, np.array(1, dtype)], [expected])


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float64, -LARGEST), (np.float16, -INF)])
def test_before_opset_11_it_is_float32s(device, dtype, lowest):
    check_value(device, "Clip", [np.array([-INF, 2], dtype)], [np.array([lowest, 1], dtype)], opset=10, max=1.0)


def test_squeezing_no_axes_changes_nothing(device):
    x = normal(1, 3, 1)
    check_value(device, "Squeeze", [x, i64()], [x])


def test_the_mean_of_integers_whose_sum_overflows(device):
    x = np.int32([[2**31 - 1, 2**31 - 3], [-(2**31), -(2**31)]])
    check_value(device, "ReduceMean", [x], [np.int32([2**31 - 2, -(2**31)])], opset=13, axes=[1], keepdims=0)


def test_an_integer_exponent_keeps_all_its_bits(device):
    exponents = i64(2**24 + 1, 2**32, 2**32, 3)
    check_value(device, "Pow", [np.float32([-1, -1, 0, -2]), exponents], [np.float32([-1, 1, 0, -8])])
    check_value(device, "Pow", [np.int32([-1, -1, 0, -2]), exponents], [np.int32([-1, 1, 0, -8])])


@pytest.mark.parametrize(("taps", "attributes"), [(4, {"strides": [2]}), (3, {"dilations": [3], "pads": [1, 2]})])
def test_an_infinity_reaches_only_its_own_outputs_of_conv_transpose(device, taps, attributes):
    feeds = {"x": np.float32([[[1, 2, 3, INF, 4, 5, 6]]])}
    check(device, build([node("ConvTranspose", "x w", **attributes)], feeds, {"w": normal(1, 2, taps)}), feeds)


def test_a_mask_of_one_column_is_broadcast_in_opset_23_and_padded_later(device):
    q, k, v = normal(1, 1, 2, 4), normal(1, 1, 3, 4, seed=1), normal(1, 1, 3, 4, seed=2)
    unmasked = on_reference(*single("Attention", q, k, v, opset=23))
    for opset, expected in ((23, unmasked), (24, [v[:, :, [0, 0]]])):
        check(
            device,
            *single("Attention", q, k, v, np.ones((2, 1), bool), opset=opset),
            reference=lambda *_, y=expected: y,
        )


def test_batch_normalization_of_a_vector_has_one_channel(device):
    feeds, constants = {"x": normal(5)}, {name: np.float32([n]) for n, name in enumerate(["mean", "var", "scale", "b"])}
    training = node("BatchNormalization", "x scale b mean var", "y new_mean new_var", training_mode=1)
    check(device, build([training], feeds, constants), feeds)


def test_before_opset_7_a_slope_is_for_each_channel(device):
    x, slope = -np.ones((1, 2, 2), np.float32), np.float32([2, 3])
    check_value(device, "PRelu", [x, slope], [np.float32([[[-2, -2], [-3, -3]]])], opset=6)


def test_before_opset_7_dropout_trains_unless_it_is_told_not_to(device):
    feeds = {"x": np.ones(200, np.float32)}
    model = build([node("Dropout", "x", "kept", is_test=1), node("Dropout", "x", "y mask")], feeds, opset=6)
    kept, y, mask = anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)
    assert_same([kept, y], [feeds["x"], 2 * mask])
    assert set(mask) == {0, 1}


def test_arithmetic_on_sizes_is_folded_before_opset_7(device):
    feeds = {"x": normal(3, 4)}
    nodes = [node("Shape", "x", "n"), node("Add", "n more")]
    model = build(nodes, feeds, {"more": i64(1, 1)}, opset=6, dynamic={"x": {0: "rows"}})
    assert not kernels_of(check(device, model, feeds, reference=lambda *_: [i64(4, 5)]))
