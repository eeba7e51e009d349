"""Computing nodes on the host, while planning, from constants and sizes.

Arrays that hold symbolic sizes have the dtype `object`. The table covers the arithmetic that
exporters do on shapes; onnx's reference implementation computes other nodes whose inputs are constant.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu_graph.nodes import attributes_of, defaults_of
from anygpu_graph.symbolic import arithmetic, shapes
from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.sizes import derive

from .reference import TRUSTED, by_reference, is_trusted
from .widening import Rounded, narrow_type, widened

HUGE_WEIGHT = 32 << 20  # Bytes.
LARGEST_GENERATED = 1024  # Larger ranges and fills are cheaper to compute inside a kernel than to read.
LARGEST_SCATTERED = 1 << 18
LARGEST_FOLDED = 1 << 26  # Beyond it, a result that outgrows its operands is left to the device, which may refuse it.


Rule = Callable[..., "Known | list[Known] | None"]
RULES: dict[str, Rule] = {}


@functools.cache
def _takes(rule: Rule, attribute: str) -> bool:
    takes = inspect.getfullargspec(rule)
    return attribute in takes.kwonlyargs or takes.varkw is not None


def may_fold(node: ir.Node) -> bool:
    return not node.domain and (node.op_type in RULES or node.op_type in TRUSTED)


def fold(node: ir.Node, inputs: Sequence[Known | None]) -> list[Known] | None:
    """Return the node's outputs, or None if it is better left to the device. It then has read no large input."""
    given = [each for each in inputs if each]
    if not may_fold(node) or any(each.dtype.kind in "OSU" for each in given):
        return None
    try:
        with np.errstate(all="ignore"):
            if _grows_huge(node, [each.unread for each in given]):
                return None
            if node.op_type not in RULES and not is_trusted(node, given, LARGEST_GENERATED):
                return None
            narrow = narrow_type(node.op_type, given)
            if narrow is None:
                return _evaluate(node, inputs)
            results = _evaluate(node, [each and widened(each) for each in inputs], narrow)
            if results is None or node.op_type == "Cast":
                return results
            return [Rounded(each, narrow) if each.dtype == np.float32 else each for each in results]
    except Exception:  # The node's kernel, or onnxruntime, will say what is wrong with it.
        return None


def _evaluate(node: ir.Node, inputs: Sequence[Known | None], narrow: Any = None) -> list[Known] | None:
    """`narrow` is the type that float32 stands for, if the inputs were widened."""
    if node.op_type not in RULES:
        return by_reference(node, inputs, narrow)
    rule: Rule = _filled if node.op_type == "ConstantOfShape" and _is_scattered_into(node) else RULES[node.op_type]
    keywords = {name: value for name, value in defaults_of(node).items() if _takes(rule, name)}
    if node.op_type == "Clip" and narrow is not None:
        keywords["stored_as"] = narrow
    results = rule(*inputs, **{**keywords, **attributes_of(node)})
    return [results] if isinstance(results, Known) else results


def _grows_huge(node: ir.Node, arrays: Sequence[np.ndarray]) -> bool:
    sizes = [array.size for array in arrays]
    if max(math.prod(sizes), sum(sizes)) <= LARGEST_FOLDED:
        return False
    if node.op_type == "Concat":
        return sum(sizes) > LARGEST_FOLDED
    if node.op_type == "Gather":
        count = sizes[0] // arrays[0].shape[node.attributes.get_int("axis", 0)] * sizes[1]
    elif node.op_type not in RULES or node.op_type in ("Reshape", "Slice", "Squeeze", "Unsqueeze", "CastLike"):
        return False
    else:
        columns = itertools.zip_longest(*(array.shape[::-1] for array in arrays), fillvalue=1)
        count = math.prod(map(max, columns))
    return count > max(LARGEST_FOLDED, *sizes)


def _rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def _objects(function: Callable[..., Any], *inputs: Known) -> Any:
    return np.frompyfunc(function, len(inputs), 1)(*(each.array.astype(object) for each in inputs))


