"""Pictures for the pages: inline SVG, and heat maps as PNG data."""

from __future__ import annotations

import base64
import html
import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.tools.comparison.report import NodeError
from anygpu.tools.profiling import ProfileRow
from anygpu.tools.text import duration, printable

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 1000, 280, 70, 985, 28, 240
LARGEST_SIDE = 512
# Colours for errors of 1/1000 of the tolerance, the tolerance itself, just above it, and 100 times it.
RAMP = {-3: (244, 247, 250), 0: (110, 155, 205), 1e-9: (250, 170, 60), 2: (170, 20, 30)}


def escape(text: Any) -> str:
    return html.escape(printable(text))


def _chart(label: str, ticks: dict[str, float], count: int, across: str, marks: Sequence[str]) -> str:
    grid = [
        f'<path class="grid" d="M{LEFT} {y:.1f}H{RIGHT}"/>'
        f'<text class="end" x="{LEFT - 8}" y="{y + 4:.1f}">{text}</text>'
        for text, y in ticks.items()
    ]
    step = next(size for power in range(9) for size in (10**power, 2 * 10**power, 5 * 10**power) if count <= 10 * size)
    axis = [f'<text class="middle" x="{_x(n, count):.1f}" y="{BOTTOM + 18}">{n}</text>' for n in range(0, count, step)]
    title = f'<text class="middle" x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}">{across}</text>'
    content = "".join([*grid, *axis, title, *marks])
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{content}</svg>'


def _x(position: float, count: int) -> float:
    return LEFT + (RIGHT - LEFT) * (position + 0.5) / count


def error_chart(nodes: Sequence[NodeError], tolerance: float, culprit: str | None) -> str:
    """A logarithmic scale, with exact results on its floor and infinite errors on its ceiling."""
    finite = [e for node in nodes for e in (node.error, node.own_error, tolerance) if e and math.isfinite(e)] or [1e-7]
    high = math.ceil(math.log10(min(max(finite), 1e4))) + 1
    low = min(math.floor(math.log10(max(min(finite), 1e-17))) - 1, high - 3)

    def y(error: float) -> float:
        power = min(max(math.log10(error), low), high) if error else low
        return BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low)

    ticks = {"exact": y(0), "∞": y(math.inf)} | {f"1e{power}": y(10.0**power) for power in range(low + 1, high)}
    marks = [
        f'<path class="limit" d="M{LEFT} {y(tolerance):.1f}H{RIGHT}"/>'
        f'<text class="end" x="{RIGHT}" y="{y(tolerance) - 5:.1f}">tolerance</text>'
    ]
    radius = 3.5 if len(nodes) < 200 else 2.2
    for position, node in enumerate(nodes):
        x = _x(position, len(nodes))
        if node.name == culprit:
            side = "end" if x > WIDTH / 2 else ""
            marks.append(f'<path class="culprit" d="M{x:.1f} {TOP - 8}V{BOTTOM}"/>')
            marks.append(f'<text class="bad {side}" x="{x:.1f}" y="{TOP - 13}">{escape(node.name[-70:])}</text>')
        for kind, error, size in (("total", node.error, radius), ("own", node.own_error, radius * 0.6)):
            if error is not None:
                tip = f"<title>{escape(node.operator)} {escape(node.name)}: {kind} error {error:.1e}</title>"
                marks.append(f'<circle class="{kind}" cx="{x:.1f}" cy="{y(error):.1f}" r="{size:.1f}">{tip}</circle>')
    return _chart("The error at each node", ticks, len(nodes), "nodes, in the order of the graph", marks)


def time_chart(steps: Sequence[ProfileRow]) -> str:
    longest = max((step.seconds for step in steps), default=0) or 1e-6
    unit = 10 ** math.floor(math.log10(longest))
    spacing = next(unit * each for each in (0.2, 0.5, 1, 2) if longest <= 5 * unit * each)
    count = math.ceil(longest / spacing)
    ticks = {duration(n * spacing) if n else "0": BOTTOM - (BOTTOM - TOP) * n / count for n in range(count + 1)}
    marks, width = [], min(0.8 * (RIGHT - LEFT) / max(len(steps), 1), 60)
    for position, step in enumerate(steps):
        height, x = (BOTTOM - TOP) * step.seconds / (count * spacing), _x(position, len(steps)) - width / 2
        kind = "cpu" if not step.kernel else "total" if step.flops else "own"
        tip = f"#{step.number} {step.name}, {duration(step.seconds)}: {', '.join(node.name for node in step.nodes)}"
        place = f'x="{x:.1f}" y="{BOTTOM - height:.1f}" width="{width:.2f}" height="{height:.1f}"'
        marks.append(f'<rect class="{kind}" {place}><title>{escape(tip)}</title></rect>')
    return _chart("The time of each kernel", ticks, len(steps), "kernels, in the order that they run", marks)


def heat_map(errors: np.ndarray, tolerance: float) -> str:
    """A data URL. A large map shrinks by taking maxima, so that one wrong element stays visible."""
    for axis, size in enumerate(errors.shape):
        errors = np.maximum.reduceat(errors, np.arange(0, size, -(-size // LARGEST_SIDE)), axis)
    with np.errstate(divide="ignore", over="ignore"):
        powers = np.log10(errors.astype(np.float64) / (tolerance or 1e-30))
    pixels = np.stack([np.interp(powers, list(RAMP), channel) for channel in zip(*RAMP.values())], -1).astype(np.uint8)

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", *errors.shape[::-1], 8, 2, 0, 0, 0)  # Eight bits each of red, green and blue.
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    image = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"
