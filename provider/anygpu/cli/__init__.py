"""The `anygpu` command."""

from . import chatting, commands, executing, looking, precompile  # noqa: F401  (importing the commands registers them)
from .app import main

__all__ = ["main"]
