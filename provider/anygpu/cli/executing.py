"""`anygpu exec`: an unchanged program, with the provider installed in it and in its Python children."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from anygpu.plugin.installing import checked_options
from anygpu.plugin.startup import sitecustomize
from anygpu_graph.errors import Error

from .app import app


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    command: Annotated[list[str], Argument(metavar="-- COMMAND ...", help="Such as: python app.py")],
    device: Annotated[str, Option(metavar="ID", help="gpu, auto, vulkan, opencl, or an id.")] = "gpu",
    precision: Annotated[Literal["fp32", "fp16"], Option(help="fp16: half storage and products.")] = "fp32",
    no_fallback: Annotated[bool, Option("--no-fallback", help="Fail if a node would run on the CPU.")] = False,
    memory_limit: Annotated[int | None, Option(metavar="BYTES", help="Device memory for each session.")] = None,
) -> None:
    """Run a program with anygpu first in all its onnxruntime sessions."""
    options = checked_options(device=device, precision=precision, fallback=not no_fallback, memory_limit=memory_limit)
    search_path = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
    added = {sitecustomize.OPTIONS: json.dumps(options), "PYTHONPATH": os.pathsep.join(filter(None, search_path))}
    if (program := shutil.which(command[0])) is None:
        raise Error(f"cannot run {command[0]!r}: there is no such program (for a script, put python before it)")
    if sys.platform == "win32":  # Its exec would return to the shell while the program still runs.
        signal.signal(signal.SIGINT, lambda *_: None)  # The program gets Ctrl-C too, and decides.
        raise Exit(subprocess.call([program, *command[1:]], env=os.environ | added))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execve(program, command, os.environ | added)
