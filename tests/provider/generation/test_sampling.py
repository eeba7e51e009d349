import numpy as np
import pytest

import anygpu
from anygpu.generation.sampling import Sampler

PROBABILITIES = np.array([0.1, 0.5, 0, 0.15, 0.25])
with np.errstate(divide="ignore"):
    LOGITS = np.log(PROBABILITIES).astype(np.float32) + 30


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0, None, None, [0, 1, 0, 0, 0]),
        (1e-310, None, None, [0, 1, 0, 0, 0]),
        (1, None, None, PROBABILITIES),
        (0.5, 0, 1, PROBABILITIES**2),
        (1, 2, None, [0, 0.5, 0, 0, 0.25]),
        (1, 99, 0.8, [0, 0.5, 0, 0.15, 0.25]),
        (1, 3, 0.8, [0, 0.5, 0, 0, 0.25]),
        (1, None, 1e-20, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(temperature, top_k, top_p, weights):
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    frequencies = np.bincount([sampler(LOGITS) for _ in range(1500)], minlength=5) / 1500
    np.testing.assert_allclose(frequencies, np.divide(weights, sum(weights)), rtol=0.2)


def test_a_tiny_nucleus_of_equal_logits_holds_one_token():
    assert {Sampler(1, None, 1e-20, seed)(np.zeros(49, np.float32)) for seed in range(5)} == {0}


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", np.nan), ("temperature", "1"), ("top_k", 1.5), ("top_p", 0), ("seed", -1)],
)
def test_bad_options_are_refused(name, value):
    with pytest.raises(anygpu.Error, match=f"{name} must be"):
        Sampler(**{"temperature": 1, "top_k": None, "top_p": None, "seed": None, name: value})


def test_no_token_is_chosen_from_nan():
    with pytest.raises(anygpu.Error, match="a logit of nan"):
        Sampler(0, None, None, None)(np.array([1, np.nan], np.float32))
