"""Whole real models, with fallback off.

By default the quick ones run. ANYGPU_TEST_ALL=1 runs every model, and ANYGPU_TEST_MODELS=a,b those named.
"""

import os

import numpy as np
import onnx
import pytest
from plugin_support import plugin_session
from random_graphs import compiles_slowly
from shipping import BEFORE_THE_PHASE
from support import build, node, normal, plans_of

import anygpu
from anygpu.compile.fallback import cpu_session
from anygpu.device import transfers
from anygpu.testing import assert_matches_onnxruntime
from anygpu_models import zoo

NAMED = [name for name in os.environ.get("ANYGPU_TEST_MODELS", "").split(",") if name]
EVERYTHING = os.environ.get("ANYGPU_TEST_ALL") == "1"
QUICK = ["minilm", "silero_vad"]
QUICK_ON_VULKAN = ["minilm_fp16", "minilm_int8", "minilm_q4", "minilm_fused"]  # PoCL compiles slowly.
TOLERANCES = {"minilm_fp16": 1e-2, "minilm_int8": 1e-1}  # Beside each output's largest value. The others have 1e-3.


def fetch(name, device, quick=True):
    is_quick = quick and (name in QUICK or (name in QUICK_ON_VULKAN and device.startswith("vulkan")))
    if not (name in NAMED if NAMED else EVERYTHING or is_quick):
        pytest.skip("not among ANYGPU_TEST_MODELS" if NAMED else "slow: set ANYGPU_TEST_ALL=1")
    return zoo.fetch(name)


def assert_close(found, expected, tolerance=1e-3):
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    for ours, theirs in zip(found, expected):
        assert np.abs(ours - theirs).max(initial=0) <= tolerance * np.abs(theirs).max(initial=0)


def test_the_selection_names_real_models():
    assert {*NAMED, *QUICK, *QUICK_ON_VULKAN} <= set(zoo.NAMES)
    assert not zoo.NEED_TORCH.intersection(QUICK + QUICK_ON_VULKAN)


def test_the_zoo_builds_a_model_once_and_keeps_nothing_of_a_failed_build(tmp_path, monkeypatch):
    builds = []

    def recipe(path):
        path.write_bytes(b"model")
        builds.append(path)
        if len(builds) == 1:
            raise ConnectionError
        return {"x": np.arange(3)}

    monkeypatch.setenv("ANYGPU_ZOO_DIR", str(tmp_path))
    monkeypatch.setitem(zoo.RECIPES, "tiny", recipe)
    with pytest.raises(ConnectionError):
        zoo.fetch("tiny")
    assert not list((tmp_path / "tiny").iterdir())
    for _ in range(2):
        path, inputs = zoo.fetch("tiny")
        assert (path.read_bytes(), inputs["x"].tolist(), len(builds)) == (b"model", [0, 1, 2], 2)
    with pytest.raises(ValueError, match="no model"):
        zoo.fetch("../tiny")


@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name != "kokoro"])
def test_a_model_matches_onnxruntime_in_a_session_and_through_the_plugin(device, name):
    path, feeds = fetch(name, device)
    tolerance = TOLERANCES.get(name, 1e-3)
    report = assert_matches_onnxruntime(path, feeds, device, tolerance=tolerance)
    names = [output.name for output in report.outputs]
    found, expected = ([values[each] for each in names] for values in (report.found, report.expected))
    through_plugin = plugin_session(path, device).run(names, feeds)
    assert_close(through_plugin, expected, tolerance)
    if name == "minilm_int8":  # Its roundings flip, so each token's direction is checked too.
        for tokens in (found[0], through_plugin[0]):
            lengths = np.linalg.norm(tokens, axis=-1) * np.linalg.norm(expected[0], axis=-1)
            assert ((tokens * expected[0]).sum(-1) / lengths).min() >= 0.97


def test_kokoro_matches_onnxruntime_up_to_its_phase(device, tmp_path):
    """The waveform depends on sines of very large angles, and on the phase of nearly silent frequency bins."""
    path, feeds = fetch("kokoro", device)
    if compiles_slowly(device) and "kokoro" not in NAMED:
        pytest.skip("PoCL takes minutes over its kernels: set ANYGPU_TEST_MODELS=kokoro")
    feeds["speed"] = np.float32([20])  # One frame for each phoneme.
    model = onnx.load(path)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in BEFORE_THE_PHASE)
    needed = set(BEFORE_THE_PHASE)
    for position, each in reversed(list(enumerate(model.graph.node))):
        if needed.isdisjoint(each.output):
            del model.graph.node[position]
        else:
            needed.update(each.input)
    onnx.save(model, path := tmp_path / "kokoro.onnx")
    del model
    expected = cpu_session(path).run(None, feeds)
    assert_close(anygpu.InferenceSession(path, device, fallback=False).run(None, feeds), expected)
    assert_close(plugin_session(path, device).run(None, feeds), expected)


