"""Text for people. Names come from models and files, so they are never markup or terminal codes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from anygpu.device.interface import DeviceInfo

UNLIMITED_WIDTH = 10_000
KERNEL_AND_NODES = "kernel, and its nodes"
WIDEST = {KERNEL_AND_NODES: 120}  # Long lists wrap, even in a pipe.
STYLES = {"ok": "green", "DIFFERS": "bold red"}


def printable(text: Any) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def line(text: Any, style: str = "") -> Text:
    return Text(printable(text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """A heading that starts with ">" marks a column of numbers. A pair in a cell is a line and its details."""
    columns = [
        Column(h.lstrip(">"), justify="right" if h[:1] == ">" else "left", overflow="fold", max_width=WIDEST.get(h))
        for h in headings
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(content: Any) -> Text:
    if isinstance(content, tuple):
        return Text.assemble(line(content[0]), "\n", line(content[1], "dim"))
    return line(content, STYLES.get(str(content), ""))


def plain(*parts: RenderableType) -> str:
    """Rules are drawn in characters that stdout can encode."""
    console = Console(width=UNLIMITED_WIDTH, color_system=None, force_terminal=False, force_jupyter=False)
    with console.capture() as captured:
        console.print(Group(*parts))
    return "\n".join(each.rstrip() for each in captured.get().splitlines())


def device_text(device: DeviceInfo, precision: str) -> str:
    warning = "" if device.is_gpu else " (a software driver, not a GPU)"
    return f"Device: {device.id}, {device.name}{warning}; precision {precision}"


def device_data(device: DeviceInfo) -> dict[str, Any]:
    return asdict(device) | {"is_gpu": device.is_gpu}


def shape_text(shape: Iterable[Any]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * factor:.{2 if seconds * factor < 10 else 1}f} {unit}"


def some(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
