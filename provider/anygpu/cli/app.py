"""Building commands from functions, and turning errors into one line and an exit status."""

from __future__ import annotations

import inspect
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import typer

from anygpu.tools.text import printable
from anygpu_graph.errors import Error

from .job import Job, warn

DIFFERS, BAD_INPUT, CRASHED = 1, 2, 3
QUIET = logging.NullHandler()

app = typer.Typer(
    help="Run ONNX models on any GPU. Try: anygpu compare warp",
    epilog="Exit status: 0 fine, 1 results differ, 2 bad input or no device.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def command(function: Callable[..., None]) -> None:
    """Add a command that takes a Job's arguments, and then the function's own."""
    shared = inspect.signature(Job, eval_str=True).parameters
    _, *own = inspect.signature(function, eval_str=True).parameters.values()

    def call(**arguments: Any) -> None:
        function(Job(**{name: arguments.pop(name) for name in shared}), **arguments)

    call.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in (*shared.values(), *own)}
    app.command(function.__name__, help=function.__doc__)(call)


def main(arguments: Sequence[str] | None = None) -> None:
    logging.getLogger("anygpu").addHandler(QUIET)  # Each command says itself if the device is a software driver.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's names may be beyond its encoding.
    with warnings.catch_warnings():
        warnings.showwarning = warn
        try:
            app(arguments, prog_name="anygpu")
        except (Error, MemoryError, OSError) as error:
            print(f"error: {printable(error) or 'there is too little memory'}", file=sys.stderr)
            sys.exit(BAD_INPUT)
        except Exception:  # Python's own status would read as "results differ".
            traceback.print_exc()
            sys.exit(CRASHED)
