"""The built-in model."""

from anygpu_models.warp import build

__all__ = ["build"]