def _elementwise(operation: str, on_sizes: Callable[..., Any] | None = None, to: Any = None) -> Rule:
    def rule(*inputs: Known) -> Known:
        dtype = np.dtype(to or inputs[0].dtype)
        if not any(each.is_symbolic for each in inputs):
            return Known(arithmetic.on_arrays(operation, dtype, *(each.array for each in inputs)), dtype)
        if on_sizes and all(each.dtype.kind == "i" and each.dtype.itemsize >= 4 for each in inputs):
            exact = np.asarray(_objects(on_sizes, *inputs), object)
            if dtype.kind == "b" or all(np.iinfo(dtype).min <= item <= np.iinfo(dtype).max for item in exact.flat):
                return Known.of(exact, dtype)  # Polynomials do not wrap, so they serve only inside the type's range.
        dtypes = " ".join([dtype.name, *(each.dtype.name for each in inputs)])
        results = _objects(functools.partial(derive, arithmetic.elementwise, operation, dtypes), *inputs)
        return Known.of(np.asarray(results).astype(bool) if dtype.kind == "b" else results, dtype)

    return rule


def _unchanged(item: Any) -> Any:
    return item


RULES |= {
    "Add": _elementwise("Add", operator.add),
    "Sub": _elementwise("Sub", operator.sub),
    "Mul": _elementwise("Mul", operator.mul),
    "Div": _elementwise("Div", arithmetic.truncating_divide),
    "Neg": _elementwise("Neg", operator.neg),
    "Abs": _elementwise("Abs", abs),
    "Min": _elementwise("Min", lambda *sizes: min(sizes)),
    "Max": _elementwise("Max", lambda *sizes: max(sizes)),
    "Pow": _elementwise("Pow"),
    "Sqrt": _elementwise("Sqrt"),
    "Floor": _elementwise("Floor"),
    "Ceil": _elementwise("Ceil"),
    "Reciprocal": _elementwise("Reciprocal"),
    "Equal": _elementwise("Equal", operator.eq, bool),
    "Less": _elementwise("Less", operator.lt, bool),
    "LessOrEqual": _elementwise("LessOrEqual", operator.le, bool),
    "Greater": _elementwise("Greater", operator.gt, bool),
    "GreaterOrEqual": _elementwise("GreaterOrEqual", operator.ge, bool),
    "Not": _elementwise("Not"),
    "And": _elementwise("And"),
    "Or": _elementwise("Or"),
    "Identity": _unchanged,
}


@_rule("Mod")
def _mod(a: Known, b: Known, *, fmod: int = 0) -> Any:
    return (_elementwise("FMod") if fmod else _elementwise("Mod", operator.mod))(a, b)


@_rule("Clip")
def _clip(
    x: Known, low: Known | None = None, high: Known | None = None, *, stored_as: Any = None, **bounds: float
) -> Any:
    least, most = arithmetic.clip_bounds(
        x.dtype if stored_as is None else stored_as, bounds.get("min"), bounds.get("max")
    )
    return RULES["Min"](RULES["Max"](x, low or Known.of(least, x.dtype)), high or Known.of(most, x.dtype))


@_rule("Cast")
def _cast(x: Known, *, to: int, **rounding: Any) -> Any:
    return _convert(x, ir.DataType(to).numpy())


@_rule("CastLike")
def _cast_like(x: Known, like: Known, **rounding: Any) -> Any:
    return _convert(x, like.dtype)


def _convert(x: Known, dtype: np.dtype[Any]) -> Any:
    if not (dtype.kind in "biu" or dtype.name in ("bfloat16", "float16", "float32", "float64")):
        return None  # Strings and float8 have rules of their own.
    on_sizes = _unchanged if dtype in (np.int32, np.int64) else None
    return _elementwise("Cast", on_sizes, dtype)(x)


@_rule("Shape")
def _shape(x: Known, *, start: int = 0, end: int | None = None) -> Known:
    return Known.of(x.shape[start:end], np.int64)


@_rule("Size")
def _size(x: Known) -> Known:
    return Known.of(x.size, np.int64)


@_rule("Where")
def _where(condition: Known, a: Known, b: Known) -> Known:
    return Known.of(np.where(condition.array, a.array, b.array), a.dtype)


