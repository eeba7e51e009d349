"""The zoo after onnxruntime's quantiser and optimisers, with fallback off. They run only with ANYGPU_TEST_ALL=1.

Software drivers are slow, so most files are only traced, which runs every operator's function on its real inputs.
"""

import logging
import os

import numpy as np
import pytest
from shipping import shipped

import anygpu
from anygpu.compile import segments
from anygpu.compile.fallback import cpu_session
from anygpu_models import zoo

pytestmark = pytest.mark.skipif(os.environ.get("ANYGPU_TEST_ALL") != "1", reason="slow: set ANYGPU_TEST_ALL=1")

TRACED = {
    "minilm": ["extended", "qoperator", "dynamic+all"],
    "mobilenet_v3_small": ["basic", "extended", "all", "qdq", "qdq+all", "dynamic+all"],
    "ocr_det": ["all", "qoperator+all"],
    "raft_small": ["all", "qoperator"],
    "resnet50": ["all"],
    "rtdetr": ["all", "qoperator+all"],
    "whisper_tiny_encoder": ["transformer+dynamic+all"],
    "distilgpt2_kv": ["extended"],
}
RUN = [
    ("silero_vad", "all", 1e-3),
    ("mobilenet_v3_small", "qoperator+all", 0.1),
    ("minilm", "transformer+dynamic+all", 0.1),
]


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    """Makes the file that some tools make of a model, and gives it with its inputs."""
    root = tmp_path_factory.mktemp("shipped")

    def make(name, steps):
        path, feeds = zoo.fetch(name)
        (root / name).mkdir(exist_ok=True)
        return shipped(path, feeds, steps, root / name), feeds

    logging.disable(logging.WARNING)  # The quantiser has advice for every node.
    yield make
    logging.disable(logging.NOTSET)


@pytest.fixture
def vulkan(device):
    if not device.startswith("vulkan"):
        pytest.skip("these operators only compose kernels that other tests run on both APIs")
    return device


class Traced(BaseException):
    pass


@pytest.mark.parametrize("name, steps", [(name, steps) for name, each in TRACED.items() for steps in each])
def test_every_node_is_traced_into_one_segment(vulkan, file_of, monkeypatch, name, steps):
    def stop(trace, *_):
        raise Traced(trace.end)

    path, feeds = file_of(name, steps)
    session = anygpu.InferenceSession(path, vulkan, fallback=False)
    monkeypatch.setattr(segments, "_write_kernels", stop)
    with pytest.raises(Traced) as traced:
        session.run(None, feeds)
    assert traced.value.args == (session._model.main.graph.length,)


@pytest.mark.parametrize("name, steps, tolerance", RUN)
def test_the_values_are_onnxruntimes(vulkan, file_of, name, steps, tolerance):
    """One rounding that falls the other way spreads through a quantised model, so those have a wider tolerance."""
    path, feeds = file_of(name, steps)
    found = anygpu.InferenceSession(path, vulkan, fallback=False).run(None, feeds)
    for ours, theirs in zip(found, cpu_session(path, optimised=False).run(None, feeds), strict=True):
        assert ours.shape == theirs.shape
        assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()
