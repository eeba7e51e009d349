"""The ways in which a random graph, `g`, grows from one of its values."""

import contextlib
import math

import numpy as np
from draft_graph import MOST_ELEMENTS, Layer, Rejected
from onnx import TensorProto

TYPES = ["float32"] * 9 + ["float16", "float16", "int32", "int64", "int64", "uint8", "int8", "int16", "bool"]
FAR = 2**63 - 1
MOVES = {}


def move(weight):
    """A move takes a value, adds nodes that read it, and returns their results."""
    return lambda function: MOVES.__setitem__(function, weight) or function


def require(condition):
    if not condition:
        raise Rejected


def is_fixed(dim):
    return len(set(dim)) == 1


def replaced(items, axis, item):
    return [*items[:axis], item, *items[axis + 1 :]]


@move(6)
def unary(g, x):
    if x.dtype == bool:
        return g.add("Not", x)
    return g.add(g.pick(["Neg", "Abs", "Relu", "Identity", "Floor", "Sign", "Tanh", "Sigmoid", "Erf", "Exp"]), x)


@move(12)
def binary(g, x):
    names = ["And", "Or", "Xor"] if x.dtype == bool else ["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]
    return g.add(g.pick(names), *g.random.sample([x, g.partner(x)], 2))


@move(1)
def divide(g, x):
    divisor = g.add("Add", g.add("Abs", g.partner(x)), g.constant(1, x.dtype))
    return g.add("Div" if x.dtype.kind == "f" else g.pick(["Div", "Mod"]), x, divisor)


@move(1)
def add_many(g, x):
    return g.add(g.pick(["Sum", "Max"]), x, *(g.partner(x) for _ in range(g.pick([2, 3, 6]))))


@move(3)
def select(g, x):
    condition = g.add(g.pick(["Less", "GreaterOrEqual", "Equal"]), x, g.partner(x))
    return condition if g.chance(0.3) else g.add("Where", condition, x, g.partner(x))


@move(3)
def cast(g, x):
    dtype = np.dtype(g.pick(TYPES))
    if x.dtype.kind == "f" and dtype.kind in "iu":  # ONNX leaves a float that does not fit undefined.
        require(x.scale < 127)
        x = g.add("Abs", x) if dtype.kind == "u" else x
    return g.typed(x, dtype)


@move(6)
def transpose(g, x):
    require(x.rank > 1)
    return g.add("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


@move(7)
def reshape(g, x):
    dims = x.dims
    for _ in range(g.pick([1, 1, 2])):
        axis, kind = g.random.randint(0, len(dims)), g.pick(["merge", "merge", "split", "split", "swap", "add"])
        pair = dims[axis : axis + 2]
        factors = [n for n in (2, 3, 4, 8) if pair and all(size % n == 0 for size in pair[0])]
        if kind == "merge" and len(pair) == 2:
            dims[axis : axis + 2] = [tuple(map(math.prod, zip(*pair)))]
        elif kind == "split" and factors:
            factor = g.pick(factors)
            dims[axis : axis + 1] = g.random.sample([g.fixed(factor), tuple(size // factor for size in pair[0])], 2)
        elif kind == "swap":
            dims[axis : axis + 2] = pair[::-1]
        else:
            dims.insert(axis, g.fixed(1))
    require(len(dims) <= 6)
    return g.reshaped(x, dims)


@move(1)
def reshape_as_another(g, x):
    alike = [each for each in g.pool if [a.size for a in each.arrays] == [a.size for a in x.arrays]]
    other = g.pick(alike or [x])
    result = g.add("Reshape", x, g.add("Shape", other), allowzero=1)
    return g.add("Add", result, g.typed(other, x.dtype))


@move(6)
def cut(g, x):
    def bound(axis):
        if g.chance(0.15):
            return tuple(g.random.randint(-size, size) for size in x.dims[axis])
        return g.pick(g.symbols) if g.chance(0.1) else g.fixed(g.pick([0, 1, 1, 2, 3, 4, 8]))

    axes = sorted({g.axis(x), g.axis(x)})
    steps, ranges = [g.pick([1, 1, 1, 1, 2, 3, -1, -1, -2]) for _ in axes], []
    for axis, step in zip(axes, steps):
        near = bound(axis) if step > 0 or g.chance(0.5) else g.fixed(-FAR)
        far = g.fixed(FAR) if g.chance(0.5) else tuple(-size or FAR for size in bound(axis))
        ranges.append((near, far) if step > 0 else (far, near))
    result = g.add("Slice", x, *map(g.numbers, zip(*ranges)), g.constant(axes), g.constant(steps))
    require(any(array.size for array in result.arrays) or g.chance(0.1))
    return result


@move(1)
def mirror(g, x):
    """The same value read in two ways by one node."""
    axis = g.axis(x)
    twins = [other for other in range(x.rank) if other != axis and x.dims[other] == x.dims[axis]]
    if twins:
        order = replaced(replaced(list(range(x.rank)), axis, twins[0]), twins[0], axis)
        return g.add("Sub", x, g.add("Transpose", x, perm=order))
    return g.add("Sub", x, g.add("Slice", x, *(g.constant([n]) for n in (-1, -FAR, axis, -1))))


@move(0.7)
def roll(g, x):
    axis, start = g.constant([g.axis(x)]), g.constant([g.pick([-3, -1, 0, 1, 2, 5])])
    tail, head = g.add("Slice", x, start, g.constant([FAR]), axis), g.add("Slice", x, g.constant([0]), start, axis)
    return g.add("Concat", tail, head, axis=int(axis.arrays[0][0]))


@move(3)
def expand(g, x):
    if x.rank and g.chance(0.3):
        return g.add("Tile", x, g.constant([g.pick([1, 1, 2, 3]) for _ in x.dims]))
    require(x.rank < 5)
    x = g.add("Unsqueeze", x, g.constant([g.random.randint(0, x.rank)]))
    dims = [g.dim() if dim == g.fixed(1) else g.pick([dim, g.fixed(1)]) for dim in x.dims]
    require(math.prod(max(*a, *b) for a, b in zip(dims, x.dims)) <= MOST_ELEMENTS)
    return g.add("Expand", x, g.numbers(dims))


@move(6)
def concat(g, x):
    axis, parts = g.axis(x), [x]
    old = [each for each in g.pool if each.rank == x.rank and replaced(each.dims, axis, 0) == replaced(x.dims, axis, 0)]
    for _ in range(g.pick([1, 1, 1, 2, 3, 5])):
        is_old = old and g.chance(0.7)
        parts.append(g.typed(g.pick(old), x.dtype) if is_old else g.fresh(replaced(x.dims, axis, g.dim()), x.dtype))
    return g.add("Concat", *g.random.sample(parts, len(parts)), axis=axis)


@move(3)
def split(g, x):
    axis, count = g.axis(x), g.pick([2, 2, 3])
    if g.chance(0.5):
        return g.add("Split", x, axis=axis, num_outputs=count, outputs=count)
    first = g.random.randint(0, min(x.dims[axis]))
    return g.add("Split", x, g.numbers([g.fixed(first), tuple(n - first for n in x.dims[axis])]), axis=axis, outputs=2)


@move(9)
def reduce(g, x):
    axes = g.constant(sorted({g.pick([g.axis(x), x.rank - 1]) for _ in range(g.pick([1, 1, 2, 3]))}))
    names = ["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin"] + ["ReduceMean", "ReduceL2"] * (x.dtype.kind == "f")
    result = g.add(g.pick(names), x, axes, keepdims=g.pick([1, 1, 0]))
    if g.chance(0.4):
        return result
    back = g.add(g.pick(["Sub", "Max", "Mul"]), x, unary(g, result) if g.chance(0.3) else result)
    return [result, back, *([g.add(g.pick(names), back, axes)] if g.chance(0.3) else [])]


@move(3)
def normalise(g, x):
    x, axis = g.real(x), g.pick([g.axis(x), x.rank - 1])
    if g.chance(0.6):
        return g.add(g.pick(["Softmax", "LogSoftmax"]), x, axis=axis)
    return g.add("LayerNormalization", x, *(g.fresh(x.dims[axis:], x.dtype) for _ in range(2)), axis=axis)


@move(0.7)
def normalise_groups(g, x):
    """GroupNorm, as PyTorch spells it."""
    require(x.rank > 2 and is_fixed(x.dims[1]) and min(map(min, x.dims)))
    x, groups = g.real(x), g.pick([count for count in (1, 2, 3, 4) if x.dims[1][0] % count == 0])
    scale, bias = (g.fresh([g.fixed(groups)], x.dtype) for _ in range(2))
    rows = g.add("InstanceNormalization", g.add("Reshape", x, g.constant([0, groups, -1])), scale, bias)
    return g.add("Reshape", rows, g.add("Shape", x))


@move(1)
def find_extreme(g, x):
    return g.add(g.pick(["ArgMax", "ArgMin"]), x, axis=g.axis(x), keepdims=g.pick([0, 1]))


def positions(g, dims, sizes):
    require(min(sizes) and math.prod(map(max, dims)) <= MOST_ELEMENTS)
    arrays = [np.asarray(g.rng.integers(-size, size, [dim[run] for dim in dims])) for run, size in enumerate(sizes)]
    if all(map(is_fixed, dims)) and g.chance(0.5):
        return g.constant(g.rng.integers(-min(sizes), min(sizes), arrays[0].shape))
    return g.input(arrays)


@move(3)
def gather(g, x):
    axis = g.axis(x)
    if g.chance(0.3):
        return g.add("GatherElements", x, positions(g, replaced(x.dims, axis, g.dim()), x.dims[axis]), axis=axis)
    return g.add("Gather", x, positions(g, [g.dim() for _ in range(g.pick([0, 1, 1]))], x.dims[axis]), axis=axis)


@move(1)
def scatter(g, x):
    axis = g.axis(x)
    dims = replaced(x.dims, axis, g.dim())
    operands = positions(g, dims, x.dims[axis]), g.fresh(dims, x.dtype)
    return g.add("ScatterElements", x, *operands, axis=axis, reduction=g.pick(["add", "max"]))


@move(2)
def pad(g, x):
    require(x.rank)
    widths = g.constant([g.pick([0, 0, 0, 1, 2]) for _ in range(2 * x.rank)])
    return g.add("Pad", x, widths, mode=g.pick(["constant", "constant", "edge", "reflect"]))


@move(1)
def scan(g, x):
    require(all(array.size for array in x.arrays))  # onnxruntime 1.30 divides by zero, and dies.
    if g.chance(0.3):
        return g.add("TopK", x, g.constant([g.pick([1, 2, 3])]), axis=g.axis(x), outputs=2)
    return g.add("CumSum", x, g.constant(g.axis(x)), reverse=g.pick([0, 1]))


@move(1)
def count_up(g, x):
    """Sizes as data."""
    require(x.rank)
    size = g.add("Gather", g.add("Shape", x), g.constant(-1))
    return g.add("Add", x, g.typed(g.pick([size, g.add("Range", g.constant(0), size, g.constant(1))]), x.dtype))


@move(1)
def pool(g, x):
    require(3 <= x.rank <= 4 and all(min(dim) >= 3 for dim in x.dims[2:]))
    window, strides = ([g.pick(choices) for _ in x.dims[2:]] for choices in ([2, 3], [1, 2]))
    return g.add(g.pick(["MaxPool", "AveragePool"]), g.real(x), kernel_shape=window, strides=strides)


def with_epilogue(g, x):
    made = [x]
    for _ in range(g.pick([0, 1, 2, 3])):
        with contextlib.suppress(Rejected):
            made.append(g.pick([binary, binary, unary, transpose, reshape])(g, made[-1]))
    return made


@move(1.5)
def matmul(g, x):
    require(x.rank and max(x.dims[-1]) <= 200)
    x = g.real(x)
    old = [each for each in g.pool if 1 < each.rank <= x.rank and each.dims[-2] == x.dims[-1]]
    dims = [*(x.dims[:-2] if g.chance(0.3) else []), x.dims[-1], g.dim()]
    other = g.typed(g.pick(old), x.dtype) if old and g.chance(0.5) else g.fresh(dims, x.dtype)
    return with_epilogue(g, g.add("MatMul", x, other))


@move(0.5)
def layers(g, x):
    """Weights that are large enough for tensor cores to take them in fragments."""
    require(x.rank and is_fixed(x.dims[-1]) and 0 < x.dims[-1][0] <= 200)
    x = g.real(x)
    for _ in range(2):
        shape = x.dims[-1][0], g.pick([64, 70, 100, 128, 192])
        x = g.add("MatMul", x, g.constant(g.rng.standard_normal(shape) / math.sqrt(shape[0]), x.dtype))
    return with_epilogue(g, x)


@move(0.5)
def project(g, x):
    """Layers that share their input, and so become one GEMM."""
    require(x.rank > 1 and is_fixed(x.dims[-1]) and 0 < x.dims[-1][0] <= 200)
    x, results = g.real(x), []
    for width in [g.pick([3, 8, 32, 64]) for _ in range(g.pick([2, 3]))]:
        y = g.add("MatMul", x, g.constant(g.rng.integers(-2, 3, (x.dims[-1][0], width)) / 4, x.dtype))
        y = g.add("Add", y, g.constant(g.rng.integers(-8, 9, width) / 4, x.dtype)) if g.chance(0.6) else y
        y = g.add("Mul", y, g.constant(0.5, x.dtype)) if g.chance(0.3) else y
        results.append(g.add("Neg", transpose(g, y)))
    return results


@move(0.3)
def convolve_wide(g, x):
    """Enough channels for the kernels that reuse a window's inputs."""
    require(x.rank == 4 and is_fixed(x.dims[1]) and 0 < x.dims[1][0] <= 32 and min(map(min, x.dims[2:])))
    require(max(array.size // array.shape[1] for array in x.arrays) <= 400)  # The reference is slow.
    x = g.real(x)
    for filters, side in (g.pick([32, 64]), 1), (g.pick([32, 40, 64]), 3):
        shape = filters, x.dims[1][0], side, side
        weights = g.constant(g.rng.standard_normal(shape) / math.sqrt(math.prod(shape[1:])), x.dtype)
        x = g.add("Conv", x, weights, pads=[side // 2] * 4)
    return with_epilogue(g, x)


@move(1.5)
def convolve(g, x):
    require(3 <= x.rank <= 4 and is_fixed(x.dims[1]) and 0 < x.dims[1][0] <= 32 and min(map(min, x.dims[2:])))
    x, channels = g.real(x), x.dims[1][0]
    group, window = g.pick([1, 1, channels]), [g.pick([1, 3]) for _ in x.dims[2:]]
    shape = [group * g.pick([1, 2]) if group > 1 else g.pick([3, 8, channels]), channels // group, *window]
    require(math.prod(shape) * max(array.size for array in x.arrays) < 1e7)  # The reference is slow.
    weights, bias = (g.fresh([*map(g.fixed, sizes)], x.dtype) for sizes in (shape, shape[:1]))
    pads, strides = [size // 2 for size in window] * 2, [g.pick([1, 1, 2]) for _ in window]
    return with_epilogue(g, g.add("Conv", x, weights, bias, group=group, pads=pads, strides=strides))


@move(1)
def convolve_image(g, x):
    """A layer that Winograd can take. A matrix becomes an image, so that its sizes may change."""
    require(2 <= x.rank <= 4 and min(map(min, x.dims)))
    x = g.real(x)
    if x.rank < 4:
        x = g.add("Unsqueeze", x, g.constant(g.pick([[0], [1]]) if x.rank == 3 else [0, 1]))
    require(is_fixed(x.dims[1]) and x.dims[1][0] <= 32 and max(array.size for array in x.arrays) < 5000)
    for _ in range(g.pick([1, 2])):
        shape = g.pick([1, 6, 16, 24]), x.dims[1][0], 3, 3
        weights = g.constant(g.rng.standard_normal(shape) / math.sqrt(9 * shape[1]), x.dtype)
        dilations = [g.pick([1, 1, 1, 2]) for _ in range(2)]
        x = g.add("Conv", x, weights, dilations=dilations, pads=[g.pick([d, d, d, 0, 3]) for d in dilations * 2])
    return with_epilogue(g, x)


@move(0.5)
def attend(g, x):
    require(x.rank > 1 and max(x.dims[-1]) <= 64 and max(x.dims[-2]) <= 200)
    x, length = g.real(x), g.dim()
    keys, values = (g.fresh([*x.dims[:-2], *last], x.dtype) for last in ([x.dims[-1], length], [length, x.dims[-1]]))
    scores = g.add("Mul", g.add("MatMul", x, keys), g.constant(0.25, x.dtype))
    scores = g.add("Add", scores, g.partner(scores)) if g.chance(0.5) else scores
    weights = g.add("Softmax", scores)
    return [*g.pick([[], [], [scores], [weights]]), *with_epilogue(g, g.add("MatMul", weights, values))]


def as_rows(g, x):
    """Floats of three axes, of which the last is fixed: x if it can be, and otherwise a new input."""
    if x.rank != 3 or not is_fixed(x.dims[-1]):
        x = g.fresh([g.fixed(g.pick([1, 1, 2, 3])), g.dim(), g.fixed(g.pick([3, 16, 40]))], "float32", False)
    require(min(map(min, x.dims)) and max(map(max, x.dims)) <= 200)
    return g.real(x)


@move(0.5)
def attend_by_heads(g, x):
    """An encoder's layer: three projections, and a mask of the keys that are padding."""
    x, layer, heads, size = as_rows(g, x), Layer(g), g.pick([1, 2, 3]), g.pick([8, 16, 20, 32, 40, 64])
    batch, length, (width, *_) = x.dims

    def projected(order):
        weights = g.rng.standard_normal((width, heads * size)) / (max(x.scale, 1) * math.sqrt(width))
        y = layer.add("MatMul", x, g.constant(weights, x.dtype))
        return layer.add("Transpose", layer.add("Reshape", y, g.constant([0, 0, heads, size])), perm=order)

    require(max(batch) * heads * max(length) * max(*length, size) <= 4 * MOST_ELEMENTS)
    queries, keys, values = map(projected, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    scores = layer.add("Mul", layer.add("MatMul", queries, keys), g.constant(2 / math.sqrt(size), x.dtype))
    if g.chance(0.6):
        is_real = g.fresh([batch, g.fixed(1), g.fixed(1), length], bool)
        mask = layer.add("Where", is_real, g.constant(0, x.dtype), g.constant(-2, x.dtype))
        scores = layer.add("Add", scores, mask)
    mixed = layer.add("Transpose", layer.add("MatMul", layer.add("Softmax", scores), values), perm=[0, 2, 1, 3])
    layer.add("Reshape", mixed, g.constant([0, 0, -1]))
    return with_epilogue(g, *layer.finish())


@move(0.2)
def recur(g, x):
    x = g.typed(as_rows(g, x), "float32")
    op_type, gates, states = g.pick([("LSTM", 4, 2), ("GRU", 3, 1)])
    direction, units = g.pick(["forward", "reverse", "bidirectional"]), g.pick([1, 6, 32, 100, 256])
    count = 2 if direction == "bidirectional" else 1
    shapes = (count, gates * units, x.dims[-1][0]), (count, gates * units, units), (count, 2 * gates * units)
    weights = [g.constant(g.rng.standard_normal(shape) / math.sqrt(2 * shape[-1]), x.dtype) for shape in shapes]
    attributes = {"linear_before_reset": g.pick([0, 1])} if op_type == "GRU" else {}
    return g.add(op_type, x, *weights, outputs=1 + states, direction=direction, hidden_size=units, **attributes)


def quantization(g):
    """A scale and a zero point. The scale is a power of two, so what follows from them can be exact."""
    dtype = np.dtype(g.pick(["uint8", "int8"]))
    zero = g.pick([0, 3, 128 * (dtype.kind == "u") - 7 * (dtype.kind == "i"), np.iinfo(dtype).min, 121])
    return g.constant(g.pick([0.25, 0.25, 0.5, 1]), "float32"), g.constant(zero, dtype)


def rounded(g, x, parameters=None):
    parameters = parameters or quantization(g)
    return g.add("DequantizeLinear", g.add("QuantizeLinear", g.typed(x, "float32"), *parameters), *parameters)


@move(1.5)
def move_codes(g, x):
    """What a quantiser makes of an operator that does no arithmetic."""
    parameters = quantization(g)
    moved = g.pick([transpose, reshape, cut, concat, split, pool, gather])(g, rounded(g, x, parameters))
    results = moved if isinstance(moved, list) else [moved]
    return [rounded(g, each, parameters if g.chance(0.8) else None) for each in results]


@move(0.7)
def quantize_dynamically(g, x):
    require(all(array.size for array in x.arrays))
    return g.add("DynamicQuantizeLinear", g.typed(x, "float32"), outputs=3)


def layer_shape(g, x):
    """The operator, weights' shape, axis of channels and attributes of a layer that can read x."""
    if 3 <= x.rank <= 4 and is_fixed(x.dims[1]) and 0 < x.dims[1][0] <= 32 and min(map(min, x.dims[2:])):
        channels, window = x.dims[1][0], [g.pick([1, 3]) for _ in x.dims[2:]]
        group = g.pick([1, 1, channels, math.gcd(channels, 2)])
        shape = [group * g.pick([1, 2, 5, 8]), channels // group, *window]
        require(math.prod(shape) * max(array.size for array in x.arrays) < 1e7)  # The reference is slow.
        pads, strides = [size // 2 for size in window] * 2, [g.pick([1, 1, 2]) for _ in window]
        return "Conv", shape, 0, {"group": group, "pads": pads, "strides": strides}
    require(x.rank and is_fixed(x.dims[-1]) and 0 < x.dims[-1][0] <= 200)
    return "MatMul", [x.dims[-1][0], g.pick([1, 3, 8, 17, 64, 132])], 1, {}


@move(2)
def quantized_layer(g, x):
    """In QDQ form, in QOperator form, or as an integer operator."""
    op_type, shape, axis, attributes = layer_shape(g, x)
    dtype, channels = np.dtype(g.pick(["uint8", "int8"])), g.pick([[], [shape[axis]]])
    middle = g.pick([128, 100] if dtype.kind == "u" else [0, 0, -20])
    codes = g.constant(g.rng.integers(-1, 2, shape) + middle, dtype)
    zeros = g.constant(g.rng.integers(0, g.pick([1, 2]), channels) + middle, dtype)
    scale, zero = quantization(g)
    x = g.add("QuantizeLinear", g.typed(x, "float32"), scale, zero)
    if g.chance(0.3):
        zero = g.input(zero.arrays) if g.chance(0.5) else zero
        return with_epilogue(g, g.add(f"{op_type}Integer", x, codes, zero, zeros, **attributes))
    scales = g.constant(g.rng.choice([0.25, 0.5], channels), "float32")
    if g.chance(0.3):
        operands = x, scale, zero, codes, scales, zeros, g.constant(g.pick([0.5, 2]), "float32"), zero
        return with_epilogue(g, g.add(f"QLinear{op_type}", *operands, **attributes))
    operands = [g.add("DequantizeLinear", x, scale, zero), g.add("DequantizeLinear", codes, scales, zeros, axis=axis)]
    if op_type == "Conv" and g.chance(0.7):
        bias = g.constant(g.rng.integers(-9, 9, shape[0]), "int32")
        operands.append(
            g.add("DequantizeLinear", bias, g.constant(scales.arrays[0] * scale.arrays[0], "float32"), axis=0)
        )
    result = g.add(op_type, *operands, **attributes)
    return with_epilogue(g, rounded(g, result) if g.chance(0.7) else result)


@move(1.5)
def dynamic_layers(g, x):
    """As onnxruntime's quantiser spells them. Those that share their input may become one GEMM."""
    require(all(array.size for array in x.arrays))
    x, dtype, layer = g.typed(x, "float32"), np.dtype(g.pick(["uint8", "int8"])), Layer(g)
    codes, scale, zero = layer.add("DynamicQuantizeLinear", x, outputs=3)
    for _ in range(g.pick([1, 2, 3])):
        op_type, shape, axis, attributes = layer_shape(g, x)
        channels = [shape[axis], *[1] * (len(shape) - 2)]
        middle, each = 128 * (dtype.kind == "u"), g.pick([[], channels]) if op_type == "MatMul" else []
        weights = g.constant(g.rng.integers(-63, 64, shape) + middle, dtype)  # Without VNNI, more would saturate.
        zeros = g.constant(g.rng.integers(0, g.pick([1, 5]), each) + middle, dtype)
        sums = layer.add(f"{op_type}Integer", codes, weights, zero, zeros, **attributes)
        scales = layer.add("Mul", *g.random.sample([scale, g.constant(g.rng.uniform(0.001, 0.004, each), x.dtype)], 2))
        result = layer.add("Mul", *g.random.sample([layer.add("Cast", sums, to=TensorProto.FLOAT), scales], 2))
        if g.chance(0.7):
            layer.add("Add", result, g.constant(g.rng.standard_normal(channels), x.dtype))
    results = layer.finish()
    if g.chance(0.5):
        return [g.add("Neg", transpose(g, result)) for result in results]
    return [made for result in results for made in with_epilogue(g, result)]


MATRIX_MOVES = (
    matmul, project, convolve_wide, layers, convolve, convolve_image, attend, attend_by_heads, recur, quantized_layer,
    dynamic_layers,
)  # fmt: skip
