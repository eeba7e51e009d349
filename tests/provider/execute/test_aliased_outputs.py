"""An output may be an input, or another output. Updating one of them in place must leave the other as it was."""

import numpy as np
import pytest
from plugin_support import on_device, plugin_session
from support import assert_same, i64, normal, on_onnxruntime
from text_models import parsed

import anygpu

SCATTER = """
g (float[1,4,2] past, float[1,1,2] row, int64[1] at, int64 n) => (float[1,4,2] present{}) {{
    present = TensorScatter(past, row, at)
    {}
}}"""
PLAIN = SCATTER.format("", "")
IDLE_LOOP = SCATTER.format(
    ", float[1,4,2] other",
    """other = Loop(n, "", present) <body = b (int64 i, bool go, float[1,4,2] x) => (bool on, float[1,4,2] y) {
        on = Identity(go)
        y = Neg(x)
    }>""",
)
SEQUENCE = SCATTER.format(", seq(float[1,4,2]) other", "other = SequenceConstruct(present)")


def model_of(text):
    model = parsed(text)
    model.opset_import[0].version = 24
    return model


def step_feeds(step):
    return {"row": normal(1, 1, 2, seed=step), "at": i64(step), "n": np.array(0)}


@pytest.mark.parametrize("text", [IDLE_LOOP, SEQUENCE], ids=["loop", "sequence"])
def test_donating_one_output_leaves_the_other(device, text):
    model, past = model_of(text), normal(1, 4, 2)
    session = anygpu.InferenceSession(model, device, fallback=False)
    present, other = session.run_on_device(None, step_feeds(0) | {"past": past})
    session.run_on_device(None, step_feeds(1) | {"past": present}, donate=["past"])
    kept = other[0] if isinstance(other, list) else other
    assert_same([kept.numpy()], on_onnxruntime(model, step_feeds(0) | {"past": past})[:1])


def test_donating_an_input_that_is_also_an_output(device):
    model, past = model_of(SCATTER.format(", float[1,4,2] past", "")), normal(1, 4, 2)
    session = anygpu.InferenceSession(model, device, fallback=False)
    results = session.run_on_device(None, step_feeds(0) | {"past": session.upload(past)}, donate=["past"])
    assert_same([each.numpy() for each in results], on_onnxruntime(model, step_feeds(0) | {"past": past}))


def run_bound(session, step, past, **outputs):
    binding = session.io_binding()
    for name, array in step_feeds(step).items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_input("past", past)
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    session.run_with_iobinding(binding)


def test_updating_one_bound_output_in_place_leaves_the_other(device):
    model, past = model_of(IDLE_LOOP), normal(1, 4, 2)
    looping, updating = plugin_session(model, device), plugin_session(model_of(PLAIN), device)
    cache, other = on_device(device, past), on_device(device, past)
    run_bound(updating, 1, cache, present=cache)  # From its second run, it works in place.
    run_bound(looping, 0, on_device(device, past), present=cache, other=other)
    run_bound(updating, 1, cache, present=cache)
    assert_same([other.numpy()], on_onnxruntime(model, step_feeds(0) | {"past": past})[:1])
