"""Resize's coordinate transforms, as lines with rational coefficients. Size programs compute them for each run."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from anygpu_graph.errors import Error

CROP = "tf_crop_and_resize"
FINEST = 1 << 24  # The largest denominator of a line.


@functools.lru_cache(256)
def as_meant(value: float) -> Fraction:
    """A simple fraction that rounds to the same float32: 0.6 is 3/5, so that it takes 5 pixels to 3."""
    if not math.isfinite(value):
        raise Error(f"its scales and roi must be finite, not {value}")
    candidates = (Fraction(value).limit_denominator(1 << bits) for bits in range(0, 26, 2))
    return next((each for each in candidates if np.float32(each) == np.float32(value)), Fraction(value))


@functools.lru_cache(256)
def line_of(transform: str, up: int, down: int, size: int, outputs: int, *roi: float) -> tuple[int, int, int]:
    """(a, b, d) such that output position i lies at (a * i + b) / d in the input."""
    slope, half = Fraction(down, up), Fraction(1, 2)
    if transform in ("align_corners", CROP):
        start, end = (as_meant(bound) * (size - 1) for bound in roi)
        slope = (end - start) / max(outputs - 1, 1)
        intercept = (start + end) / 2 if transform == CROP and outputs == 1 else start
    elif transform == "half_pixel_symmetric":
        intercept = (size - outputs * slope + slope) / 2 - half
    else:
        intercept = {"asymmetric": Fraction(), "tf_half_pixel_for_nn": slope / 2}.get(transform, slope / 2 - half)
    denominator = min(math.lcm(slope.denominator, intercept.denominator), FINEST)
    return int(slope * denominator), int(intercept * denominator), denominator


def line_word(part: int, *line: Any) -> int:
    return (line_of(*line)[part] + 2**31) % 2**32 - 2**31


def line_real(part: int, *line: Any) -> float:
    return line_of(*line)[part] / line_of(*line)[2]


def shrink(up: int, down: int) -> float:
    return min(up / down, 1.0)


def ratio_part(scale: float, part: int) -> int:
    if as_meant(scale) <= 0:
        raise Error(f"its scales must be positive, not {scale}")
    return as_meant(scale).as_integer_ratio()[part]


def ruling_part(policy: str, part: int, *numbers: int) -> int:
    ratios = map(Fraction, numbers[::2], numbers[1::2])
    return (min if policy == "not_larger" else max)(ratios).as_integer_ratio()[part]


def is_whole_roi(start: float, end: float) -> int:
    return int((start, end) == (0, 1))
