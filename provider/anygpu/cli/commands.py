"""The commands that run a model and judge or time it."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Exit, Option

from anygpu.device import discovery
from anygpu.tools import comparison
from anygpu.tools.comparison.comparing import judge
from anygpu.tools.comparison.references import run_by_name
from anygpu.tools.comparison.report import placement_text
from anygpu.tools.comparison.subgraphs import check_vacant
from anygpu.tools.comparison.tolerances import check_tolerance, tolerances_of
from anygpu.tools.text import device_data, device_text, duration, line, shape_text, table
from anygpu_graph.importing.loading import load

from . import benchmarking, files, pages
from .app import DIFFERS, app, command
from .job import Job, Plugin, show

Tolerance = Annotated[float | None, Option(metavar="X", help="Allowed error, relative to each output's largest value.")]


@app.command()
def devices(as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False) -> None:
    """List the devices, best first."""
    found = discovery.devices() or [discovery.find_device("auto")]  # With none, this raises the advice.
    rows = [[each.id, each.name, each.kind, each.driver] for each in found]
    show(as_json, list(map(device_data, found)), table(["id", "name", "kind", "driver"], rows))


@command
def run(job: Job, output: Annotated[Path | None, Option(metavar="FILE.npz", help="Save the outputs.")] = None) -> None:
    """Run a model, and summarise or save its outputs."""
    job.will_write(output)
    with job.running() as feeds:
        session = job.session()
        results = run_by_name(session, feeds)
    if output:
        files.write_arrays(output, results)
    summaries = [_summary(name, value) for name, value in results.items()]
    rows = [
        [each["name"], each["type"], shape_text(each["shape"])]
        + [f"{each[key]:.4g}" if key in each else "" for key in ("min", "mean", "max")]
        for each in summaries
    ]
    device, cpu_nodes = session.device, list(map(asdict, session.cpu_nodes))
    job.show(
        {"device": device and device_data(device), "outputs": summaries, "cpu_nodes": cpu_nodes},
        line(device_text(device, job.precision) if device else "Device: none, so it ran on the CPU"),
        table(["output", "type", "shape", ">min", ">mean", ">max"], rows),
        line(f"Saved to {output}." if output else "Add --output FILE.npz to save them."),
    )


def _summary(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        return {"name": name, "type": "sequence", "shape": [len(value or ())]}
    summary: dict[str, Any] = {"name": name, "type": str(value.dtype), "shape": list(value.shape)}
    if value.size and value.dtype.kind not in "OUc":
        with np.errstate(all="ignore"):
            summary |= {
                "min": float(value.min()),
                "mean": float(value.mean(dtype=np.float64)),
                "max": float(value.max()),
            }
    return summary


@command
def compare(
    job: Job,
    tolerance: Tolerance = None,
    save_repro: Annotated[
        Path | None, Option(metavar="DIR", help="Save the subgraph that differs, with its data.")
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page that plots each node's error.")] = None,
    plugin: Plugin = False,
) -> None:
    """Check a model against onnxruntime, node by node if it differs."""
    job.will_write(html)
    if save_repro:
        check_vacant(save_repro)
    with job.running() as feeds:
        report = comparison.compare(
            job.source, feeds, tolerance=tolerance, every_node=bool(html), plugin=plugin, **job.options
        )
    notes = []
    if save_repro and report.repro:
        report.save_repro(save_repro)
        again = f"anygpu compare {save_repro / 'model.onnx'} --inputs {save_repro} --device {report.device.id}"
        again += " --precision fp16" * (job.precision == "fp16") + f" --tolerance {tolerance}" * (tolerance is not None)
        if plugin:
            again += " --plugin"
        notes.append(f"The subgraph is saved. Run it with: {again}")
    elif save_repro:
        notes.append("No subgraph was saved, because no node was found to differ.")
    if html:
        files.write_text(html, pages.comparison_page(job.model, report))
        notes.append(f"Wrote {html}.")
    job.show(report.as_dict(), report, *map(line, notes))
    raise Exit(0 if report.ok else DIFFERS)


@command
def bench(
    job: Job,
    runs: Annotated[int | None, Option(min=1, metavar="N", help="Timed runs. By default, a second's worth.")] = None,
    tolerance: Tolerance = None,
    plugin: Plugin = False,
) -> None:
    """Time a model beside each installed onnxruntime provider."""
    check_tolerance(tolerance)
    with job.running() as feeds:
        device = discovery.find_device(job.device)
        job.device = device.id
        session, ours = benchmarking.time_anygpu(job.plugin_session if plugin else job.session, feeds, runs)
    timings = ours + benchmarking.time_peers(job.source, feeds, runs)
    cpu, model, names = timings[len(ours)], load(job.source), [each.name for each in session.get_outputs()]
    tolerances, results = tolerances_of(model, job.precision, tolerance), []
    for timing in timings:
        result = {key: value for key, value in vars(timing).items() if key != "outputs"} | {"ok": None, "speedup": None}
        if timing.median and cpu.median:
            outputs = judge(dict(zip(names, timing.outputs)), dict(zip(names, cpu.outputs)), tolerances)
            result |= {"ok": all(output.ok for output in outputs), "speedup": cpu.median / timing.median}
        results.append(result)
    differs = any(result["ok"] is False for result in results[: len(ours)])
    headings = ["provider", ">load", ">first run", ">median", ">spread", ">vs CPU", "result"]
    job.show(
        {"device": device_data(device), "results": results, "cpu_nodes": list(map(asdict, session.cpu_nodes))},
        line(device_text(device, job.precision)),
        table(headings, [_timing_row(result, cpu.name) for result in results if not result["problem"]]),
        *(line(f"{timing.name} did not run: {timing.problem}") for timing in timings if timing.problem),
        line(placement_text(sum(1 for _ in model.graph.all_nodes()), session.cpu_nodes)),
        *[line("anygpu's results differ from the CPU's. `anygpu compare` finds out why.", "bold red")] * differs,
    )
    raise Exit(DIFFERS if differs else 0)


def _timing_row(result: dict[str, Any], reference: str) -> list[Any]:
    times = [duration(result[key]) if result[key] else "" for key in ("load", "first_run", "median")]
    spread = f"{(result['high'] - result['low']) / result['median']:.0%}"
    verdict = (
        "reference" if result["name"] == reference else {True: "ok", False: "DIFFERS"}.get(result["ok"], "unchecked")
    )
    speedup = f"{result['speedup']:.2f}x" if result["speedup"] else ""
    return [result["name"], *times, spread, speedup, verdict]
