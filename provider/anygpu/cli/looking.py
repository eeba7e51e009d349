"""The commands that look inside a run: inspect and profile."""

from __future__ import annotations

import dataclasses
import json
import warnings
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from rich.console import RenderableType
from rich.filesize import decimal
from typer import Option

from anygpu.device.discovery import find_device, open_device
from anygpu.execute.fallbacks import FallbackWarning
from anygpu.execute.source import Source
from anygpu.session import InferenceSession
from anygpu.tools.comparison.report import placement_text
from anygpu.tools.profiling import Profile, ProfileRow, observe
from anygpu.tools.text import KERNEL_AND_NODES, device_data, device_text, duration, line, plain, shape_text, some, table
from anygpu_graph.errors import Error
from anygpu_graph.importing.loading import load
from anygpu_graph.nodes import name_of

from . import files, pages
from .app import command
from .job import Job

LISTING = "kernels.txt"


class _Dumping(InferenceSession):
    """It compiles afresh, and keeps the text of each stage."""

    def _adapted(self, source: Source) -> Source:
        self.stages = stages = defaultdict[str, list[str]](list)
        return dataclasses.replace(source, dump=lambda stage, text: stages[stage].append(text))


def _observe(
    job: Job, timed_runs: int, kind: type[InferenceSession] = InferenceSession
) -> tuple[InferenceSession, Profile, int]:
    """Also return the number of the model's nodes."""
    with job.running() as feeds, warnings.catch_warnings(action="ignore", category=FallbackWarning):
        job.device = find_device(job.device).id
        session = kind(job.source, **job.options)
        seen = observe(session, feeds, timed_runs)
    order = {name_of(node): number for number, node in enumerate(load(job.source).graph.all_nodes())}
    for step in seen.steps:
        step.nodes = sorted(step.nodes, key=lambda node: order.get(node.name, -1))
    return session, seen, len(order)


def _step_data(step: ProfileRow) -> dict[str, Any]:
    shown = {"number": step.number, "kernel": step.name, "nodes": list(map(asdict, step.nodes))}
    return shown | {"calls": step.calls, "bytes": step.bytes, "flops": step.flops}


def _operators(step: ProfileRow) -> str:
    counts = Counter(node.op_type for node in step.nodes)
    return " ".join(op_type + f"*{count}" * (count > 1) for op_type, count in counts.items())


def _described(step: ProfileRow, most_nodes: int) -> tuple[str, str]:
    calls = f" ({step.calls} calls)" * (step.calls > 1)
    return f"{step.name}: {_operators(step)}{calls}", some([node.name for node in step.nodes], most_nodes)


@command
def inspect(
    job: Job,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Write the kernels, and each stage as text.")] = None,
) -> None:
    """Show a model's inputs, outputs, kernels, CPU nodes and memory."""
    if dump and dump.exists() and (not dump.is_dir() or (any(dump.iterdir()) and not (dump / LISTING).exists())):
        raise Error(f"{str(dump)!r} is a file or holds other files: name a new folder")
    session, seen, node_count = _observe(job, 0, _Dumping if dump else InferenceSession)
    given = {"input": [job.feeds.get(each.name) for each in session.get_inputs()], "output": seen.outputs}
    ends: dict[str, list[dict[str, Any]]] = {
        kind: [
            asdict(argument) | {"actual_shape": list(value.shape) if isinstance(value, np.ndarray) else None}
            for argument, value in zip(arguments, given[kind])
        ]
        for kind, arguments in (("input", session.get_inputs()), ("output", session.get_outputs()))
    }
    rows = [
        [kind, each["name"], each["type"], shape_text(each["shape"]), shape_text(each["actual_shape"] or ())]
        for kind in ends
        for each in ends[kind]
    ]
    steps = [[step.number, _described(step, len(step.nodes))] for step in seen.steps]
    kernels, device = table([">#", KERNEL_AND_NODES], steps), open_device(job.device)
    parts: list[RenderableType] = [
        line(device_text(device.info, job.precision)),
        table(["", "name", "type", "declared shape", "in this run"], rows),
        kernels,
    ]
    if session.cpu_nodes:
        parts.append(
            table(["on the CPU", "operator", "reason"], [[n.name, n.operator, n.reason] for n in session.cpu_nodes])
        )
    launched = [step for step in seen.steps if step.kernel]
    shares = ", ".join(f"{kind.replace('_', ' ')} {decimal(size)}" for kind, size in seen.memory.items())
    parts += [
        line(placement_text(node_count, session.cpu_nodes)),
        line(f"Kernels: {len(launched)}. A node that is in none only makes a view, or is worked out while planning."),
        line(f"Device memory: {decimal(sum(seen.memory.values()))} ({shares})."),
    ]
    if dump and isinstance(session, _Dumping):
        suffix = "spv" if device.info.id.startswith("vulkan") else "cl"
        sources = {f"{s.number:03}_{s.name}.{suffix}": s.kernel.code for s in launched if s.kernel}
        stages = {f"{stage}.ir": "\n\n".join(texts).encode() for stage, texts in session.stages.items()}
        _dump(dump, sources | stages | {LISTING: plain(kernels).encode()})
        parts.append(line(f"Wrote the kernels to {dump}; {LISTING} there lists their nodes."))
    data = {"device": device_data(device.info), "inputs": ends["input"], "outputs": ends["output"]}
    more = {"kernels": list(map(_step_data, launched)), "cpu_nodes": list(map(asdict, session.cpu_nodes))}
    job.show(data | more | {"node_count": node_count, "memory": seen.memory}, *parts)


