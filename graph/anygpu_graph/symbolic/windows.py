"""The sliding windows of convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.errors import Error

from .sizes import Dim, ceil_div


@dataclass(frozen=True)
class Window:
    """One spatial axis. Output position i reads the inputs i * stride - before + tap * dilation."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    outputs: Dim
    is_cut: bool = False  # Its one window is longer than the padded input, though `ceil_mode` is off.


def windows(
    sizes: Sequence[Dim],
    kernel: Sequence[Dim],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    truncates: bool = False,
) -> list[Window]:
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise Error(f"its kernel, strides, dilations and pads do not all fit {rank} spatial axes")
    if any(number < 1 for number in (*kernel, *strides, *dilations)):
        raise Error("its kernel sizes, strides and dilations must be positive")
    result = []
    for axis, (size, taps, stride, dilation) in enumerate(zip(sizes, map(int, kernel), strides, dilations)):
        span = (taps - 1) * dilation + 1
        before: Dim
        after: Dim
        is_cut = False
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            outputs = ceil_div(size, stride)
            total = (outputs - 1) * stride + span - size
            total = total if span >= stride else max(total, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        elif auto_pad in ("NOTSET", "VALID", ""):
            before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[axis + rank])
            room = size + before + after - span
            outputs = (room + stride + (stride - 1) * ceil_mode) // stride
            if ceil_mode and after + stride - 1 >= span and (outputs - 1) * stride >= size + before:
                outputs -= 1  # A window may not start in the padding at the end.
            if truncates and room < 0 and size > 0:
                outputs = 1 - -room // stride
                is_cut = True
        else:
            raise Error(f"it has no auto_pad {auto_pad!r}")
        if outputs < 0:
            raise Error(f"a window of {span} does not fit an axis of {size!r}")
        result.append(Window(size, taps, stride, dilation, before, after, outputs, is_cut))
    return result


def pooling_windows(
    sizes: Sequence[Dim],
    kernel: Sequence[Dim],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: int,
) -> list[Window]:
    """Where a window is longer than its input, onnxruntime and ONNX's shape inference round the count towards zero.

    So a window that overhangs by less than a stride gives one output, where the spec's formula gives none.
    PaddleOCR's recognisers depend on that.
    """
    return windows(sizes, kernel, strides, dilations, pads, auto_pad, ceil_mode, truncates=not ceil_mode)
