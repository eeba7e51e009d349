"""The command that examines the machine."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import RenderableType
from typer import Exit, Option

from anygpu.device.advice import API_NAMES
from anygpu.tools.text import line, table

from .app import BAD_INPUT, DIFFERS, app
from .job import show

Data = dict[str, Any]
SPEED_NAMES = {"bandwidth": "Memory bandwidth", "fp32": "GEMM, fp32", "fp16": "GEMM, fp16"}
FEATURE_NAMES = {
    "unified_memory": "unified memory",
    "buffer_addresses": "buffer addresses",
    "narrow_stores": "8- and 16-bit stores",
    "packed_halves": "packed float16",
    "integer_dot": "int8 dot products",
    "integer_matrix": "int8 matrix units",
    "int64": "int64",
    "float64": "float64",
    "preserves_special_floats": "NaN and infinity kept",
}


@app.command()
def doctor(
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON, for a bug report.")] = False,
    seconds: Annotated[int, Option(min=1, metavar="N", help="Stop after this long.")] = 55,
) -> None:
    """Check each driver and device, and measure its speed."""
    from anygpu.tools.doctor.examination import examine  # The other commands need none of what it imports.

    report = examine(seconds)
    show(as_json, report, *_describe(report))
    if not report["ok"]:
        raise Exit(DIFFERS if report["faults"] else BAD_INPUT)


def _describe(report: Data) -> Iterator[RenderableType]:
    system = report["system"]
    yield line(f"{system['platform']}, Python {system['python']}")
    yield line(", ".join(f"{name} {version}" for name, version in system["packages"].items() if version))
    yield from (line(f"{name}={value}") for name, value in system["variables"].items())
    for api, driver in report["drivers"].items():
        if driver["status"] != "ok":
            yield line(f"{API_NAMES[api]} offers no device: {driver['detail']}", "yellow")
        yield from (line(f"{API_NAMES[api]} said: {message}", "dim") for message in driver["messages"])
    for device in report["devices"]:
        yield from _describe_device(device)
    yield from (line(f"Note: {advice}", "yellow") for advice in report["advice"])
    yield _verdict(report)


def _describe_device(device: Data) -> Iterator[RenderableType]:
    yield line("")
    yield line(f"{device['id']}: {device['name']} ({device['kind']})", "bold")
    yield line(f"Driver: {device['driver']}")
    if device["features"]:
        yield line(f"Features: {_features_text(device['features'])}")
    rows = [
        [name, result["status"], result.get("detail") or (f"error {result['error']:.1e}" if "error" in result else "")]
        for name, result in device["checks"].items()
    ]
    rows += [
        [SPEED_NAMES.get(name, name), f"{result['value']:,.1f} {result['unit']}", ""]
        if "value" in result
        else [SPEED_NAMES.get(name, name), result["status"], result["detail"]]
        for name, result in device["speed"].items()
    ]
    yield table(["check", "result", ""], rows)


def _features_text(features: Data) -> str:
    subgroups, matrix = features["subgroup_size"], features["matrix"]
    parts = [
        f"architecture {features['architecture']}",
        f"workgroups of {features['workgroup_size']} with {features['shared_bytes'] >> 10} KiB",
        f"subgroups of {subgroups}" if subgroups else "no subgroups",
        f"matrix units ({matrix})" if matrix else "no matrix units",
    ]
    return ", ".join(parts + [text for name, text in FEATURE_NAMES.items() if features.get(name)])


def _verdict(report: Data) -> RenderableType:
    if faults := report["faults"]:
        return line(f"FAILED: {', '.join(faults)}. Put what `anygpu doctor --json` prints in a bug report.", "bold red")
    if not report["complete"]:
        return line("Some steps did not finish. Allow more time with --seconds; if one still does not, it hangs.")
    if not report["devices"]:
        return line("There is no device to check.", "bold red")
    return line("Every check passed.", "green")
