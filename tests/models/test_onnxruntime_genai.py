"""onnxruntime-genai on the plugin. Its models need torch, so these run with ANYGPU_TEST_ALL=1."""

import os

import pytest
from built_decoders import built
from conftest import DEVICES
from traffic import Traffic

import anygpu

pytestmark = [
    pytest.mark.skipif(os.environ.get("ANYGPU_TEST_ALL") != "1", reason="slow: set ANYGPU_TEST_ALL=1"),
    pytest.mark.usefixtures("unguarded_memory"),
]


@pytest.fixture(scope="module")
def genai():
    import onnxruntime_genai

    onnxruntime_genai.disable_telemetry_events()
    onnxruntime_genai.register_execution_provider_library(anygpu.get_ep_name(), anygpu.get_library_path())
    return onnxruntime_genai


def started(genai, folder, **options):
    """A generator that has read a prompt: on the plugin with these options, or with none on the CPU."""
    config = genai.Config(str(folder))
    config.clear_providers()
    if options:
        config.append_provider(anygpu.get_ep_name())
    for name, value in options.items():
        config.set_provider_option(anygpu.get_ep_name(), name, value)
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=128, min_length=128, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens([5, 60, 7, 80, 9, 100])
    return generator


def advance(generator, count):
    for _ in range(count):
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


@pytest.mark.parametrize(("name", "keep_cache"), [("llama-cpu", "0"), ("llama-cpu", "1"), ("lfm2-cpu", "1")])
def test_it_gives_the_same_tokens_and_moves_only_what_it_must(genai, name, keep_cache, monkeypatch):
    ours = started(genai, built(name), device=DEVICES[0], fallback="0", keep_cache=keep_cache)
    advance(ours, 19)
    traffic = Traffic(DEVICES[0], monkeypatch)
    assert advance(ours, 1) == advance(started(genai, built(name)), 20)
    row, rest = 2 * 2 * 32 * 4, 4096  # A token in all the caches; and room for the logits, or the other inputs.
    assert 0 < traffic.up <= (24 * row if keep_cache == "0" else 0) + rest
    assert 0 < traffic.down <= row + rest
    assert traffic.submits <= 3
