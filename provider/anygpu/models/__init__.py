"""The built-in model, and recipes for real ones."""

from . import warp

__all__ = ["warp"]
