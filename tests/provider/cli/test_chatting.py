import io
import re

import pytest
from tiny_decoders import END, byte_tokenizer, expected_tokens, write_folder

import anygpu
from anygpu.cli import main
from anygpu.cli.chatting import _without_controls


def chat(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["chat", *map(str, arguments)])
    return ended.value.code, *capsys.readouterr()


def test_a_prompt_gets_one_reply_and_its_speed(capsys, tmp_path):
    model, tokenizer = write_folder(tmp_path), byte_tokenizer()
    reply = expected_tokens(model, tokenizer.encode("<s>Be</s><s>Hi</s><s>").ids, 3, [END])
    status, out, err = chat(capsys, tmp_path, "Hi", "--system", "Be", "--max-new-tokens", 3, "--no-fallback")
    assert (status, out) == (0, _without_controls(tokenizer.decode(reply)) + "\n")
    assert re.search(r"^3 tokens, .* [\d.]+ tokens/s$", err, re.MULTILINE)


def test_ctrl_c_stops_the_reply_and_not_the_chat(capsys, tmp_path, monkeypatch):
    conversations = []

    def reply(self, messages, **_):
        conversations.append([each["content"] for each in messages])
        yield "so\x1b[2J\n"
        if len(messages) == 1:
            raise KeyboardInterrupt
        yield "on"

    write_folder(tmp_path)
    monkeypatch.setattr(anygpu.Generator, "chat", reply)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    status, out, err = chat(capsys, tmp_path)
    assert (status, out, err.count("stopped")) == (0, "so\\x1b[2J\n\nso\\x1b[2J\non\n", 1)
    assert conversations == [["one"], ["one", "so\x1b[2J\n", "two"]]


def test_a_prompt_that_is_too_long_is_bad_input(capsys, tmp_path):
    write_folder(tmp_path)
    status, out, err = chat(capsys, tmp_path, "Hello", "--max-length", 4)
    assert (status, out) == (2, "")
    assert err.endswith("error: the sequence would have 8 tokens, but max_length is 4\n")
