"""DFT, STFT and the mel filter bank.

Short transforms are one GEMM. Long ones are split into short ones, or, where the length is
prime or changes from run to run, become a convolution whose length can be split (Bluestein's way).
Signals here have the axes row, position and part; the last has the size 1 if they are real, else 2.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Dim, power_of_two_above, product, same, upper_bound
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, Tiling, computed
from anygpu_kernels.tensor.movement import move_axis, narrow, permute, replaced, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise, widened
from anygpu_shaders import maths
from anygpu_shaders.language import F32, I32, Index, Scalar, Value, as_index, cast, constant, fma, masked, where

from .arguments import scalar_value, type_of
from .padding import surround
from .registry import operator

LONGEST_DIRECT = 512
LARGEST_RADIX = 128  # Long transforms take as few equal stages as this allows.
FORWARD, INVERSE = -1, 1  # The sign of the exponent.
Complex = tuple[Value, Value]


def _root(a: Index, b: Index, order: Dim, sign: int, real: Scalar) -> Complex:
    """exp(sign 2 pi i a b / order). The angle is reduced in integers, so it is accurate however long the signal."""
    i, j, n = (Value(as_index(each).op) for each in (a, b, order))
    rough = maths.round_even(i.to(F32) * j.to(F32) * 4 / n.to(F32)).to(I32)
    # The product may overflow, but its distance from the estimate is small, so wrapping does no harm.
    more, rest = divmod(Index.of(i * j * 4 - rough * n) + order // 2, order)
    quarters, angle = rough + more, maths.divide((rest - order // 2).to(real), n.to(real)) * (math.pi / 2)
    series = [(-1) ** (power // 2) / math.factorial(power) for power in range(12 if real is F32 else 20)]
    cos, sin = maths.polynomial(angle * angle, series[::2]), angle * maths.polynomial(angle * angle, series[1::2])
    cos, sin = where((quarters & 1) == 0, cos, -sin), where((quarters & 1) == 0, sin, cos)
    flip = where((quarters & 2) == 0, constant(1, real), -1)
    return cos * flip, sin * flip * sign


def _read(x: LazyTensor, *indices: Index | int) -> Complex:
    return x[(*indices, 0)], x[(*indices, 1)] if x.shape[-1] == 2 else constant(0, x.dtype)


def _times(a: Complex, b: Complex) -> Complex:
    return fma(a[0], b[0], -a[1] * b[1]), fma(a[0], b[1], a[1] * b[0])


def _complex(shape: Sequence[Dim], real: Scalar, element: Callable[..., Complex], *reads: LazyTensor) -> LazyTensor:
    def part(*indices: Index) -> Value:
        return where(indices[-1] < 1, *element(*indices[:-1]))

    return computed((*shape, 2), real, part, reads, cost=2 * COSTLY, tilings=[Tiling({len(shape): 2})])


def _direct(x: LazyTensor, sign: int, outputs: Dim) -> LazyTensor:
    rows, length, parts = x.shape

    def element(position: Index, source: Index, frequency: Index, part: Index) -> Value:
        cos, sin = _root(position, frequency, length, sign, x.dtype)
        return where(source == part, cos, where(source < 1, sin, -sin))

    matrix = computed((length, parts, outputs, 2), x.dtype, element, cost=2 * COSTLY).stored()
    result = matmul(reshape(x, (rows, length * parts)), reshape(matrix, (length * parts, outputs * 2)))
    return reshape(result, (rows, outputs, 2))


def _split(x: LazyTensor, sign: int, first: int, second: int) -> LazyTensor:
    """Cooley and Tukey's step, for a length of first * second."""
    rows, length, parts = x.shape
    columns = reshape(permute(reshape(x, (rows, first, second, parts)), (0, 2, 1, 3)), (rows * second, first, parts))
    inner = _transform(columns, sign, first)

    def twiddled(row: Index, frequency: Index, position: Index) -> Complex:
        twiddle = _root(frequency, position, length, sign, x.dtype)
        return _times(_read(inner, row * second + position, frequency), twiddle)

    turned = reshape(_complex((rows, first, second), x.dtype, twiddled, inner), (rows * first, second, 2))
    outer = reshape(_transform(turned, sign, second), (rows, first, second, 2))
    return reshape(permute(outer, (0, 2, 1, 3)), (rows, length, 2))


