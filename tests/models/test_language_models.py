"""Decoders from onnxruntime-genai's builder. It needs torch, so they run with ANYGPU_TEST_ALL=1."""

import json
import os

import numpy as np
import pytest
from built_decoders import TINY, built
from random_graphs import compiles_slowly

import anygpu
from anygpu.cli import main
from anygpu.tools.comparison.references import on_onnxruntime

pytestmark = [
    pytest.mark.skipif(os.environ.get("ANYGPU_TEST_ALL") != "1", reason="slow: set ANYGPU_TEST_ALL=1"),
    pytest.mark.usefixtures("unguarded_memory"),
]
TOKENS = np.random.default_rng(0).integers(0, 256, 9).tolist()


def reference_logits(folder, generator, tokens):
    """onnxruntime's for every position, from one run with empty states."""
    known = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)], "position_ids": [[range(len(tokens))]] * 3}
    decoder = generator.session.decoder
    feeds = {name: np.array(known[name], np.int64) for name, *_ in decoder.inputs}
    for state in decoder.states:
        feeds[state.past] = np.zeros([state.window if n is None else n for n in state.shape], state.dtype)
    return on_onnxruntime(folder / "model.onnx", feeds)["logits"][0].astype(np.float32)


def updates_in_place(generator):
    def buffers():
        tensors = generator._cache._contents.tensors
        return [tensors[name]._allocation.buffer for name in tensors if name.startswith("past_key_values")]

    before = buffers()
    generator.feed([1])
    return before == buffers() != []


@pytest.fixture(params=TINY)
def tiny(request, device):
    if compiles_slowly(device):
        pytest.skip("PoCL compiles too slowly; it runs the tests of these operators")
    return built(request.param)


def test_a_prompt_and_then_single_tokens(tiny, device):
    generator = anygpu.Generator(tiny, device, max_length=32, fallback=False)
    found = [generator.feed(TOKENS[:6]), *(generator.feed([token]) for token in TOKENS[6:])]
    assert updates_in_place(generator)
    expected = reference_logits(tiny, generator, TOKENS)[5:]
    tolerance = 1e-2 if tiny.name.endswith("webgpu") else 1e-4  # That form computes in float16.
    np.testing.assert_allclose(found, expected, atol=tolerance * abs(expected).max(), rtol=0)


@pytest.mark.parametrize("tiny", ["gpt_oss-cpu", "qwen3-webgpu"], indirect=True)
def test_compare_needs_no_sizes(tiny, device, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["compare", str(tiny / "model.onnx"), "--device", device, "--no-fallback", "--json"])
    out, err = capsys.readouterr()
    assert ended.value.code == 0, out + err
    assert json.loads(out)["reference"] == "onnxruntime"


def test_smollm2_gives_the_greedy_tokens_of_onnxruntime(device):
    if compiles_slowly(device):
        pytest.skip("PoCL is too slow")
    generator = anygpu.Generator(folder := built("smollm2"), device, max_length=64, fallback=False)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Capital of France?"}]
    prompt = generator._format.encode(messages)
    reply = list(generator.generate(prompt, max_new_tokens=6))
    assert reply == reference_logits(folder, generator, prompt + reply)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert "Paris" in "".join(generator._format.decode(reply))
