"""Running a model on a device and on the reference, and judging the result."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu.compile.interface import port_of
from anygpu.device.discovery import find_device
from anygpu.device.transfers import Tensor
from anygpu.execute.fallbacks import FallbackWarning
from anygpu.execute.signature import Input, names_in
from anygpu.plugin.session import PluginSession
from anygpu.session import InferenceSession
from anygpu.tools.text import some
from anygpu_graph.errors import Error
from anygpu_graph.importing.loading import ModelSource, load
from anygpu_graph.nodes import all_nodes

from .references import ASK, ONNXRUNTIME, REFERENCE, ReferenceFailed, Values, on_onnxruntime, on_reference, run_by_name
from .report import Output, Report
from .search import Search
from .subgraphs import Subgraph
from .tolerances import TOLERANCES, Tolerance, check_tolerance, distance, tolerances_of


def compare(
    model: ModelSource,
    feeds: Mapping[str, Any],
    device: str = "auto",
    precision: str = "fp32",
    fallback: bool = True,
    *,
    tolerance: float | None = None,
    tune: bool = False,
    keep_fp32: Iterable[str] = (),
    every_node: bool = False,
    plugin: bool = False,
) -> Report:
    """Compare a model's outputs on a device with onnxruntime's, and if they differ, find where that starts.

    `tolerance` is relative to each output's largest magnitude; by default it follows the precision.
    `every_node` measures each node's error even if the outputs match.
    `plugin` runs the model in onnxruntime, on our plugin, with onnxruntime's optimiser on.
    """
    check_tolerance(tolerance)
    loaded, info = load(model), find_device(device)
    kept = names_in(keep_fp32, "keep_fp32")
    options: dict[str, Any] = {"device": info.id, "precision": precision, "tune": tune, "keep_fp32": kept}
    session_type = PluginSession if plugin else InferenceSession
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # The report says it.
        session = session_type(model, fallback=fallback, **options)
        found = _run(session, model, {**feeds, **_as_arrays(loaded, feeds)} if plugin else feeds)
    arrays, tolerances = _as_arrays(loaded, feeds), tolerances_of(loaded, precision, tolerance)
    reference, expected, notes = _expected(model, arrays)
    outputs, count = judge(found, expected, tolerances), len(all_nodes(loaded.graph))
    notes += _caveats(outputs)
    report = Report(info, precision, reference, outputs, count, session.cpu_nodes, found, expected, notes=notes)
    del session  # The search needs the device's memory.
    if every_node or not report.ok:
        try:
            _search(report, loaded, arrays, tolerances, options, session_type)
        except (Error, MemoryError) as error:
            report.notes.append(f"The nodes could not be checked one by one: {error or 'there is too little memory'}.")
    if not report.ok and reference == ONNXRUNTIME:
        try:
            _second_opinion(report, model, arrays, tolerances)
        except ReferenceFailed as failure:
            report.notes.append(f"There is no second opinion: {failure}.")
    return report


def _run(session: InferenceSession | PluginSession, model: ModelSource, feeds: Mapping[str, Any]) -> Values:
    """If the run fails, say whether the inputs can be to blame."""
    try:
        return run_by_name(session, feeds)
    except Error as error:
        try:
            on_onnxruntime(model, feeds)
        except ReferenceFailed:
            raise error from None
        raise Error(f"{error}; {ONNXRUNTIME} runs the same inputs") from None


def judge(found: Values, expected: Values, tolerances: Mapping[str, Tolerance]) -> list[Output]:
    outputs = []
    for name, value in found.items():
        tolerance = tolerances[name]
        apart = distance(value, expected[name], tolerance)
        kind, shape = (
            ("sequence", [len(value)]) if isinstance(value, list) else (np.asarray(value).dtype, np.shape(value))
        )
        outputs.append(
            Output(name, str(kind), list(shape), apart.error, tolerance.bound, tolerance.basis, apart.problem)
        )
    return outputs


def _caveats(outputs: list[Output]) -> list[str]:
    loose = [repr(each.name) for each in outputs if each.basis == "quantised" and "float" in each.type]
    if not loose:
        return []
    return [
        f"The model quantises its activations, so {some(loose)} may differ by {TOLERANCES['quantised']:.0%}: one value "
        "that rounds the other way moves all after it. That tolerance hides small errors. To see each node's own "
        "error, use --html (every_node=True)."
    ]


def _as_arrays(model: ir.Model, feeds: Mapping[str, Any]) -> Values:
    """The session takes lists and device tensors too."""
    return {
        str(value.name): given.numpy()
        if isinstance(given := feeds[str(value.name)], Tensor)
        else Input(port_of(value)).check(given, None)
        for value in model.graph.inputs
        if value.name in feeds
    }


def _expected(model: ModelSource, feeds: Values) -> tuple[str, Values, list[str]]:
    try:
        return ONNXRUNTIME, on_onnxruntime(model, feeds), []
    except ReferenceFailed as first:
        try:
            return REFERENCE, on_reference(model, feeds), [f"{REFERENCE} was asked, because {first}"]
        except ReferenceFailed as second:
            raise Error(f"there is nothing to compare the model with: {first}; {second}") from None


def _search(
    report: Report,
    model: ir.Model,
    feeds: Values,
    tolerances: Mapping[str, Tolerance],
    options: Mapping[str, Any],
    session_type: type,
) -> None:
    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(weight.nbytes for weight in weights if weight) > 0.9 * onnx.checker.MAXIMUM_PROTOBUF:
        raise Error("its subgraphs would pass protobuf's limit of 2 GB")
    wrong = [output.name for output in report.outputs if report.ok or not output.ok]
    search = Search(model, feeds, wrong, tolerances, ASK[report.reference], options, session_type)
    report.node_errors = list(search.errors.values())
    if not report.ok:
        report.first_difference, subgraph = search.explain()
        report.repro = subgraph, search.reference(subgraph.model, subgraph.feeds)


def _second_opinion(report: Report, model: ModelSource, feeds: Values, tolerances: Mapping[str, Tolerance]) -> None:
    """onnx.reference is slow, so it gets the whole model only if it sides against onnxruntime on the subgraph."""
    if report.repro and not _disagree(*report.repro, tolerances):
        report.notes.append(f"{REFERENCE} was asked too, and agrees with {ONNXRUNTIME} there.")
        return
    expected = on_reference(model, feeds)
    outputs, first = judge(report.found, expected, tolerances), report.first_difference
    if not all(output.ok for output in outputs):
        report.notes.append(f"{REFERENCE} was asked too, and also differs from the device.")
        return
    place = f", first at {first.operator} node {first.name!r}" if first else ""
    report.notes.append(
        f"{ONNXRUNTIME} differs{place}, but {REFERENCE}, which follows the spec, agrees with the device."
    )
    report.reference, report.outputs, report.expected = REFERENCE, outputs, expected
    report.first_difference = report.repro = None


def _disagree(subgraph: Subgraph, expected: Values, tolerances: Mapping[str, Tolerance]) -> bool:
    return not all(output.ok for output in judge(on_reference(subgraph.model, subgraph.feeds), expected, tolerances))
