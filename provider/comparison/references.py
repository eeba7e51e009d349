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

from anygpu.graph.errors import Error
from anygpu.graph.loading import ModelSource

from ..fallback import one_line

ONNXRUNTIME, REFERENCE = "onnxruntime", "onnx.reference"
PATIENCE = 60  # Seconds. onnx.reference loops over elements in Python, and may need hours.

Values = dict[str, Any]


class Refusal(Error):
    """A reference cannot run the model."""


def on_onnxruntime(model: ModelSource, feeds: Mapping[str, Any]) -> Values:
    """Its graph optimiser is off, so that each node computes what the spec says and nothing cheaper."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, dict(feeds))))
    except Exception as error:
        raise Refusal(f"{ONNXRUNTIME} cannot run it: {one_line(error)}") from None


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
            raise Refusal(f"{REFERENCE} cannot run it: {one_line(error)[:300]}") from None
        finally:
            deadline = 0  # Stops the thread after Ctrl-C.


ASK = {ONNXRUNTIME: on_onnxruntime, REFERENCE: on_reference}