SOURCE_SPECTRUM = "/decoder/decoder/generator/Concat_3_output_0"  # The oscillator's magnitudes and phases.


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 2e-2)])
def test_kokoros_waveform_matches_onnxruntime_given_its_phase(device, precision, tolerance, tmp_path):
    """Without that, changing the voice by a millionth moves the norm of onnxruntime's own waveform by a quarter."""
    if "kokoro" not in NAMED:
        pytest.skip("a software driver takes minutes: set ANYGPU_TEST_MODELS=kokoro")
    path, feeds = fetch("kokoro", device)
    feeds["speed"] = np.float32([20])
    model = onnx.load(path)
    model.graph.output.add(name=SOURCE_SPECTRUM)
    waveform, feeds["spectrum"] = cpu_session(model).run(None, feeds)
    model.graph.output.pop()
    model.graph.input.append(onnx.helper.make_tensor_value_info("spectrum", 1, feeds["spectrum"].shape))
    for each in model.graph.node:
        each.input[:] = ["spectrum" if name == SOURCE_SPECTRUM else name for name in each.input]
    onnx.save(model, path := tmp_path / "kokoro.onnx")
    del model
    assert_close(
        anygpu.InferenceSession(path, device, precision, fallback=False).run(None, feeds), [waveform], tolerance
    )


def test_a_merged_decoder_takes_one_plan_and_one_wait_a_token(device, monkeypatch, unguarded_memory):
    path, feeds = fetch("whisper_tiny_decoder", device)
    session = anygpu.InferenceSession(path, device, fallback=False)
    reference, fences = cpu_session(path), []
    session.run(None, feeds)
    wait = session._engine.device.wait
    monkeypatch.setattr(session._engine.device, "wait", lambda fence=None: fences.append(fence) or wait(fence))
    # A wait is left out if the work is seen to be done already, which depends on the device's speed.
    monkeypatch.setattr(transfers, "wait_for_downloads", lambda device, fence: device.wait(fence))
    for _ in range(3):
        fences.clear()
        assert_close(found := session.run(None, feeds), reference.run(None, feeds))
        assert (len(plans_of(session)), len(set(map(id, fences)))) == (1, 1)
        for output, array in zip(session.get_outputs(), found):
            if ".decoder." in output.name:
                feeds[output.name.replace("present", "past_key_values")] = array


def assert_compiles_nothing_after(device, model, warm_up, later):
    """Every run is right, and the later ones need no new kernel and no new plan."""
    session = anygpu.InferenceSession(model, device, fallback=False)
    reference = cpu_session(model if isinstance(model, os.PathLike) else model.SerializeToString())

    def run_all(runs):
        for feeds in runs:
            assert_close(session.run(None, feeds), reference.run(None, feeds))
        return session._engine.pipelines.compiled, len(session._engine.plans)

    assert run_all(warm_up) == run_all(later)


def sentences(length):
    ids = np.random.default_rng(length).integers(1000, 20_000, (2, length))
    mask = np.arange(length) < np.array([[length], [length // 2]])
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def test_a_new_sentence_length_compiles_nothing(device):
    path, _ = fetch("minilm", device)
    assert_compiles_nothing_after(device, path, [sentences(12)], map(sentences, (2, 3, 7, 13, 16)))


def test_one_sentence_of_each_bucket_covers_every_length(device):
    path, _ = fetch("minilm", device, quick=False)
    warm_up, later = (9, 20, 40, 70, 260), (16, 17, 64, 65, 255, 257, 512)
    assert_compiles_nothing_after(device, path, map(sentences, warm_up), map(sentences, later))


def test_a_new_image_size_compiles_nothing(device):
    nodes = [
        node("Conv", "x first", "a", strides=[2, 2], pads=[1] * 4),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "c second", "d", group=8, pads=[1] * 4),
        node("GlobalAveragePool", "d", "gate"),
        node("Mul", "d gate", "e"),
        node("Resize", "e _ scales"),
    ]
    weights = {"first": normal(8, 3, 3, 3), "second": normal(8, 1, 3, 3), "scales": np.float32([1, 1, 2, 2])}
    images = [{"x": normal(1, 3, *size)} for size in ((40, 48), (33, 61), (64, 26), (45, 47))]
    model = build(nodes, images[0], weights, dynamic={"x": {2: "height", 3: "width"}})
    assert_compiles_nothing_after(device, model, images[:1], images[1:])


def test_a_new_page_size_compiles_nothing(device):
    path, feeds = fetch("ocr_det", device)
    pages = [{"x": feeds["x"][:, :, :height, :width]} for height, width in ((128, 192), (96, 224), (160, 128))]
    assert_compiles_nothing_after(device, path, pages[:1], pages[1:])


def test_a_growing_cache_compiles_nothing(device):
    path, feeds = fetch("distilgpt2_kv", device)

    def step(past):
        cache = {name: x[:, :, np.arange(past) % x.shape[2]] for name, x in feeds.items() if name.startswith("past.")}
        return cache | {"input_ids": np.array([[1000 + past]]), "attention_mask": np.ones((1, past + 1), np.int64)}

    assert_compiles_nothing_after(device, path, [step(17)], map(step, (18, 19, 40, 63)))