def _dump(folder: Path, contents: dict[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise Error(f"cannot write to {str(folder)!r}: {error.strerror}") from None


@command
def profile(
    job: Job,
    runs: Annotated[int, Option(min=1, metavar="N", help="Timed runs. Each kernel's median is shown.")] = 5,
    top: Annotated[int, Option(min=1, metavar="N", help="How many of the slowest kernels to list.")] = 25,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a trace for ui.perfetto.dev.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page that plots each kernel's time.")] = None,
) -> None:
    """Time each kernel with the device's own clock."""
    job.will_write(trace, html)
    session, seen, node_count = _observe(job, runs)
    device, total = find_device(job.device), sum(step.seconds for step in seen.steps)
    slowest = sorted(seen.steps, key=lambda step: -step.seconds)
    headings = [">#", ">time", ">share", ">GB/s", ">GFLOP/s"]
    rows = [[*_figures(step, total), _described(step, 1)] for step in slowest[:top]]
    on_cpu = sum(step.seconds for step in seen.steps if not step.kernel)
    heading = device_text(device, job.precision)
    notes = [
        f"Kernels: {sum(bool(step.kernel) for step in seen.steps)}, taking {duration(total - on_cpu)}"
        + f"; nodes on the CPU take {duration(on_cpu)}" * bool(on_cpu)
        + ". Each kernel is timed alone, without transfers; `anygpu bench` times a whole run.",
        placement_text(node_count, session.cpu_nodes),
    ]
    if trace:
        files.write_text(trace, json.dumps(_trace(seen, device.name)))
    if html:
        listing = [*headings, "kernel", "nodes"], [[*_figures(step, total), *_described(step, 6)] for step in slowest]
        files.write_text(html, pages.profile_page(job.model, [heading, *notes], seen, *listing))
    if rest := slowest[top:]:
        notes.insert(0, f"The other {len(rest)} take {duration(sum(step.seconds for step in rest))}; --top lists more.")
    notes += [f"Wrote {path}." for path in (trace, html) if path]
    data = {"device": device_data(device), "seconds": total, "kernels": list(map(_timed_data, seen.steps))}
    data["cpu_nodes"] = list(map(asdict, session.cpu_nodes))
    job.show(data, line(heading), table([*headings, KERNEL_AND_NODES], rows), *map(line, notes))


def _timed_data(step: ProfileRow) -> dict[str, Any]:
    rates = {"gb_per_s": step.rate(step.bytes), "gflop_per_s": step.rate(step.flops)}
    return _step_data(step) | {"seconds": step.seconds} | rates


def _figures(step: ProfileRow, total: float) -> list[Any]:
    rates = [
        "" if rate is None else f"{rate:,.{2 if rate < 10 else 0}f}"
        for rate in map(step.rate, (step.bytes, step.flops))
    ]
    return [step.number, duration(step.seconds), f"{step.seconds / (total or 1):.1%}", *rates]


def _trace(seen: Profile, device: str) -> dict[str, Any]:
    """Chrome's trace format, in microseconds. Kernels are timed one at a time, so they are laid end to end."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": lane, "args": {"name": name}}
        for lane, name in ((1, device), (2, "onnxruntime CPU"))
    ]
    start = 0.0
    for step, seconds in seen.timeline:
        details = _timed_data(step) | {"nodes": [node.name for node in step.nodes]}
        span = {"ts": start, "dur": seconds * 1e6, "pid": 1, "tid": 1 if step.kernel else 2}
        events.append({"ph": "X", "name": f"{step.name}: {_operators(step)}", "cat": step.name, "args": details} | span)
        start += seconds * 1e6
    return {"traceEvents": events}
