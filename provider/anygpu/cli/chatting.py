"""The `anygpu chat` command."""

from __future__ import annotations

import contextlib
import statistics
import sys
import unicodedata
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from typer import Argument, Option

from anygpu.generation.generator import Generator
from anygpu.tools.text import device_text, duration, printable
from anygpu_graph.errors import Error

from .app import app


@app.command()
def chat(
    model: Annotated[str, Argument(help="A folder, a name on the Hugging Face hub, or an .onnx file.")],
    prompt: Annotated[str | None, Argument(help="Reply to this, and exit. Without it, each line is a turn.")] = None,
    device: Annotated[str, Option(metavar="ID", help="auto, gpu, vulkan, opencl, or an id such as vulkan:1.")] = "auto",
    precision: Annotated[Literal["fp32", "fp16"], Option(help="fp16: half storage and products.")] = "fp32",
    no_fallback: Annotated[bool, Option("--no-fallback", help="Fail if a node would run on the CPU.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_length: Annotated[int, Option(metavar="N", help="The most tokens in the whole conversation.")] = 4096,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="The most tokens in a reply.")] = None,
    temperature: Annotated[float, Option(metavar="X", help="0 always takes the likeliest token.")] = 0,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample from the N likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(metavar="X", help="Sample from the likeliest that add up to X.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
) -> None:
    """Chat with a language model. Ctrl-C stops a reply, and Ctrl-D ends the chat."""
    generator = Generator(model, device, max_length, precision=precision, fallback=not no_fallback)
    options = dict(max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)  # noqa: C408
    info = generator.session.device
    _note(device_text(info, precision) if info else "Device: none, so it runs on the CPU")
    history = [{"role": "system", "content": system}] if system else []
    is_interactive = prompt is None and sys.stdin.isatty()
    for text in _turns(is_interactive) if prompt is None else [prompt]:
        messages = [*history, {"role": "user", "content": text}]
        try:
            history = [*messages, {"role": "assistant", "content": _reply(generator, messages, options)}]
        except Error as error:
            if not (is_interactive and history):
                raise
            _note(f"error: {error}")


def _turns(is_interactive: bool) -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if text := input("> " if is_interactive else "").strip():
                yield text
    if is_interactive:
        print()


def _reply(generator: Generator, messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    """Print the reply as it comes, and then its speed."""
    pieces, ending = [], ""
    try:
        for piece in generator.chat(messages, **options):
            pieces.append(piece)
            print(_without_controls(piece), end="", flush=True)
    except KeyboardInterrupt:
        ending = "; stopped"
    finally:
        if pieces or ending:
            print(flush=True)
    if len(generator._sequence) == generator.max_length:
        ending = f"; the conversation has reached --max-length {generator.max_length}"
    _note(_speed(generator._step_seconds if pieces else []) + ending)
    return "".join(pieces)


def _speed(seconds: list[float]) -> str:
    """The rate is the median token's, since the first ones wait for the prompt and for kernels to compile."""
    if not seconds:
        return "0 tokens"
    rate = 1 / statistics.median_low(seconds[1:] or seconds)
    count = "1 token" if len(seconds) == 1 else f"{len(seconds)} tokens"
    return f"{count}, the first after {duration(seconds[0])}, {rate:.1f} tokens/s"


def _without_controls(text: str) -> str:
    """A model's text must not steer the terminal."""
    return "".join(printable(c) if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