@_rule("Concat")
def _concat(*parts: Known, axis: int) -> Known:
    return Known.of(np.concatenate([part.array for part in parts], axis), parts[0].dtype)


@_rule("Gather")
def _gather(x: Known, indices: Known, *, axis: int = 0) -> Known | None:
    return None if indices.is_symbolic else Known.of(np.take(x.array, indices.array, axis), x.dtype)


@_rule("Reshape")
def _reshape(x: Known, shape: Known, *, allowzero: int = 0) -> Known:
    return Known(x.array.reshape(shapes.reshaped(x.array.shape, shape.items, allowzero)), x.dtype)


@_rule("Transpose")
def _transpose(x: Known, *, perm: Sequence[int] | None = None) -> Known | None:
    """A huge weight stays a view: an embedding is often the last layer too, and should be on the device once."""
    return None if x.unread.nbytes >= HUGE_WEIGHT else Known(x.array.transpose(perm), x.dtype)


@_rule("Squeeze")
def _squeeze(x: Known, given: Known | None = None, *, axes: Sequence[int] | None = None) -> Known:
    return Known(x.array.reshape(shapes.squeezed(x.array.shape, given.ints if given else axes or None)), x.dtype)


@_rule("Unsqueeze")
def _unsqueeze(x: Known, given: Known | None = None, *, axes: Sequence[int] = ()) -> Known:
    return Known(x.array.reshape(shapes.unsqueezed(x.array.shape, given.ints if given else axes)), x.dtype)


@_rule("Slice")
def _slice(x: Known, *bounds: Known | None, **attributes: Any) -> Known | None:
    if any(each and each.is_symbolic for each in bounds):
        return None
    array = x.array
    given: list[Any] = [bound and bound.items for bound in bounds]
    for axis, start, count, step in shapes.slices(array.shape, *given, **attributes):
        array = array[(slice(None),) * axis + (slice(start, None, step),)][(slice(None),) * axis + (slice(count),)]
    return Known.of(array, x.dtype)


@_rule("ReduceProd")
def _reduce_prod(x: Known, *given: Known | None, keepdims: int = 1, **attributes: Any) -> Known | None:
    if len(x.shape) != 1 or x.size > LARGEST_GENERATED or attributes.get("noop_with_empty_axes"):
        return None
    factors = (Known.of(np.array(item, x.array.dtype), x.dtype) for item in x.array)
    total = functools.reduce(RULES["Mul"], factors, Known.of(1, x.dtype))  # type: ignore[arg-type]
    return Known(total.array.reshape([1] * keepdims), x.dtype)


def _is_small(shape: Known) -> bool:
    return not shape.is_symbolic and math.prod(shape.items) <= LARGEST_GENERATED


@_rule("Expand")
def _expand(x: Known, shape: Known) -> Known | None:
    if not _is_small(shape):
        return None
    return Known(np.broadcast_to(x.array, np.broadcast_shapes(x.array.shape, shape.ints)), x.dtype)


@_rule("ConstantOfShape")
def _constant_of_shape(shape: Known, *, value: np.ndarray | None = None) -> Known | None:
    return _filled(shape, value=value) if _is_small(shape) else None


def _filled(shape: Known, *, value: np.ndarray | None = None) -> Known | None:
    if shape.is_symbolic or math.prod(shape.items) > LARGEST_SCATTERED:
        return None
    fill = np.float32(0) if value is None else value.ravel()[0]
    return Known.of(np.full(shape.ints, fill), fill.dtype)


def _is_scattered_into(node: ir.Node) -> bool:
    """Such a fill has to be stored in any case. Exporters build constant masks this way, a slice at a time."""
    return any(reader.op_type == "ScatterND" for reader in node.outputs[0].consumers())


@_rule("Range")
def _range(start: Known, limit: Known, delta: Known, **attributes: Any) -> Known | None:
    if start.is_symbolic or limit.is_symbolic or delta.is_symbolic or start.dtype.kind != "i":
        return None
    steps = range(start.ints[0], limit.ints[0], delta.ints[0])
    return Known.of(np.array(steps, np.int64), start.dtype) if len(steps) <= LARGEST_GENERATED else None
