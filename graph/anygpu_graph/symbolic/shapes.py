"""ONNX's rules for shapes, on sizes that may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error

from .sizes import Dim, Shape, ceil_div, product, same


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    resolved = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(resolved)) < len(resolved):
        raise Error(f"the axes {list(axes)} name an axis twice")
    return resolved


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if same(result[axis], 1):
                result[axis] = size
            elif size != result[axis] and size != 1:
                if result[axis] != 1:
                    raise Error(f"the shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast")
                result[axis] = size
            elif isinstance(size, int) and size != 1:
                result[axis] = size  # Of two equal sizes, the static one makes the better kernel.
    return tuple(result)


def reshaped(shape: Shape, wanted: Sequence[Dim], allowzero: int = 0) -> Shape:
    """Resolve the zeros and the -1 in Reshape's target."""
    result = [
        shape[axis] if not allowzero and axis < len(shape) and size == 0 else size for axis, size in enumerate(wanted)
    ]
    unknown = [axis for axis, size in enumerate(result) if size < 0]
    if len(unknown) == 1 and result[unknown[0]] == -1 and (rest := -product(result)) != 0:
        result[unknown.pop()] = product(shape) // rest
    if unknown or product(result) != product(shape):
        raise Error(f"cannot reshape {list(shape)} to {list(wanted)}")
    return tuple(result)


def squeezed(shape: Shape, axes: Sequence[int] | None) -> Shape:
    if axes is None:
        return tuple(size for size in shape if size != 1)
    dropped = {axis_of(axis, len(shape)) for axis in axes}
    if any(shape[axis] != 1 for axis in dropped):
        raise Error(f"cannot squeeze the axes {list(axes)} of {list(shape)}")
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


def unsqueezed(shape: Shape, axes: Sequence[int]) -> Shape:
    rank, sizes = len(shape) + len(axes), iter(shape)
    added = axes_of(axes, rank)
    return tuple(1 if axis in added else next(sizes) for axis in range(rank))


def slices(
    shape: Shape,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> list[tuple[int, Dim, Dim, int]]:
    """Return Slice's (axis, first position, count, step) for each axis."""
    axes, steps = range(len(starts)) if axes is None else axes, steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Error("starts, ends, axes and steps differ in length")
    result = []
    for axis, start, end, step in zip(axes_of(axes, len(shape)), starts, ends, map(int, steps)):
        size = shape[axis]
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        if step > 0:
            # A tie keeps the bound, so that a slice which grows to the whole axis stays under one guard.
            start, end = (min(max(bound, 0), size) for bound in (start, end))
        elif step < 0:
            start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
        else:
            raise Error("a slice's step is 0")
        span = end - start if step > 0 else start - end
        count = 0 if span <= 0 else 1 if abs(step) >= 2**31 else ceil_div(span, abs(step))
        result.append((axis, start if count else 0, count, 1 if same(count, 1) else step))
    return result
