"""The Reduce operators, ArgMax and ArgMin."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import ceil_div, is_symbolic, product
from anygpu_kernels.context import capabilities
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise, widened
from anygpu_kernels.tensor.reduction import MAXIMUM, MINIMUM, PRODUCT, SUM, reduce
from anygpu_kernels.tensor.steps import Reducer
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders import maths
from anygpu_shaders.language import (
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Index,
    Scalar,
    Value,
    Variable,
    combine_across,
    constant,
    loop,
    masked,
    thread_id,
    where,
)

from .registry import operator

LONGEST_MASK = 1 << 20
MASK_LOADS = 8  # That a thread has in flight.

Along = Callable[[LazyTensor, Sequence[int]], LazyTensor]


def reduce_operator(op_type: str) -> Callable[[Along], Along]:
    """Register a function that reduces along given axes and keeps them, under ONNX's conventions."""

    def register(along: Along) -> Along:
        @operator(op_type)
        def apply(
            x: LazyTensor,
            given: LazyTensor | None = None,
            *,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> LazyTensor:
            chosen = {shapes.axis_of(axis, x.rank) for axis in (given.ints() if given else axes)}
            chosen = chosen if chosen or noop_with_empty_axes else set(range(x.rank))
            result = convert(along(widened(x), sorted(chosen)), x.dtype)
            return result if keepdims else reshape(result, [s for a, s in enumerate(x.shape) if a not in chosen])

        return along

    return register


@reduce_operator("ReduceSum")
def total(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    is_input = x.storage and not x.storage.writers
    is_mask = is_input and x.dtype.is_integer and x.rank == 2 and list(axes) == [1] and is_symbolic(x.shape[1])
    return _row_totals(x) if is_mask and x.shape[1] <= LONGEST_MASK else reduce(x, axes, SUM)


def _row_totals(x: LazyTensor) -> LazyTensor:
    """The lengths that an attention mask stands for. The kernel suits any length, so a growing mask keeps its plan."""
    result, threads = blank([x.shape[0], 1], x.dtype), min(256, capabilities().workgroup_size)

    def body(row: Index, write: Writer) -> None:
        own = Variable(constant(0, x.dtype))
        for iteration in loop(ceil_div(x.shape[1], threads * MASK_LOADS)):
            for column in ((iteration * MASK_LOADS + n) * threads + thread_id() for n in range(MASK_LOADS)):
                with masked(column < x.shape[1]):
                    own.value += x[row, column]
        (summed,) = combine_across([own.value], SUM.combine, threads)
        write([((row, 0), summed)], [thread_id() < 1])

    launch("row_totals", [x], [result], x.shape[0], threads, body, takes_epilogue=True)
    return result


@reduce_operator("ReduceMean")
def mean(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    """The mean along these axes. Integers are summed in 64 bits, since their mean may fit where their sum does not."""
    summed = total(x if x.dtype.is_float else convert(x, I64 if x.dtype.kind == "int" else U64), axes)
    return pointwise(maths.divide, summed, from_array(product(x.shape[axis] for axis in axes), summed.dtype))


@reduce_operator("ReduceL1")
def l1_norm(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return total(pointwise(abs, x), axes)


@reduce_operator("ReduceSumSquare")
def sum_of_squares(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return total(pointwise(lambda value: value * value, x), axes)


@reduce_operator("ReduceL2")
def l2_norm(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return pointwise(maths.sqrt, sum_of_squares(as_real(x), axes), cost=2)


@reduce_operator("ReduceProd")
def product_along(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return reduce(x, axes, PRODUCT)


@reduce_operator("ReduceMax")
def largest(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return reduce(x, axes, MAXIMUM)


@reduce_operator("ReduceMin")
def smallest(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return reduce(x, axes, MINIMUM)


@reduce_operator("ReduceLogSum")
def log_sum(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    return pointwise(maths.log, total(as_real(x), axes), cost=COSTLY)


@reduce_operator("ReduceLogSumExp")
def log_sum_exp(x: LazyTensor, axes: Sequence[int]) -> LazyTensor:
    """log(sum(exp(x))) along these axes. The largest element is taken out first, so that nothing overflows."""
    x = as_real(x.cheap())
    shift = pointwise(lambda top: where(maths.is_finite(top), top, 0), largest(x, axes))
    weights = pointwise(lambda value, top: maths.exp(value - top), x, shift, cost=COSTLY)
    return pointwise(lambda summed, top: maths.log(summed) + top, total(weights, axes), shift, cost=COSTLY)


def positions_along(x: LazyTensor, axis: int) -> LazyTensor:
    """Each element's own index along an axis, as int32."""
    return computed(x.shape, I32, lambda *indices: Value(indices[axis].op), cost=0, order=x.layout.order)


def position_of(extreme: Reducer, x: LazyTensor, axis: int, last: bool = False) -> LazyTensor:
    """Where the maximum or minimum first or last occurs, as int32. NaN beats every number, as in numpy."""
    positions = positions_along(x, axis)
    if x.dtype.bits <= 32:
        # One pass is enough when a value and its position fit one integer.
        def key(value: Value, position: Value) -> Value:
            low = position.to(U32) if last else ~position.to(U32)
            return _rank(value, extreme).to(U64) << 32 | low.to(U64)

        winner = reduce(pointwise(key, x, positions, dtype=U64, cost=6), [axis], MAXIMUM)
        return pointwise(lambda best: best.to(I32) if last else ~best.to(I32), winner, dtype=I32)
    x, among_ties = x.cheap(), MAXIMUM if last else MINIMUM

    def candidate(value: Value, best: Value, position: Value) -> Value:
        return where((value == best) | maths.is_nan(value), position, among_ties.identity(I32))

    return reduce(pointwise(candidate, x, reduce(x, [axis], extreme), positions, dtype=I32), [axis], among_ties)


def _rank(value: Value, extreme: Reducer) -> Value:
    """A uint32 that is larger for values nearer the extreme."""
    bits = value.bitcast(U32)
    if value.type.is_float:
        bits = where(value < 0, ~bits, bits | 1 << 31)
    elif value.type is I32:
        bits ^= 1 << 31
    return where(maths.is_nan(value), U32.highest, bits if extreme is MAXIMUM else ~bits)


def _arg_operator(op_type: str, extreme: Reducer) -> None:
    @operator(op_type)
    def apply(x: LazyTensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> LazyTensor:
        axis = shapes.axis_of(axis, x.rank)
        if x.shape[axis] == 0:
            raise Error(f"axis {axis} of {list(x.shape)} has no elements to choose from")
        result = convert(position_of(extreme, x, axis, bool(select_last_index)), I64)
        return result if keepdims else reshape(result, x.shape[:axis] + x.shape[axis + 1 :])


_arg_operator("ArgMax", MAXIMUM)
_arg_operator("ArgMin", MINIMUM)


def widest_float() -> Scalar:
    return F64 if capabilities().float64 else F32


def as_real(x: LazyTensor) -> LazyTensor:
    """An integer tensor in the widest float that the device has."""
    return x if x.dtype.is_float else convert(x, widest_float())
