"""Deciding whether a convolution goes to the Winograd kernel, and launching it."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.symbolic.sizes import product, typical
from anygpu_graph.symbolic.windows import Window
from anygpu_kernels.context import capabilities, once, tuned
from anygpu_kernels.gemm.main_loop import summed
from anygpu_kernels.gemm.operands import arithmetic_of, result_width
from anygpu_kernels.gemm.selection import tiled_operand
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import reshape
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders.language import F32

from .blocks import Layer, candidates
from .kernel import Winograd
from .strips import Strips
from .transforms import TAPS


def winograd(x: LazyTensor, weights: LazyTensor, windows: Sequence[Window]) -> LazyTensor | None:
    """The result as (N, H, W, M), or None if a GEMM does better.

    x is (N, C, H, W), in memory with its channels last, and the weights are (M, 3, 3, C).
    """
    if len(windows) != 2 or any((window.taps, window.stride) != (TAPS, 1) for window in windows):
        return None
    arithmetic = arithmetic_of(x)
    if arithmetic.matrix or arithmetic.sum is not F32:
        return None
    shape = (x.shape[0], *(window.outputs for window in windows), weights.shape[0])
    images, *outputs, filters = map(typical, shape)
    layer = Layer(images, tuple(outputs), tuple(w.dilation for w in windows), int(x.shape[1]), filters, arithmetic)
    options = once(("winograd", layer), lambda: candidates(layer, capabilities()))
    if not options:
        return None
    matrix = tiled_operand(reshape(weights, (shape[-1], product(weights.shape[1:]))), (), has_many_rows=True)
    with tuned(f"winograd {tuple(layer)}", options) as blocks:
        strips = Strips(x.shape[0], tuple(windows), (blocks.rows, blocks.transforms.width))
        kernel = Winograd(x, matrix, strips, arithmetic.operand, blocks)
        is_split = blocks.split_k > 1
        result = blank((blocks.split_k, *shape), F32) if is_split else blank(shape, x.dtype, None, result_width())
        flops = 2 * product(shape) * matrix.k
        workgroups = product(kernel.grid)
        launch(
            "winograd",
            [x, matrix.tensor],
            [result],
            workgroups,
            blocks.threads,
            kernel.body,
            takes_epilogue=True,
            flops=flops,
        )
        if is_split:
            result = summed(result, x.dtype, result_width())
    return result
