"""The two opinions on what a model should give: onnxruntime's CPU provider, and onnx.reference."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx

from anygpu.compile.fallback import blamed_on_onnxruntime, cpu_session, one_line
from anygpu_graph.errors import Error
from anygpu_graph.importing.loading import ModelSource
from anygpu_graph.weights.model_file import ModelFile

from .stand_ins import spell_out

ONNXRUNTIME, REFERENCE = "onnxruntime", "onnx.reference"
PATIENCE = 60  # Seconds. onnx.reference loops over elements in Python, and may need hours.

Values = dict[str, Any]


class ReferenceFailed(Error):
    """A reference cannot run the model."""


def run_by_name(session: Any, feeds: Mapping[str, Any]) -> Values:
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def on_onnxruntime(model: ModelSource, feeds: Mapping[str, Any]) -> Values:
    """It neither optimises the graph nor packs weights, so each node computes what the spec says."""
    with blamed_on_onnxruntime("run it", ReferenceFailed):
        try:
            return run_by_name(cpu_session(model, optimised=False), dict(feeds))
        except Exception:
            file = ModelFile(model)
            proto = file.oversized or onnx.ModelProto.FromString(file.data.tobytes())
            if not spell_out(proto):
                raise
        folder = str(file.path.parent) if file.path else None
        return run_by_name(cpu_session(proto, optimised=False, data_folder=folder), dict(feeds))


def on_reference(model: ModelSource, feeds: Mapping[str, Any]) -> Values:
    from onnx.reference import ReferenceEvaluator

    deadline = time.monotonic() + PATIENCE

    def watch(*_: Any) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"it takes more than {PATIENCE} s")

    def evaluate() -> Values:
        evaluator = ReferenceEvaluator(os.fspath(model) if isinstance(model, os.PathLike) else model)
        sys.setprofile(watch)  # Only in this thread.
        try:
            with np.errstate(all="ignore"):
                return dict(zip(evaluator.output_names, evaluator.run(None, dict(feeds))))
        finally:
            sys.setprofile(None)

    with ThreadPoolExecutor(1) as worker:
        try:
            return worker.submit(evaluate).result()
        except Exception as error:
            raise ReferenceFailed(f"{REFERENCE} cannot run it: {one_line(error)[:300]}") from None
        finally:
            deadline = 0  # Stops the thread after Ctrl-C.


ASK = {ONNXRUNTIME: on_onnxruntime, REFERENCE: on_reference}
