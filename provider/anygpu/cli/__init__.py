"""The `anygpu` command."""

# Importing the commands registers them.
from . import chatting, commands, doctor, executing, looking, precompile  # noqa: F401
from .app import main

__all__ = ["main"]
