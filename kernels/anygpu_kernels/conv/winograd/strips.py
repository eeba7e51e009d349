"""Cutting a convolution's output into strips: a few rows, each as wide as one transform."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu_graph.symbolic.sizes import Dim, ceil_div, product
from anygpu_graph.symbolic.windows import Window
from anygpu_kernels.conv.depthwise import window_input
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_shaders.language import Index, Value, masked, unravel


def strips_along(outputs: Dim, dilation: int, length: int) -> Dim:
    return ceil_div(outputs, dilation * length) * dilation


class Strip(NamedTuple):
    """Its first output."""

    image: Index
    top: Index
    left: Index


@dataclass(frozen=True)
class Strips:
    """Those of all the images, numbered in row-major order.

    Under a dilation, a strip's pixels lie that far apart, so its windows overlap as they do with none.
    """

    images: Dim
    windows: tuple[Window, ...]
    size: tuple[int, int]  # A strip's rows and columns.

    @property
    def counts(self) -> list[Dim]:
        axes = zip(self.windows, self.size)
        return [self.images, *(strips_along(w.outputs, w.dilation, length) for w, length in axes)]

    @property
    def count(self) -> Dim:
        return product(self.counts)

    def __getitem__(self, number: Index) -> Strip:
        """Those past the last lie in images that do not exist."""
        images, *others = self.counts
        image, *places = unravel(number, [images + 1, *others])
        starts = []
        for window, length, place in zip(self.windows, self.size, places):
            block, phase = divmod(place, window.dilation)
            starts.append(block * window.dilation * length + phase)
        return Strip(image, *starts)

    def input(self, x: LazyTensor, strip: Strip, row: Index, column: Index | int, channel: Index) -> Value:
        """An element of the patch that the strip reads; zero outside x."""
        overhanging = [replace(window, after=1) for window in self.windows]
        with masked((strip.image < self.images) & (channel < x.shape[1])):
            return window_input(x, overhanging, strip.image, channel, strip[1:], (row, column))

    def output(self, strip: Strip, row: Index, column: int) -> tuple[tuple[Index, Index, Index], Value]:
        """A pixel's indices, and whether it exists."""
        down, across = self.windows
        y, x = strip.top + row * down.dilation, strip.left + column * across.dilation
        return (strip.image, y, x), (strip.image < self.images) & (y < down.outputs) & (x < across.outputs)
