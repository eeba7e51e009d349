"""Pad. It stays lazy, so its reader usually does the padding as it loads."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Dim, same
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import narrow
from anygpu_shaders.language import BOOL, Index, Value, constant, masked, where

from .arguments import of_one_type, scalar
from .images import image_order
from .registry import operator

Margins = dict[int, tuple[Dim, Dim]]  # By axis: the elements added before and after.


def _padded_shape(x: LazyTensor, margins: Margins) -> list[Dim]:
    shape = [size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape)]
    if any(size < 0 for size in shape):
        raise Error(f"its pads take more from the shape {list(x.shape)} than there is")
    return shape


def surround(x: LazyTensor, margins: Margins, fill: LazyTensor) -> LazyTensor:
    """Pad with a scalar. Negative margins crop."""

    def element(*indices: Index) -> Value:
        source, inside = list(indices), constant(True, BOOL)
        for axis, (before, after) in margins.items():
            source[axis] -= before
            inside &= source[axis] >= 0 if same(after, 0) else source[axis].within(x.shape[axis])
        with masked(inside):
            value = x[source]
        return where(inside, value, fill[()])

    return computed(_padded_shape(x, margins), x.dtype, element, [x, fill], cost=2, order=image_order(x))


def _source(position: Index, size: Dim, mode: str, repeats: bool) -> Index:
    """The element that a position outside the axis copies. With `repeats` it may lie many lengths away."""
    if mode == "edge" or same(size, 1):
        return position.clamp(0, size - 1)
    if mode == "wrap":
        return position % size
    period = 2 * (size - 1)
    distance = position % period if repeats else Index.of(abs(position))
    return Index.of(where(distance < size, distance, -distance + period), 0)


def _extend(x: LazyTensor, margins: Margins, mode: str) -> LazyTensor:
    shape, added = _padded_shape(x, margins), {}
    for axis, (before, after) in margins.items():
        start, kept = max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0)
        if kept <= 0 and shape[axis] != 0:
            raise Error(f"the mode {mode!r} has nothing to copy on axis {axis}")
        x = narrow(x, axis, start, max(kept, 0))
        added[axis] = (before + start, mode == "reflect" and (before >= kept or after >= kept))

    def element(*indices: Index) -> Value:
        source = list(indices)
        for axis, (before, repeats) in added.items():
            source[axis] = _source(indices[axis] - before, x.shape[axis], mode, repeats)
        return x[source]

    return computed(shape, x.dtype, element, [x], cost=3 * len(added), order=image_order(x))


@operator("Pad")
def pad(
    x: LazyTensor,
    given: LazyTensor | None = None,
    fill: LazyTensor | None = None,
    axes: LazyTensor | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> LazyTensor:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"it has no mode {mode!r}")
    amounts = given.values() if given else pads
    chosen = shapes.axes_of(axes.ints(), x.rank) if axes else range(x.rank)
    if len(amounts) != 2 * len(chosen):
        raise Error(f"it needs two pads for each of {len(chosen)} axes, but has {len(amounts)}")
    pairs = zip(chosen, amounts, amounts[len(chosen) :])
    margins = {axis: (before, after) for axis, before, after in pairs if not (same(before, 0) and same(after, 0))}
    if not margins:
        return x
    if mode != "constant":
        return _extend(x, margins, mode)
    fill = scalar(fill, "constant value") if fill and not fill.is_empty else from_array(value, x.dtype)
    return surround(x, margins, of_one_type(x, fill)[1].cheap())
