"""Resize, Upsample, and the operators that sample where data says."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from spatial_support import FEW, check_one_plan_serves, f32, with_constants
from support import IS_SHRUNK, build, check, i64, node, normal, on_reference, single

import anygpu

TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@st.composite
def resizes(draw):
    """The reference rounds floats, so sizes and factors are those for which it is exact at ties."""
    mode = draw(st.sampled_from(["linear", "nearest", "cubic"]))
    transform = draw(st.sampled_from(TRANSFORMS))
    attributes = {"mode": mode, "coordinate_transformation_mode": transform, "axes": [2, 3], "extrapolation_value": 9.0}
    if mode == "nearest":
        attributes["nearest_mode"] = draw(st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]))
    else:
        attributes |= {"antialias": draw(st.integers(0, 1)), "exclude_outside": draw(st.integers(0, 1))}
    x, roi = normal(2, 4, 9, 13), f32(0.25, -0.25, 0.75, 1.125) if transform == "tf_crop_and_resize" else None
    if mode == "nearest" or draw(st.booleans()):
        given = [f32(*(draw(st.sampled_from([2, 0.25, 0.5, 1, 4])) for _ in range(2)))]
    else:
        given = [None, i64(draw(st.integers(2, 20)), draw(st.integers(2, 20)))]
        attributes["keep_aspect_ratio_policy"] = draw(st.sampled_from(["stretch", "not_larger", "not_smaller"]))
    dynamic = draw(st.sampled_from([None, {2: "height"}]))
    return with_constants("Resize", x, roi, *given, channels_last=draw(st.booleans()), dynamic=dynamic, **attributes)


@FEW
@given(resizes())
def test_resize(device, case):
    aligns_corners = any(each.s == b"align_corners" for node in case[0].graph.node for each in node.attribute)
    assume(not (aligns_corners and onnx.__version__.startswith("1.23")))  # Its reference uses a fractional length.
    check(device, *case, reference=on_reference)


def test_a_long_signal_is_resampled_exactly(device):
    """Here position times rate passes 2**31, and float32 could not place a sample."""
    size, wanted = 100_003, 160_001
    x = np.arange(size, dtype=np.int32)
    expected = (np.arange(wanted) * size // wanted).astype(np.int32)
    check(device, *with_constants("Resize", x, None, None, i64(wanted), **FLOOR), reference=lambda *_: [expected])


@pytest.mark.skipif(IS_SHRUNK, reason="a device with no float64 blends integers in float32")
def test_large_integers_are_blended_exactly(device):
    x, attributes = np.int32([1, 5]) + 2**30, {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    expected = np.int32([1, 3, 5]) + 2**30
    check(device, *with_constants("Resize", x, None, None, i64(3), **attributes), reference=lambda *_: [expected])


def test_a_symmetric_resize_lands_exactly_on_pixels(device):
    """onnx.reference is a whole pixel out here."""
    symmetric = {"coordinate_transformation_mode": "half_pixel_symmetric", "mode": "linear"}
    check(device, *with_constants("Resize", normal(9, 13), None, f32(0.5, 1.7), **symmetric))
    x, attributes = normal(13), {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": "floor"}
    check(device, *with_constants("Resize", x, None, f32(0.25), **attributes), reference=lambda *_: [x[[2, 6, 10]]])


def test_a_scale_means_the_simple_fraction_nearest_to_it(device):
    check(device, *with_constants("Resize", normal(10, 10), None, f32(0.6, 0.7), **FLOOR))


def test_integers_are_rounded_and_saturated(device):
    x = np.array([[0, 255, 255, 0, 0, 255]], np.uint8)
    check(device, *with_constants("Resize", x, None, f32(1, 2), mode="cubic"), reference=on_reference)


@pytest.mark.parametrize(
    ("op_type", "opset", "scale", "mode"), [("Upsample", 9, 2.5, "linear"), ("Resize", 10, 0.6, "nearest")]
)
def test_old_opsets(device, op_type, opset, scale, mode):
    check(device, *with_constants(op_type, normal(1, 2, 4, 7), f32(1, 1, 2, scale), opset=opset, mode=mode))


@pytest.mark.parametrize("attributes", [{"mode": "linear"}, {"mode": "cubic", "antialias": 1}])
def test_a_new_image_size_compiles_nothing(device, attributes):
    feeds = [{"x": normal(1, 2, *size)} for size in [(20, 50), (24, 30), (63, 17)]]
    resize = node("Resize", "x _ _ sizes", **attributes)
    model = build([resize], feeds[0], {"sizes": i64(1, 2, 24, 30)}, dynamic={"x": {2: "height", 3: "width"}})
    check_one_plan_serves(device, model, *feeds, reference=on_reference)


def test_resizing_nothing(device):
    check(device, *with_constants("Resize", normal(0, 2, 3, 3), None, f32(1, 1, 2, 2)))


def boxes(count):
    corners = np.random.default_rng(1).uniform(-6, 20, (count, 2))
    return np.concatenate([corners, corners + np.random.default_rng(2).uniform(0, 25, (count, 2))], 1).astype("f4")


@pytest.mark.parametrize(("mode", "ratio", "opset"), [("avg", 0, 16), ("avg", 2, 10), ("max", 3, 16)])
def test_roi_align(device, mode, ratio, opset):
    regions = np.concatenate([boxes(9), f32([-300, -200, 310, 220], [3, 3, 3, 3])])
    attributes = {
        "mode": mode,
        "sampling_ratio": ratio,
        "output_height": 3,
        "output_width": 2,
        "spatial_scale": 0.5,
        "opset": opset,
    }
    case = with_constants("RoiAlign", normal(2, 4, 9, 11), regions, np.arange(11) % 2, channels_last=True, **attributes)
    check(device, *case)


def test_no_regions(device):
    check(device, *single("RoiAlign", normal(1, 2, 4, 4), normal(0, 4), i64()))


def test_max_roi_pool(device):
    regions = np.concatenate([np.arange(9, dtype="f4")[:, None] % 2, boxes(9)], 1)
    check(device, *single("MaxRoiPool", normal(2, 3, 9, 11), regions, pooled_shape=[2, 3], spatial_scale=0.5))


def test_deformable_convolution(device):
    x, weights, offsets = normal(2, 8, 5, 6), normal(6, 4, 2, 3, seed=1), normal(2, 4 * 6 * 2, 3, 4, seed=2) * 2
    attributes = {"group": 2, "offset_group": 4, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    case = single("DeformConv", x, weights, offsets, normal(6), normal(2, 4 * 6, 3, 4, seed=3), **attributes)
    check(device, *case, reference=on_reference)


@pytest.mark.parametrize(("size", "align_corners"), [((2, 1, 3, 5), 0), ((2, 1, 2, 3, 4), 1)])
def test_affine_grid(device, size, align_corners):
    theta = normal(2, len(size) - 2, len(size) - 1)
    check(device, *with_constants("AffineGrid", theta, i64(*size), align_corners=align_corners))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (with_constants("Resize", normal(2, 2), None, f32(1, -2)), "positive"),
        (with_constants("Resize", normal(2, 2), None, f32(2)), "scales or sizes"),
        (single("RoiAlign", normal(1, 1, 4, 4), boxes(1), i64(1)), "batch index"),
    ],
)
def test_bad_input_is_named(device, case, message):
    with pytest.raises(anygpu.Error, match=message):
        anygpu.InferenceSession(case[0], device, fallback=False).run(None, case[1])
