"""Real models, downloaded or exported on first use."""

from anygpu_models.zoo import NAMES, NEED_TORCH, fetch

__all__ = ["NAMES", "NEED_TORCH", "fetch"]
