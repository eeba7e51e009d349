"""Model-level tests in three lines. See also the `anygpu_device` fixture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anygpu.tools.comparison import Report
    from anygpu_graph.importing.loading import ModelSource

__all__ = ["assert_matches_onnxruntime"]


def assert_matches_onnxruntime(
    model: ModelSource,
    feeds: Mapping[str, Any],
    device: str = "auto",
    precision: str = "fp32",
    fallback: bool = False,
    *,
    tolerance: float | None = None,
    **options: Any,
) -> Report:
    """Fail with the report of `anygpu.compare` unless every output matches. Fallback is off by default.

    `tolerance` is relative to each output's largest magnitude. With `plugin=True` the model runs in onnxruntime, on
    the plugin. Other options are the session's.
    """
    __tracebackhide__ = True
    from anygpu.tools.comparison import compare

    report = compare(model, feeds, device, precision, fallback, tolerance=tolerance, **options)
    if not report.ok:
        raise AssertionError(f"{report.verdict}\n{report}")
    return report
