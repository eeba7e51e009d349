"""Small ONNX models that exercise the mistakes GPU back ends commonly make.

`CASES` maps a name to a function returning `(model, feeds)`. Every case has
one right answer, which onnxruntime's CPU provider gives. Compare shapes, dtypes
and integers exactly; compare floats with a tolerance, with NaN equal to NaN.

Tensor data arrives through graph inputs, so constant folding cannot hide a
kernel. Where a fault has several variants, the model has one output for each.
"""

from itertools import product

import numpy as np
import support
from onnx import TensorProto
from support import i64, node, normal, single

INF, NAN = np.inf, np.nan
PADDING_MODES = ("zeros", "border", "reflection")
MAX_GROUPS = 65_535  # The work-group count per axis that every Vulkan device allows.

CASES = {}


def case(function):
    """Register a case under its function's name."""
    CASES[function.__name__] = function
    return function


# Building blocks


def f16(values):
    return np.array(values, np.float16)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def uniform(bound, *shape, seed=1):
    return f32(np.random.default_rng(seed).uniform(-bound, bound, shape))


def ramp(*shape):
    """Return 1, 2, 3, ... so that a misplaced or unwritten element shows."""
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def names(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


def build(nodes, feeds, *, constants=None, opset=21, symbolic=False):
    dynamic = {name: dict(enumerate(names(f"{name}_dim", x.ndim))) for name, x in feeds.items() if symbolic}
    return support.build(nodes, feeds, constants, opset, dynamic), feeds


# Range


def ranges(dtype, *triples):
    """Build one Range node for each `(start, limit, delta)`."""
    nodes, feeds = [], {}
    for index, triple in enumerate(triples):
        inputs = [f"{role}{index}" for role in ("start", "limit", "delta")]
        feeds.update({name: np.array(value, dtype) for name, value in zip(inputs, triple)})
        nodes.append(node("Range", inputs, f"y{index}"))
    return build(nodes, feeds)


@case
def range_negative_delta():
    """A negative delta counts down and stops before the limit."""
    return ranges(np.int32, (10, 0, -3), (5, -5, -1), (-2, -11, -4), (1, 0, -7))


@case
def range_empty():
    """A limit equal to the start, or on the wrong side of it, gives no elements."""
    return ranges(np.int32, (3, 3, 5), (7, 2, 1), (2, 7, -1), (0, -1, 4))


@case
def range_float_step_count():
    """The length is (limit - start) / delta rounded up, for fractional steps too."""
    return ranges(np.float32, (0, 1, 0.3), (0, 0.5, 1), (1, -1, -0.375), (0, 64, 0.5))


@case
def range_int64_past_int32():
    """Int64 starts and steps keep their upper 32 bits."""
    return ranges(
        np.int64,
        (2**31 - 3, 2**31 + 3, 1),
        (2**40, 2**40 + 3, 1),
        (0, 11 * 10**9, 10**9),
        (5, -(2**34), -(2**32)),
    )


@case
def range_int64_past_float64():
    """Int64 values stay exact above 2**53, where float64 skips integers."""
    return ranges(np.int64, (2**53 + 1, 2**53 + 9, 1), (2**60 + 1, 2**60 + 4097, 1024))


# Abs, Exp, Sqrt, Rsqrt, Tanh


def sqrt_and_rsqrt(x):
    """ONNX has no Rsqrt: exporters write it as Sqrt followed by Reciprocal."""
    nodes = [
        node("Sqrt", "x", "sqrt"),
        node("Sqrt", "x_again", "root"),
        node("Reciprocal", "root", "rsqrt"),
    ]
    return build(nodes, {"x": x, "x_again": x.copy()})


@case
def abs_int32_exact():
    """Abs of an int32 is exact above 2**24."""
    return single("Abs", i32([0, -1, 2**24 + 1, -(2**24) - 3, 2**31 - 1, 1 - 2**31, -123456789]))


@case
def exp_overflow_and_underflow():
    """Exp is finite up to 88.7, infinite beyond, and zero for very negative input."""
    return single("Exp", f32([-INF, -1e30, -200, -80, 0, 80, 88.5, 89, 200, 1e30, INF, NAN]))


@case
def sqrt_negative_and_zero():
    """Negative input gives NaN, but negative zero does not: its Rsqrt is minus infinity."""
    return sqrt_and_rsqrt(f32([-INF, -4, -1e-30, -0.0, 0.0, 1e-30, 4, 3e38, INF, NAN]))


@case
def tanh_large():
    """Tanh saturates at plus or minus one, never gives NaN for a number, and keeps NaN."""
    sizes = f32([0, 1e-6, 0.5, 5, 6, 10, 43.9, 44.5, 88, 89, 1000, 3e38, INF])
    return single("Tanh", np.concatenate([sizes, -sizes, f32([NAN])]))


@case
def tanh_inside_gelu():
    """The tanh form of Gelu gives x for large x and zero for very negative x."""
    sizes = f32([0.5, 3, 10.5, 13.5, 21, 100, 1e4])
    return single("Gelu", np.concatenate([sizes, -sizes]), approximate="tanh")


# LpNormalization


def lp_normalizations(x, axes, orders=(1, 2)):
    """Build one LpNormalization node for each axis and order."""
    nodes = [node("LpNormalization", "x", f"p{p}_axis{axis}", axis=axis, p=p) for axis, p in product(axes, orders)]
    return build(nodes, {"x": x})


@case
def lpnorm_zero_vector():
    """A vector of zeros normalises to zeros and leaves its neighbours alone."""
    return lp_normalizations(f32([[2, 0, -1], [0, 0, 0], [-6, 0, 8]]), axes=(0, 1))


@case
def lpnorm_signed_values_on_every_axis():
    """Both norms use magnitudes, so opposite signs do not cancel on any axis."""
    x = normal(2, 3, 5, 7)
    x[1] = -x[0]
    return lp_normalizations(x, axes=(0, 1, -2, -1))


@case
def lpnorm_fp16_sum_out_of_range():
    """Float16 vectors normalise even when their sums overflow or underflow float16."""
    scales = f32([[1], [300], [8000], [1e-4]])
    return lp_normalizations(f16(normal(4, 515) * scales), axes=(-1,))


# Split


def split_by_count(x, count, axis, **options):
    split = node("Split", "x", names("y", count), axis=axis, num_outputs=count)
    return build([split], {"x": x}, **options)


def split_by_sizes(x, sizes, axis):
    split = node("Split", "x sizes", names("y", len(sizes)), axis=axis)
    return build([split], {"x": x}, constants={"sizes": i64(*sizes)})


@case
def split_uneven_last_part_smaller():
    """Ten elements in three parts split 4, 4, 2, and in four parts 3, 3, 3, 1."""
    nodes = [
        node("Split", "x", names("third", 3), axis=1, num_outputs=3),
        node("Split", "x", names("quarter", 4), axis=-1, num_outputs=4),
    ]
    return build(nodes, {"x": ramp(2, 10, 10)})


@case
def split_symbolic_shape():
    """Part sizes come from the run-time shape when the model's dimensions are symbolic."""
    return split_by_count(ramp(1, 13, 22), 2, axis=1, symbolic=True)


@case
def split_sizes_at_run_time():
    """Sizes fed as a graph input are honoured, on a negative axis."""
    split = node("Split", "x sizes", names("y", 3), axis=-2)
    return build([split], {"x": ramp(2, 9, 3), "sizes": i64(1, 6, 2)})


@case
def split_some_parts_empty():
    """Parts of size zero may come first, last or between parts that hold data."""
    return split_by_sizes(ramp(3, 7), [0, 2, 0, 5, 0], axis=1)


@case
def split_many_outputs():
    """Split may have more outputs than a kernel can bind buffers."""
    return split_by_count(ramp(1, 120, 3, 5), 40, axis=1)


# GridSample


def grid_samples(x, grid, modes, paddings=PADDING_MODES, opset=21):
    """Build one GridSample node for each mode, padding mode and corner alignment."""
    nodes = [
        node(
            "GridSample",
            ["x", "grid"],
            f"{mode}_{padding}_align{align}",
            mode=mode,
            padding_mode=padding,
            align_corners=align,
        )
        for mode, padding, align in product(modes, paddings, (0, 1))
    ]
    return build(nodes, {"x": x, "grid": grid}, opset=opset)


def lattice(coordinates, rank=2):
    """Return a grid that holds every combination of the given coordinates."""
    return f32(np.stack(np.meshgrid(*[coordinates] * rank, indexing="ij"), axis=-1)[None])


@case
def gridsample_linear_opset20_name():
    """From opset 20 the mode is spelt "linear", and it interpolates under every padding."""
    return grid_samples(normal(2, 3, 4, 7), uniform(1.5, 2, 5, 6, 2), ["linear"], opset=20)


@case
def gridsample_opset16_names():
    """Before opset 20 the same modes are spelt "bilinear" and "bicubic"."""
    grid = uniform(1.5, 2, 5, 6, 2)
    return grid_samples(normal(2, 3, 4, 7), grid, ["bilinear", "bicubic"], ["zeros"], opset=16)


@case
def gridsample_reflects_repeatedly():
    """Points on the edge or several widths outside reflect until they land in the image."""
    grid = lattice([-7.3, -5, -3.5, -3, -1.1, -1, 0.2, 1, 1.1, 2.6, 3, 9.4])
    return grid_samples(normal(1, 2, 4, 5), grid, ["linear", "cubic"], ["reflection"])


@case
def gridsample_cubic_near_border():
    """Just inside the edge, cubic sampling pads each of its 16 taps and leaves the point."""
    grid = lattice([-1, -0.95, -0.85, -0.6, 0.1, 0.7, 0.85, 0.95, 1])
    return grid_samples(normal(1, 2, 4, 5), grid, ["cubic"], ["zeros", "border"])


@case
def gridsample_nearest_ties():
    """A point halfway between two pixels takes the one with the even index."""
    grid = lattice(np.arange(-12, 13) / 8)
    return grid_samples(ramp(1, 1, 5, 4), grid, ["nearest"], ["zeros", "border"])


@case
def gridsample_5d():
    """A volume's grid is ordered x, y, z, with unequal sides and several channels."""
    return grid_samples(normal(2, 5, 3, 4, 6), uniform(1.4, 2, 2, 3, 5, 3), ["linear"])


@case
def gridsample_height_one():
    """An axis of size one samples its only row, without dividing by its zero span."""
    return grid_samples(normal(3, 1, 1, 8), uniform(1.8, 3, 1, 9, 2), ["linear", "nearest"])


@case
def gridsample_far_outside_zeros():
    """Finite points beyond int32 range give zero under zero padding."""
    grid = lattice([-3e9, -7e7, 0.3, 7e7, 3e9])
    return grid_samples(ramp(1, 1, 6, 64), grid, ["linear", "nearest", "cubic"], ["zeros"])


@case
def gridsample_fp16_wide_image():
    """Float16 sampling keeps sub-pixel positions beyond column 2048."""
    x, grid = f16(normal(1, 1, 2, 4096)), f16(uniform(1, 1, 2, 50, 2))
    return grid_samples(x, grid, ["linear"], ["border"])


# Arithmetic, casts and indexing


@case
def pow_negative_base():
    """A negative base has a signed whole power and a NaN fractional one; x**0 is one."""
    return single("Pow", f32([[-2000], [-2], [-1], [0], [1.5]]), f32([0, 1, 2, 3, -1, -2, 0.5]))


@case
def mod_negative_operands():
    """Mod takes the divisor's sign, fmod takes the dividend's, and Div truncates."""
    nodes = [
        node("Mod", "a b", "mod"),
        node("Mod", "a b", "fmod", fmod=1),
        node("Div", "a b", "quotient"),
    ]
    dividends = i32([[-(2**24) - 1], [-700], [-6], [-1], [0], [7]])
    return build(nodes, {"a": dividends, "b": i32([3, -3, 640, -1])})


@case
def cast_float_to_int64():
    """Floats truncate towards zero and may exceed int32 range."""
    x = f32([-2.9, -0.5, 0.5, 2.9, 3e9, -3e9, 2**40, -1e18])
    return single("Cast", x, to=TensorProto.INT64)


@case
def where_broadcasts_every_input():
    """The output has the broadcast shape of all inputs, and unselected NaNs stay out."""
    nodes = [
        node("Where", "mask column row", "mixed"),
        node("Where", "flag nan row", "scalar_condition"),
    ]
    feeds = {
        "mask": normal(3, 1, 7) > 0,
        "column": ramp(5, 1),
        "row": -ramp(7),
        "flag": np.array(False),
        "nan": f32([NAN]),
    }
    return build(nodes, feeds)


@case
def gather_negative_indices():
    """Negative indices count from the end of the run-time axis."""
    nodes = [
        node("Gather", "x table", "by_table", axis=1),
        node("Gather", "x last", "by_scalar", axis=-1),
    ]
    feeds = {"x": ramp(2, 5, 3), "table": i64([-1, 0], [-5, 4]), "last": np.array(-1)}
    return build(nodes, feeds, symbolic=True)


# Softmax, LayerNormalization and Resize


@case
def softmax_masked_and_very_negative():
    """Masked entries get zero, and rows of very large or very negative values sum to one."""
    x = normal(5, 301)
    x[0, :-1] = -INF
    x[1, 3:] = -INF
    x[2] -= 1000
    x[3] += 1000
    x[4] = np.finfo(np.float32).min
    nodes = [node("Softmax", "long", "long_rows"), node("Softmax", "short", "short_rows")]
    return build(nodes, {"long": x, "short": normal(2, 11) - 500})


@case
def layernorm_large_mean():
    """A mean far larger than the spread does not cancel the variance away."""
    spread = np.tile(f32([-1.5, 0.5, 1.5, -0.5]), 4)
    x = np.stack([spread + 1024, spread - 4096, spread + 32768, np.full_like(spread, 1234)])
    return single("LayerNormalization", x, np.ones_like(spread), np.zeros_like(spread))


@case
def resize_nearest_whole_factor():
    """Upsampling by a whole factor repeats every pixel equally, whatever the size."""
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    nodes = [
        node("Resize", "image _ _ sizes", "doubled", **nearest),
        node("Resize", "signal _ scales", "stretched", **nearest),
    ]
    feeds = {"image": ramp(1, 1, 214, 227), "signal": ramp(1, 1, 1, 72)}
    constants = {"sizes": i64(1, 1, 428, 454), "scales": f32([1, 1, 1, 300])}
    return build(nodes, feeds, constants=constants)


# Empty and very large tensors


@case
def empty_tensor_through_elementwise_ops():
    """An empty tensor flows through unary and broadcasting ops and keeps its shape."""
    nodes = [node("Exp", "x", "exp"), node("Add", "exp column", "y")]
    return build(nodes, {"x": normal(2, 0), "column": normal(2, 1)})


@case
def large_elementwise_dispatch():
    """Every element is computed when groups of 256 number more than 65,535."""
    return single("Abs", normal((MAX_GROUPS + 2) * 256 + 3))


@case
def large_row_count_dispatch():
    """Every row is computed when one group for each row would exceed 65,535 groups."""
    nodes = [node("LpNormalization", "x", "unit"), node("Softmax", "x", "softmax")]
    return build(nodes, {"x": normal(MAX_GROUPS + 1000, 5)})
