import json
import sys

import huggingface_hub
import pytest
from tiny_decoders import byte_tokenizer, write_folder

import anygpu
from anygpu.generation.files import locate
from anygpu.generation.text import ChatFormat

HI = [{"role": "user", "content": "Hi"}]
GENAI = json.dumps({"model": {"decoder": {"filename": "decoder.onnx"}}})


def lay_out(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(GENAI)


@pytest.mark.parametrize(
    "names",
    [
        ["decoder.onnx", "model.onnx", "genai_config.json"],
        ["decoder_model_merged.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"],
        ["onnx/model.onnx", "onnx/model_fp16.onnx", "onnx/model_bnb4.onnx"],
        ["gpu/int4/phi.onnx", "gpu/int4/phi.onnx.data"],
    ],
)
def test_the_decoder_is_found_in_each_layout(tmp_path, names):
    lay_out(tmp_path, names)
    assert locate(tmp_path).graph == tmp_path / names[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model.safetensors"], "has no .onnx file; make one with"),
        (["cpu/a.onnx", "gpu/a.onnx"], "several models.*'cpu/a.onnx', 'gpu/a.onnx'"),
        (["model.onnx", "genai_config.json"], "lacks 'decoder.onnx'"),
    ],
)
def test_a_folder_without_one_decoder_is_refused(tmp_path, names, message):
    lay_out(tmp_path, names)
    with pytest.raises(anygpu.Error, match=message):
        locate(tmp_path)


@pytest.mark.parametrize("name", ["absent", "absent/model.onnx", "./absent/folder"])
def test_a_missing_path_is_not_taken_for_a_hub_name(name):
    with pytest.raises(anygpu.Error, match="there is no file or folder"):
        locate(name)


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("owner/name", ["onnx/model.onnx", "onnx/model.onnx_data", "onnx/model.onnx_data_1"]),
        ("owner/name/onnx/model_q4.onnx", ["onnx/model_q4.onnx"]),
        ("owner/name/gpu", ["gpu/decoder.onnx", "gpu/decoder.onnx.data", "gpu/genai_config.json"]),
    ],
)
def test_only_one_variant_is_fetched_from_the_hub(tmp_path, monkeypatch, source, wanted):
    names = ["model.safetensors", "onnx/model.onnx", "onnx/model.onnx_data", "onnx/model.onnx_data_1"]
    names += ["onnx/model_q4.onnx", "gpu/decoder.onnx", "gpu/decoder.onnx.data", "gpu/genai_config.json"]
    lay_out(tmp_path, names)
    fetched = set()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: fetched.add(name) or tmp_path / name)
    assert locate(source).graph == tmp_path / wanted[0]
    assert sorted(fetched) == wanted


def rendered(folder, template, messages=HI):
    write_folder(folder, graph="onnx/model.onnx", template=template)
    return byte_tokenizer().decode(ChatFormat(locate(folder)).encode(messages), skip_special_tokens=False)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% for m in messages %}\n  {% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}", "Hi"),
        ("{{ {'é': '<'} | tojson }}{{ eos_token }}{{ strftime_now('%%') }}", '{"é": "<"}</s>%'),
        ([{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}], "yes"),
        (None, "Hi"),
    ],
)
def test_templates_render_as_in_transformers(tmp_path, template, text):
    assert rendered(tmp_path, template) == text


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", HI, "SecurityError"),
        ("{{ messages.append(1) }}", HI, "SecurityError"),
        ("{{ raise_exception('roles must alternate') }}", HI, "refuses these messages: 'roles must alternate'"),
        ("{% if %}", HI, "template is malformed"),
        ("fine", "Hi", "must be a list such as"),
        ("fine", [{"content": "Hi"}], "must be a list such as"),
    ],
)
def test_bad_templates_and_messages_are_errors(tmp_path, template, messages, message):
    with pytest.raises(anygpu.Error, match=message):
        rendered(tmp_path, template, messages)


def test_a_character_that_spans_tokens_is_streamed_whole(tmp_path):
    write_folder(tmp_path)
    tokens = byte_tokenizer().encode("a€<s>b€").ids
    assert list(ChatFormat(locate(tmp_path)).decode(tokens[:-1])) == ["a", "€", "b", "\ufffd"]


def test_text_needs_a_tokenizer_and_the_extra(tmp_path, monkeypatch):
    write_folder(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(anygpu.Error, match="needs the chat extra"):
        ChatFormat(locate(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(anygpu.Error, match="takes only token ids"):
        ChatFormat(locate(tmp_path))
