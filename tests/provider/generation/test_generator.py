import json
import os

import numpy as np
import onnx
import pytest
from conftest import DEVICES
from onnx import helper
from support import assert_same, node, normal, plans_of, single
from tiny_decoders import (
    END,
    KINDS,
    POSITIONS,
    VOCABULARY,
    byte_tokenizer,
    expected_logits,
    expected_tokens,
    write_folder,
)

import anygpu
from anygpu.device.discovery import NoDevice
from anygpu.generation import cache

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 64).tolist()
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def device():
    """Generator knows nothing of the APIs, so one will do."""
    return DEVICES[0]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Gives a model and its generator, which is made once, since most of a test's time is spent compiling."""
    made = {}

    def opened(device, kind="fixed"):
        key = device, kind, os.environ.get("ANYGPU_CHECK_MEMORY")  # Some tests turn the guard bytes off.
        if key not in made:
            model = write_folder(folder := tmp_path_factory.mktemp(kind), kind)
            made[key] = model, anygpu.Generator(folder, device, max_length=16, fallback=False)
        made[key][1].reset()
        return made[key]

    return opened


def watch_steps(generator, monkeypatch, fail_at=None):
    """Gives the list of each step's number of tokens. Step `fail_at` runs, but is interrupted before it returns."""
    steps, watched = [], generator._cache
    step, run = watched._step, watched._run

    def counted(sequence):
        steps.append(len(sequence) - len(watched._contents.tokens))
        return step(sequence)

    def interrupted(feeds):
        results = run(feeds)
        if len(steps) == fail_at:
            raise KeyboardInterrupt
        return results

    monkeypatch.setattr(watched, "_step", counted)
    monkeypatch.setattr(watched, "_run", interrupted)
    return steps


@each_kind
def test_feeding_in_parts_gives_the_logits_of_the_whole(opened, device, kind, monkeypatch):
    model, generator = opened(device, kind)
    monkeypatch.setattr(cache, "CHUNK", 4)
    steps = watch_steps(generator, monkeypatch)
    for start, end in [(0, 3), (3, 4), (4, 5), (5, 15), (15, 16)]:
        assert_same([generator.feed(TOKENS[start:end])], [expected_logits(model, TOKENS[:end])])
    assert steps == [3, 1, 1, 4, 4, 2, 1]
    generator.reset()
    assert_same([generator.feed(TOKENS[7:9])], [expected_logits(model, TOKENS[7:9])])


@each_kind
@pytest.mark.parametrize("fail_at", [1, 3])
def test_an_interrupted_feed_leaves_the_sequence_as_it_was(opened, device, kind, fail_at, monkeypatch):
    model, generator = opened(device, kind)
    generator.feed(TOKENS[:3])
    monkeypatch.setattr(cache, "CHUNK", 4)
    watch_steps(generator, monkeypatch, fail_at)
    with pytest.raises(KeyboardInterrupt):
        generator.feed(TOKENS[20:30])
    assert_same([generator.feed(TOKENS[3:5])], [expected_logits(model, TOKENS[:5])])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, VOCABULARY], "token id 260 is out of range"),
        ([-1], "token id -1 is out of range"),
        ([2**70], "flat list of integers"),
        ([1.0], "flat list of integers"),
        ([[1], [2, 3]], "flat list of integers"),
        ("text", "flat list of integers"),
        ([], "at least one token"),
        ([1] * 14, "17 tokens, but max_length is 16"),
    ],
)
def test_bad_tokens_are_refused_and_change_nothing(opened, device, tokens, message):
    model, generator = opened(device)
    generator.feed(TOKENS[:3])
    for call in (generator.feed, generator.generate):
        with pytest.raises(anygpu.Error, match=message):
            call(tokens)
    assert_same([generator.feed(TOKENS[3:4])], [expected_logits(model, TOKENS[:4])])


@each_kind
def test_generated_tokens_are_greedy_and_join_the_sequence(opened, device, kind):
    model, generator = opened(device, kind)
    new = list(generator.generate(TOKENS[:3], max_new_tokens=5))
    assert new == expected_tokens(model, TOKENS[:3], 5)
    assert_same([generator.feed([7])], [expected_logits(model, [*TOKENS[:3], *new, 7])])


def test_generating_past_max_length_fails_and_is_undone(opened, device):
    model, generator = opened(device)
    generator.feed(TOKENS[:12])
    with pytest.raises(anygpu.Error, match="max_length is 16"):
        list(generator.generate([5], max_new_tokens=4))
    assert list(generator.generate([6], max_new_tokens=None)) == expected_tokens(model, [*TOKENS[:12], 6], 3)


def test_generation_stops_at_an_end_token(device, tmp_path):
    greedy = expected_tokens(write_folder(tmp_path), TOKENS[:3], 3)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, greedy[2]]}))
    assert list(anygpu.Generator(tmp_path, device, 16, fallback=False).generate(TOKENS[:3])) == greedy[:2]


def test_a_seed_repeats_a_sample(opened, device):
    _, generator = opened(device)
    samples = []
    for seed in (1, 1, 2):
        generator.reset()
        samples.append(list(generator.generate([1, 2], 6, temperature=1.5, top_k=50, top_p=0.95, seed=seed)))
    assert samples[0] == samples[1] != samples[2]


