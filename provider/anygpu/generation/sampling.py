"""Choosing the next token from logits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from anygpu_graph.errors import Error


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise Error(f"{name} must be a whole number, {least} or more, not {value!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


class Sampler:
    """Greedy at temperature 0. Otherwise it applies the temperature, top-k and top-p, in transformers' order."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise Error(f"temperature must be a number, 0 or more, not {temperature!r}")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise Error(f"top_p must be above 0 and at most 1, not {top_p!r}")
        for name, value in {"top_k": top_k, "seed": seed}.items():
            if value is not None:
                check_count(name, value, 0)
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, float(top_p or 1)
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # A NaN counts as the largest.
        if not math.isfinite(logits[best]):
            raise Error(f"the model gave a logit of {logits[best]}; if it computes in float16, it may have overflowed")
        if self._temperature == 0:
            return best
        if self._top_k and self._top_k < len(logits):
            candidates = np.argpartition(logits, -self._top_k)[-self._top_k :]
        else:
            candidates = np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits[candidates].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            nucleus = _nucleus(weights / weights.sum(), self._top_p)
            candidates, weights = candidates[nucleus], weights[nucleus]
        totals = weights.cumsum()
        return int(candidates[totals[:-1].searchsorted(self._random.random() * totals[-1], side="right")])


def _nucleus(probabilities: np.ndarray, mass: float) -> np.ndarray:
    """The positions of the fewest probabilities that add up to `mass`."""
    # Those below this bound hold less than 1 - mass together, so most of a vocabulary need not be sorted.
    likely = np.flatnonzero(probabilities >= min((1 - mass) / len(probabilities), probabilities.max()))
    likely = likely[np.argsort(-probabilities[likely], kind="stable")]
    return likely[: probabilities[likely].cumsum().searchsorted(mass) + 1]