def _by_convolution(x: LazyTensor, sign: int, outputs: Dim) -> LazyTensor:
    (rows, length, _), real = x.shape, x.dtype
    size = power_of_two_above(2 * upper_bound(length) - 1)

    def chirped(row: Index, position: Index) -> Complex:
        """The last row is the filter, so that one transform serves it and the signals."""
        with masked(is_signal := (row < rows) & (position < length)):
            value = _read(x, row, position)
        distance = Index.of(maths.minimum(position, size - position), 0)
        cos, sin = _root(distance, distance, 2 * length, sign, real)
        signal, is_filter = _times(value, (cos, sin)), (row >= rows) & (distance < length)
        first, second = (where(is_signal, part, 0) for part in signal)
        return where(is_filter, cos, first), where(is_filter, -sin, second)

    def filtered(row: Index, frequency: Index) -> Complex:
        gain = _read(spectra, as_index(rows), frequency)
        return _times(_read(spectra, row, frequency), (gain[0] * (1 / size), gain[1] * (1 / size)))

    def unchirped(row: Index, frequency: Index) -> Complex:
        return _times(_read(convolved, row, frequency), _root(frequency, frequency, 2 * length, sign, real))

    spectra = _transform(_complex((rows + 1, size), real, chirped, x), FORWARD, size)
    convolved = _transform(_complex((rows, size), real, filtered, spectra), INVERSE, size)
    return _complex((rows, outputs), real, unchirped, convolved)


