"""The pages that --html writes. Each is one file, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

import numpy as np

from anygpu.tools.comparison.report import Output, Report
from anygpu.tools.comparison.tolerances import Tolerance, element_errors
from anygpu.tools.profiling import Profile
from anygpu.tools.text import STYLES, device_text

from .charts import error_chart, escape, heat_map, time_chart

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
MOST_MAPS, MOST_NODES, SMALLEST_SIDE = 6, 12, 4


def _page(title: str, *parts: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{style}</style></head>\n'
        f"<body><h1>{escape(title)}</h1>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def _paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def row(tag: str, cells: Sequence[Any]) -> str:
        kinds = [
            cell if cell in STYLES else "number" * heading.startswith(">") for heading, cell in zip(headings, cells)
        ]
        return "<tr>" + "".join(f'<{tag} class="{k}">{escape(cell)}</{tag}>' for k, cell in zip(kinds, cells)) + "</tr>"

    head = row("th", [each.lstrip(">") for each in headings])
    return f"<table>{head}{''.join(row('td', each) for each in rows)}</table>"


def _legend(**entries: str) -> str:
    return '<p class="legend">' + "".join(f'<i class="{kind}"></i>{text}' for kind, text in entries.items()) + "</p>"


def comparison_page(model: str, report: Report) -> str:
    parts = [
        f'<p class="verdict {"ok" if report.ok else "DIFFERS"}">{escape(report.verdict)}</p>',
        _paragraphs([device_text(report.device, report.precision), *report.findings()]),
        _table(*report.rows()),
    ]
    if nodes := report.node_errors:
        tolerance, first = max(output.tolerance for output in report.outputs), report.first_difference
        worst = sorted((node for node in nodes if node.own_error), key=lambda node: -(node.own_error or 0))[:MOST_NODES]
        parts += [
            "<h2>Error along the graph</h2>",
            "<p>From a second run, in which every node's result is an output.</p>",
            _legend(total="error so far", own="made by the node itself"),
            error_chart(nodes, tolerance, first.name if first else None),
            "<h2>Nodes that make the largest errors</h2>",
            _table(
                ["node", "operator", ">made here", ">so far"],
                [[node.name, node.operator, f"{node.own_error or 0:.1e}", f"{node.error:.1e}"] for node in worst],
            ),
        ]
    images = [output for output in sorted(report.outputs, key=lambda each: each.ok) if _is_image(report, output)]
    if images:
        parts += [
            "<h2>Where the outputs differ</h2>",
            _legend(within="within the tolerance (darker is nearer to it)", beyond="beyond it (up to 100 times)"),
            f'<div class="maps">{"".join(_figure(report, output) for output in images[:MOST_MAPS])}</div>',
        ]
    return _page(f"anygpu compare {model}", *parts)


def _axes(shape: Sequence[int]) -> tuple[int, int]:
    """The last two axes, unless the last holds a few colours."""
    rank = len(shape)
    return (rank - 3, rank - 2) if rank > 2 and shape[-1] <= 4 < shape[-3] else (rank - 2, rank - 1)


def _is_image(report: Report, output: Output) -> bool:
    shape = output.shape
    is_plane = len(shape) > 1 and 0 not in shape and min(shape[axis] for axis in _axes(shape)) >= SMALLEST_SIDE
    return is_plane and list(np.shape(report.expected[output.name])) == shape


def _figure(report: Report, output: Output) -> str:
    tolerance, axes = Tolerance(output.tolerance, output.basis), _axes(output.shape)
    errors = element_errors(report.found[output.name], report.expected[output.name], tolerance)
    plane = errors.max(tuple(axis for axis in range(errors.ndim) if axis not in axes))
    ratio = np.clip(plane.shape[1] / plane.shape[0], 0.75, 4)
    return (
        f'<figure><img alt="Errors of {escape(output.name)}" style="aspect-ratio:{ratio:.3f}" '
        f'src="{heat_map(plane, output.tolerance)}"><figcaption><b>{escape(output.name)}</b>: axis {axes[0]} down '
        f"({plane.shape[0]}), axis {axes[1]} across ({plane.shape[1]}), the worst over the others</figcaption></figure>"
    )


def profile_page(
    model: str, notes: Sequence[str], profile: Profile, headings: Sequence[str], rows: Sequence[Sequence[Any]]
) -> str:
    return _page(
        f"anygpu profile {model}",
        _paragraphs(notes),
        "<h2>Time per kernel</h2>",
        _legend(total="matrix products", own="other kernels", cpu="on the CPU"),
        time_chart(profile.steps),
        "<h2>Slowest first</h2>",
        _table(headings, rows),
    )
