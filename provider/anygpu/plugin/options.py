"""A session's options, from the strings that onnxruntime passes on."""

from __future__ import annotations

import ast

from anygpu.executable.options import Options
from anygpu_graph.errors import Error

from . import NAME

PREFIX = f"ep.{NAME.lower()}."
KNOWN = ("device", "device_id", "fallback", "keep_cache", "keep_fp32", "memory_limit", "precision", "tune")
FLAGS = {"1": True, "true": True, "0": False, "false": False}


def read_options(config: dict[str, str]) -> tuple[str | None, Options]:
    """Return the device's name, if one is given, and the other options."""
    given = {key.removeprefix(PREFIX): value for key, value in config.items() if key.startswith(PREFIX)}
    if unknown := sorted(given.keys() - KNOWN):
        raise Error(f"there is no option {unknown[0]!r}: the options are {', '.join(KNOWN)}")
    fallback = read_flag(config, "fallback", "1") and config.get("session.disable_cpu_ep_fallback") != "1"
    keep_fp32, memory_limit = _names(given.get("keep_fp32", "")), _bytes(given.get("memory_limit", "None"))
    options = Options(given.get("precision", "fp32"), fallback, read_flag(config, "tune"), keep_fp32, memory_limit)
    return given.get("device"), options


def read_flag(config: dict[str, str], name: str, default: str = "0") -> bool:
    if (value := config.get(PREFIX + name, default)).lower() not in FLAGS:
        raise Error(f"{name} must be True or False, not {value!r}")
    return FLAGS[value.lower()]


def _bytes(value: str) -> int | None:
    if value == "None":
        return None
    if not value.isdecimal():
        raise Error(f"memory_limit must be a positive number of bytes, not {value!r}")
    return int(value)


def _names(value: str) -> frozenset[str]:
    """Names with commas between them, or what onnxruntime's `str` made of a list."""
    if not value.startswith(("[", "(", "{")):
        return frozenset(name.strip() for name in value.split(",") if name.strip())
    try:
        return frozenset(map(str, ast.literal_eval(value)))
    except (ValueError, SyntaxError, TypeError):
        raise Error(f"keep_fp32 must be a list of node names, not {value!r}") from None