def _transform(x: LazyTensor, sign: int, outputs: Dim) -> LazyTensor:
    """The first `outputs` frequencies of each row."""
    length = x.shape[1]
    if upper_bound(length) <= LONGEST_DIRECT:
        return _direct(x, sign, outputs)
    if isinstance(length, int):
        ideal = length ** (1 / math.ceil(math.log(length, LARGEST_RADIX)))
        if factors := [n for n in range(2, LONGEST_DIRECT + 1) if length % n == 0]:
            factor = min(factors, key=lambda n: abs(math.log(n / ideal)))
            return narrow(_split(x, sign, factor, length // factor), 1, 0, outputs)
    return _by_convolution(x, sign, outputs)


def _along(x: LazyTensor, axis: int, sign: int, outputs: Dim) -> LazyTensor:
    signals = move_axis(x, axis, -2)
    *outer, length, parts = signals.shape
    result = _transform(reshape(signals, (product(outer), length, parts)), sign, outputs)
    return move_axis(reshape(result, (*outer, outputs, 2)), -2, axis)


def _fitted(x: LazyTensor, axis: int, length: Dim) -> LazyTensor:
    """Cut, or padded with zeros."""
    if same(length, x.shape[axis]):
        return x
    return surround(x, {axis: (0, length - x.shape[axis])}, from_array(0, x.dtype))


def _mirrored(x: LazyTensor, axis: int, length: Dim) -> LazyTensor:
    """The whole spectrum of a real signal, from its lower half."""
    half = _fitted(x, axis, length // 2 + 1).cheap()

    def element(*indices: Index) -> Value:
        is_upper = 2 * indices[axis] > length
        value = half[replaced(indices, axis, Index.of(where(is_upper, length - indices[axis], indices[axis]), 0))]
        return where(is_upper & (indices[-1] > 0), -value, value)

    return computed(replaced(x.shape, axis, length), x.dtype, element, [half], cost=3)


def _check_signal(x: LazyTensor) -> None:
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise Error(f"a signal's last axis must hold one part or two, but its shape is {list(x.shape)}")


@operator("DFT")
def discrete_fourier_transform(
    x: LazyTensor,
    dft_length: LazyTensor | None = None,
    given_axis: LazyTensor | None = None,
    *,
    axis: int = -2,
    inverse: int = 0,
    onesided: int = 0,
) -> LazyTensor:
    _check_signal(x)
    axis = shapes.axis_of(scalar_value(given_axis, "axis") if given_axis else axis, x.rank)
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = scalar_value(dft_length, "dft_length") if dft_length else length
    if axis == x.rank - 1 or length < 1:
        raise Error(f"it cannot take a transform of length {length!r} along axis {axis} of {list(x.shape)}")
    signal = (_mirrored if inverse and onesided else _fitted)(widened(x), axis, length)
    if not inverse:
        return convert(_along(signal, axis, FORWARD, length // 2 + 1 if onesided else length), x.dtype)
    result = narrow(_along(signal, axis, INVERSE, length), x.rank - 1, 0, 1 if onesided else 2)
    return pointwise(maths.divide, result, from_array(length, result.dtype), dtype=x.dtype)


@operator("STFT")
def short_time_fourier_transform(
    x: LazyTensor,
    frame_step: LazyTensor,
    window: LazyTensor | None = None,
    frame_length: LazyTensor | None = None,
    *,
    onesided: int = 1,
) -> LazyTensor:
    if x.rank == 2:  # PyTorch's exporter leaves out the last axis of a real signal.
        x = reshape(x, (*x.shape, 1))
    _check_signal(x)
    step = scalar_value(frame_step, "frame_step")
    length = scalar_value(frame_length, "frame_length") if frame_length else window.count if window else x.shape[1]
    if x.rank != 3 or step < 1 or not 0 < length <= x.shape[1] or (window and window.shape != (length,)):
        raise Error(f"its window, and frames of {length!r} every {step!r}, do not fit the shape {list(x.shape)}")
    signal, window = x.cheap(), window and window.cheap()
    length = window.shape[0] if window else length

    def element(batch: Index, frame: Index, position: Index, part: Index) -> Value:
        value = signal[batch, frame * step + position, part]
        return value * window[position] if window else value

    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2])
    frames = computed(shape, x.dtype.register, element, [signal, window])
    return convert(_along(frames, 2, FORWARD, length // 2 + 1 if onesided else length), x.dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: LazyTensor,
    dft_length: LazyTensor,
    rate: LazyTensor,
    lowest: LazyTensor,
    highest: LazyTensor,
    *,
    output_datatype: int = 1,
) -> LazyTensor:
    """Triangles whose corners are evenly spaced in mels, and moved down to whole bins."""
    count, length, samples = (int(scalar_value(each, "sizes and rate")) for each in (bands, dft_length, rate))
    low, high = (float(scalar_value(each, "edges")) for each in (lowest, highest))
    if count < 0 or length < 0 or samples < 1 or not 0 <= low <= high < math.inf:
        raise Error(f"it cannot make {count} bands from {low} to {high} Hz for {length} samples at {samples} Hz")
    hertz = 700 * np.expm1(np.linspace(math.log1p(low / 700), math.log1p(high / 700), count + 2, endpoint=False))
    hertz[0] = low  # Rounding must not move a corner that lies exactly on a bin.
    corners, dtype = from_array((length + 1) * hertz // samples, F32), type_of(output_datatype)
    real = dtype.register if dtype.is_float else F32

    def element(frequency: Index, band: Index) -> Value:
        here, (left, peak, right) = frequency.to(real), (corners[band + step].to(real) for step in range(3))
        edge = where(here < peak, left, right)
        slope = where((here > left) & (here < right), maths.divide(here - edge, peak - edge), 0)
        return cast(where(here == peak, 1, slope), dtype)

    return computed((length // 2 + 1, count), dtype, element, [corners], cost=COSTLY)