@pytest.mark.parametrize(("kind", "second_prompt"), [("fixed", 6), ("growing", 6), ("recurrent", 7)])
def test_a_later_turn_reuses_the_cache(opened, device, kind, second_prompt, monkeypatch):
    """The reply comes back in other words, so the cache must go back to where it began."""
    model, generator = opened(device, kind)
    tokenizer, messages = byte_tokenizer(), [{"role": "user", "content": "Hi"}]
    reply = expected_tokens(model, tokenizer.encode("<s>Hi</s><s>").ids, 3, [END])
    assert "".join(generator.chat(messages, max_new_tokens=3)) == tokenizer.decode(reply)
    steps = watch_steps(generator, monkeypatch)
    messages += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    reply = expected_tokens(model, tokenizer.encode("<s>Hi</s><s>a</s><s>b</s><s>").ids, 1, [END])
    assert "".join(generator.chat(messages, max_new_tokens=1)) == tokenizer.decode(reply)
    assert sum(steps) == second_prompt


def test_max_length_keeps_within_the_model(device, tmp_path):
    write_folder(tmp_path)
    assert anygpu.Generator(tmp_path, device).max_length == POSITIONS
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 20}))
    assert anygpu.Generator(tmp_path, device).max_length == 20
    with pytest.raises(anygpu.Error, match="max_length must be a whole number, 1 or more"):
        anygpu.Generator(tmp_path, device, max_length=0)


def test_a_model_that_is_no_decoder_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(single("Relu", normal(2))[0], path)
    with pytest.raises(anygpu.Error, match=r"not a decoder.*no input 'input_ids'"):
        anygpu.Generator(path)
    model = write_folder(tmp_path)
    del model.graph.output[2]
    onnx.save(model, path)
    with pytest.raises(anygpu.Error, match=r"not a decoder.*'past_key_values\.0\.value'"):
        anygpu.Generator(path)


@each_kind
def test_later_tokens_cost_one_submit_and_no_planning(opened, device, kind, monkeypatch, unguarded_memory):
    _, generator = opened(device, kind)
    list(generator.generate(TOKENS[:2], max_new_tokens=6))
    generator.feed([1])  # It takes the last generated token along.
    plans, calls, gpu = len(plans_of(generator.session)), [], generator.session._engine.device
    submit = gpu.submit
    monkeypatch.setattr(gpu, "submit", lambda *arguments: calls.append("submit") or submit(*arguments))
    for token in TOKENS[:7]:
        generator.feed([token])
    assert len(plans_of(generator.session)) == plans
    assert calls.count("submit") == 7


@pytest.mark.parametrize("kind", ["fixed", "growing"])
def test_later_tokens_update_the_cache_in_place_and_record_nothing(opened, device, kind, monkeypatch, unguarded_memory):
    _, generator = opened(device, kind)
    generator.feed(TOKENS[:3])
    before = [tensor._allocation for tensor in generator._cache._contents.tensors.values()]
    generator.feed([1])
    for name in ("record", "allocate"):
        monkeypatch.setattr(generator.session._engine.device, name, lambda *_: pytest.fail("it was not replayed"))
    for token in TOKENS[:7]:
        generator.feed([token])
    assert [tensor._allocation for tensor in generator._cache._contents.tensors.values()] == before
    assert (generator._cache._replay is not None) == (kind == "fixed")


def test_without_a_device_it_runs_on_onnxruntime(tmp_path, monkeypatch):
    def no_device(_):
        raise NoDevice("there is none")

    model = write_folder(tmp_path, "recurrent")
    monkeypatch.delenv("ANYGPU_DEVICE", raising=False)
    monkeypatch.setattr("anygpu.session.open_device", no_device)
    with pytest.warns(UserWarning, match="running on the CPU"):
        generator = anygpu.Generator(tmp_path, "gpu")
    assert list(generator.generate(TOKENS[:3], max_new_tokens=4)) == expected_tokens(model, TOKENS[:3], 4)


def test_a_cache_stays_in_place_in_a_model_with_a_branch(device, tmp_path):
    """Phi-4 chooses its rotary tables by the sequence's length."""
    model = write_folder(tmp_path)
    attention = next(each for each in model.graph.node if each.op_type == "GroupQueryAttention")
    attention.input[7] = "chosen"
    branches = {
        f"{name}_branch": helper.make_graph([node(op_type, "cos", name)], name, [], [onnx.ValueInfoProto(name=name)])
        for name, op_type in [("then", "Neg"), ("else", "Identity")]
    }
    position = list(model.graph.node).index(attention)
    model.graph.node.insert(position, node("If", "is_long", "chosen", **branches))
    model.graph.node.insert(position, node("Greater", "total64 second", "is_long"))
    onnx.save(model, tmp_path / "model.onnx")
    generator = anygpu.Generator(tmp_path, device, 16, fallback=False)
    generator.feed(TOKENS[:2])
    before = [each._allocation for each in generator._cache._contents.tensors.values()]
    assert_same([generator.feed(TOKENS[2:4])], [expected_logits(model, TOKENS[:4])])
    assert [each._allocation for each in generator._cache._contents.tensors.values()] == before
