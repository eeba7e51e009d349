"""Checking a model on a device against onnxruntime, and finding the node where they part."""

from .comparing import compare
from .report import Report

__all__ = ["Report", "compare"]
