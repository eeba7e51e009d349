"""The zoo after onnxruntime's quantiser and optimisers, with fallback off.

ANYGPU_TEST_MODELS=a,b runs and compares every variant of those models. Software drivers are slow, so ANYGPU_TEST_ALL=1
runs only a sample, and traces others, which runs every operator's function on its real inputs.
"""

import logging
import os

import numpy as np
import pytest
from shipping import BEFORE_THE_PHASE, prepared, shipped

import anygpu
from anygpu.compile import segments
from anygpu.tools.comparison.comparing import judge
from anygpu.tools.comparison.references import on_onnxruntime, run_by_name
from anygpu.tools.comparison.search import RANDOM, Search
from anygpu.tools.comparison.tolerances import tolerances_of
from anygpu_graph.importing.loading import load
from anygpu_models import zoo

EVERYTHING = os.environ.get("ANYGPU_TEST_ALL") == "1"
NAMED = [name for name in os.environ.get("ANYGPU_TEST_MODELS", "").split(",") if name]

OPTIMISED = ["basic", "extended", "all"]
QDQ = ["qdq", "qdq+extended", "qdq+all"]
STATIC = ["qoperator", "qoperator+all", *QDQ]
DYNAMIC = ["dynamic", "dynamic+all"]
FUSED = ["transformer", "transformer+dynamic", "transformer+dynamic+all"]
TRANSFORMERS = ["minilm", "distilgpt2_kv", "whisper_tiny_encoder"]  # The optimiser breaks Whisper's decoder.
VARIANTS = {
    **{name: OPTIMISED + STATIC + DYNAMIC for name in zoo.NAMES if not name.startswith("minilm_")},
    **dict.fromkeys(TRANSFORMERS, OPTIMISED + STATIC + DYNAMIC + FUSED),
    "silero_vad": OPTIMISED + STATIC,  # The dynamic quantiser fails on it.
    **dict.fromkeys(["piper", "kokoro"], OPTIMISED + QDQ + DYNAMIC),  # The quantiser fails to write their QOperator.
}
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
SAMPLE = {"silero_vad": ["all"], "mobilenet_v3_small": ["qoperator+all"], "minilm": ["transformer+dynamic+all"]}
RUN = {name: VARIANTS.get(name, []) for name in NAMED} or (SAMPLE if EVERYTHING else {})


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    """Makes the file that some tools make of a model, and gives it with its inputs."""
    root = tmp_path_factory.mktemp("shipped")

    def make(name, steps):
        (root / name).mkdir(exist_ok=True)
        path, feeds = prepared(name, *zoo.fetch(name), root / name)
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


@pytest.mark.skipif(not EVERYTHING, reason="slow: set ANYGPU_TEST_ALL=1")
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


def distance(found, expected):
    """The largest, over the outputs, of the error's norm beside the output's."""
    return max(error_norm(each, expected[name]) / np.linalg.norm(expected[name]) for name, each in found.items())


def error_norm(found, expected):
    """Quantising changes how long a spoken sentence is, so the shorter is padded with silence."""
    shape = np.maximum(found.shape, expected.shape)
    found, expected = (np.pad(each, [(0, n) for n in shape - each.shape]) for each in (found, expected))
    return np.linalg.norm(found - expected)


def assert_each_node_is_right(model, feeds, outputs, device):
    """onnxruntime computes each node alone, from the very inputs that it had on the device."""
    options = {"device": device, "precision": "fp32", "keep_fp32": ()}
    tolerances = tolerances_of(model, "fp32", None)
    own = Search(model, feeds, outputs, tolerances, on_onnxruntime, options, anygpu.InferenceSession).own
    judged = {node: each for node, each in own.items() if not node.op_type.startswith(RANDOM)}
    wrong = [(node.name, each) for node, each in judged.items() if each is None or each.problem]
    assert judged and not wrong, wrong


@pytest.mark.parametrize("name, steps", [(name, steps) for name, each in RUN.items() for steps in each])
def test_the_values_are_onnxruntimes(vulkan, file_of, name, steps):
    """One rounding that falls the other way spreads through a quantised model.

    So its outputs may differ, but only if every node is right, and by less than quantising moved them.
    """
    path, feeds = file_of(name, steps)
    found = run_by_name(anygpu.InferenceSession(path, vulkan, fallback=False), feeds)
    model, expected = load(path), on_onnxruntime(path, feeds)
    if name == "kokoro":
        assert np.isfinite(found["waveform"]).all()
        found = {each: found[each] for each in BEFORE_THE_PHASE}
    outputs = judge(found, expected, tolerances_of(model, "fp32", None))
    if all(each.ok and each.error <= 0.1 for each in outputs):
        return
    assert all(each.ok or each.basis == "quantised" for each in outputs), outputs
    assert all(each.shape == expected[name].shape for name, each in found.items())
    assert_each_node_is_right(model, feeds, list(found), vulkan)
    unquantised = on_onnxruntime(path.with_name("model.onnx"), feeds)
    assert distance(found, expected) <= distance({each: expected[each] for each in found}, unquantised)
