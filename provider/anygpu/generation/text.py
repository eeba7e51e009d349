"""Between messages and tokens: a model's chat template and its tokenizer."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from anygpu_graph.errors import Error, reported_as

from .files import NEEDS_EXTRA, ModelFiles

Messages = Sequence[Mapping[str, Any]]
# A model with no template continues the text.
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class ChatFormat:
    def __init__(self, files: ModelFiles) -> None:
        path = files.find("tokenizer.json")
        if path is None:
            raise Error(f"there is no tokenizer.json beside {str(files.graph)!r}, so the model takes only token ids")
        try:
            import jinja2.sandbox
            import tokenizers
        except ImportError:
            raise Error(f"text {NEEDS_EXTRA}") from None
        with reported_as(lambda: f"cannot read {str(path)!r}"):
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._new_stream = tokenizers.decoders.DecodeStream
        config = files.settings("special_tokens_map.json") | files.settings("tokenizer_config.json")
        named = {key: each.get("content") if isinstance(each, dict) else each for key, each in config.items()}
        special = {key: each for key, each in named.items() if key.endswith("_token") and isinstance(each, str)}
        self.end_token: int | None = self._tokenizer.token_to_id(special.get("eos_token", ""))
        # A template is code from the model's publisher. These are the settings and helpers that templates expect.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
        with reported_as(lambda: "the model's chat template is malformed"):
            source = _template_of(files, config)
            self._template = sandbox.from_string(source or PLAIN_TEMPLATE, special | helpers)
        self._is_plain = not source

    def encode(self, messages: Messages, opens_reply: bool = True) -> list[int]:
        is_list = isinstance(messages, Sequence) and all(isinstance(each, Mapping) for each in messages)
        if not (is_list and messages and all("role" in each and "content" in each for each in messages)):
            raise Error("the messages must be a list such as [{'role': 'user', 'content': 'Hi'}]")
        with reported_as(lambda: "the model's chat template cannot take these messages"):
            text = self._template.render(messages=messages, add_generation_prompt=opens_reply)
            return self._tokenizer.encode(text, add_special_tokens=self._is_plain).ids

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield text as soon as it is whole: one character may span several tokens."""
        stream, seen, sent = self._new_stream(skip_special_tokens=True), [], 0
        for token in tokens:
            seen.append(token)
            if piece := stream.step(self._tokenizer, token):
                sent += len(piece)
                yield piece
        if rest := self._tokenizer.decode(seen)[sent:]:
            yield rest


def _template_of(files: ModelFiles, config: dict[str, Any]) -> str:
    if path := files.find("chat_template.jinja"):
        source = path.read_text("utf-8")
    else:
        source = config.get("chat_template") or files.settings("chat_template.json").get("chat_template") or ""
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}["default"]
    # This block only marks the replies for training.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    return re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)


def _refuse(message: str) -> NoReturn:
    raise Error(f"the model's chat template refuses these messages: {message!r}")
