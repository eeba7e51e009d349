"""Random operators: their distributions, and when they repeat. Every statistic here has a fixed seed."""

import math

import numpy as np
import pytest
from onnx import TensorProto
from support import assert_same, build, node, normal, single

import anygpu
from anygpu_kernels.operators.randomness import threefry

COUNT = 200_000


def session_of(device, model):
    return anygpu.InferenceSession(model, device, fallback=False)


def draw(device, op_type, *arrays, **attributes):
    model, feeds = single(op_type, *arrays, seed=1.0, **attributes)
    return session_of(device, model).run(None, feeds)[0]


def assert_uniform(fractions):
    """Kolmogorov and Smirnov's test at the 0.1% level, and no correlation between neighbours."""
    flat = fractions.ravel().astype(np.float64)
    assert np.abs(np.sort(flat) - np.arange(flat.size) / flat.size).max() < 1.95 / math.sqrt(flat.size)
    for step in (1, fractions.shape[-1]):
        assert abs(np.corrcoef(flat[step:], flat[:-step])[0, 1]) < 4 / math.sqrt(flat.size)


def test_threefry_gives_its_published_answer():
    zero = np.zeros(1, np.uint32)
    assert np.concatenate(threefry([zero, zero], [zero, zero])).tolist() == [0x6B200159, 0x99BA4EFE]


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE])
def test_uniform(device, dtype):
    assert_uniform((draw(device, "RandomUniform", shape=[COUNT // 100, 100], low=-1.0, high=3.0, dtype=dtype) + 1) / 4)


def test_narrow_uniforms_stay_below_one(device):
    found = draw(device, "RandomUniformLike", np.zeros(COUNT, np.float16))
    assert found.dtype == np.float16 and (found.min(), found.max()) == (0, 1 - 2**-11)


def test_normal(device):
    found = draw(device, "RandomNormalLike", np.zeros((COUNT // 100, 100), np.int8), dtype=1, mean=5.0, scale=2.0)
    assert_uniform(0.5 + 0.5 * np.vectorize(math.erf)((found - 5) / (2 * math.sqrt(2))))


def test_bernoulli(device):
    chances = np.float32([0, 0.1, 0.7, 1])
    rates = draw(device, "Bernoulli", np.tile(chances, (COUNT, 1)), dtype=TensorProto.BOOL).mean(0)
    assert (np.abs(rates - chances) <= 4 * np.sqrt(chances * (1 - chances) / COUNT)).all()


def test_multinomial(device):
    chances = np.array([[0.2, 0, 0.5, 0.3], [0, 0, 0, 1]])
    with np.errstate(divide="ignore"):
        samples = draw(device, "Multinomial", np.float32(np.log(chances) + 200), sample_size=COUNT)
    rates = np.stack([np.bincount(row, minlength=4) for row in samples]) / COUNT
    assert samples.dtype == np.int32 and (np.abs(rates - chances) <= 4 * np.sqrt(chances * (1 - chances) / COUNT)).all()


def test_dropout_in_training(device):
    feeds = {"x": normal(COUNT), "ratio": np.array(0.75, np.float32), "training": np.array(True)}
    session = session_of(device, build([node("Dropout", list(feeds), "y mask", seed=1)], feeds))
    y, mask = session.run(None, feeds)
    assert abs(mask.mean() - 0.25) < 4 * math.sqrt(0.25 * 0.75 / COUNT)
    assert_same([y], [feeds["x"] * 4 * mask])
    assert_same(session.run(None, feeds | {"training": np.array(False)}), [feeds["x"], np.ones(COUNT, bool)])
    with pytest.raises(anygpu.Error, match="ratio must be"):
        session.run(None, feeds | {"ratio": np.array(1, np.float32)})


@pytest.mark.parametrize("seed", [None, 3.0])
def test_runs_differ_and_only_a_seed_makes_sessions_repeat(device, seed):
    model, _ = single("RandomUniform", shape=[16], seed=seed)
    sessions = [session_of(device, model) for _ in range(2)]
    first, second = ([session.run(None, {})[0].tobytes() for _ in range(3)] for session in sessions)
    assert len(set(first)) == 3
    assert first == second if seed else not set(first) & set(second)


def test_nodes_differ_but_the_readers_of_one_node_agree(device):
    nodes = [node("RandomNormal", "", name, shape=[16]) for name in "ab"]
    nodes += [node("Neg", "a", "minus"), node("ReduceSum", "a", "sum", keepdims=0)]
    b, minus, total = session_of(device, build(nodes, {})).run(None, {})
    assert not np.isin(b, -minus).any()
    assert_same([total], [-minus.sum()])
