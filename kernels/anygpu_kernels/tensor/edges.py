"""Keeping indices inside a tensor where a block overhangs its edge."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import Dim, divides
from anygpu_shaders.language import Index, Value, as_index, where

from .access import current_kernel
from .storage import Writer

# The results in a thread that leave it registers to preload whole operands, and to preload a bias.
MOST_PRELOADED, MOST_WITH_PRELOADS = 40, 56


def clamped(index: Index, size: Dim) -> Index | None:
    """The index, or one in the axis' last vector if it lies beyond it. None if that leaves it a constant.

    Loads at it need no mask, so rows share them, and they can start before a main loop.
    """
    if (inside := index < size).number is not None:
        return index if inside.number else None
    lanes = max(count for count in (1, 2, 4, 8) if index.step % count == 0 and divides(count, size))
    vector, lane = divmod(index, lanes)
    last = as_index(size // lanes) - 1
    if last.number == 0:
        return None
    return Index.of(where(vector <= last, vector, last), 0, min(last.bounds[1], vector.bounds[1])) * lanes + lane


def clamped_together(indices: Sequence[Index], sizes: Sequence[Dim]) -> list[Index] | None:
    """The last of the indices, one for each size, clamped. None if one of them cannot be."""
    first = len(indices) - len(sizes)
    found = [each for each in map(clamped, indices[first:], sizes) if each is not None]
    return [*indices[:first], *found] if len(found) == len(sizes) else None


def is_inside(indices: Sequence[Index], sizes: Sequence[Dim]) -> Value:
    return functools.reduce(Value.__and__, map(Index.__lt__, indices[len(indices) - len(sizes) :], sizes))


def write_inside(write: Writer, elements: Sequence[tuple[Sequence[Index], Value]], sizes: Sequence[Dim]) -> None:
    """Write those of the elements whose last indices are less than the sizes."""
    elements = [(indices, value) for indices, value in elements if is_inside(indices, sizes).number is not False]
    masks = [is_inside(indices, sizes) for indices, _ in elements]
    places = [clamped_together(indices, sizes) for indices, _ in elements]
    if None in places:
        write(elements, masks)
    else:
        write([(place, value) for place, (_, value) in zip(places, elements)], masks, in_bounds=True)


def preload_epilogue(places: Sequence[Sequence[Index]], sizes: Sequence[Dim]) -> None:
    """Before a main loop, start the loads that `write_inside` will need at these places, as far as registers allow."""
    found = [tuple(near) for place in places if (near := clamped_together(place, sizes))]
    if len(places) <= MOST_WITH_PRELOADS:
        current_kernel().preload([(each, True) for each in found], only_weights=len(places) > MOST_PRELOADED)
