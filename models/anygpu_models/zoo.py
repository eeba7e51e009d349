"""Real models with fixed inputs, fetched or exported on first use and kept in the user's cache folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from . import exported, published
from .inputs import Inputs

RECIPES: dict[str, Callable[[Path], Inputs]] = {
    recipe.__name__: recipe for recipe in (*published.RECIPES, *exported.RECIPES)
}
NAMES = tuple(RECIPES)
NEED_TORCH = frozenset(recipe.__name__ for recipe in exported.RECIPES)


def folder() -> Path:
    return Path(os.environ.get("ANYGPU_ZOO_DIR") or platformdirs.user_cache_path("anygpu") / "zoo")


def fetch(name: str) -> tuple[Path, Inputs]:
    """Return the model's file and its inputs, building both if they are not yet in the cache."""
    if name not in RECIPES:
        raise ValueError(f"the zoo has no model {name!r}; it has {', '.join(NAMES)}")
    home = folder() / name
    model, inputs = home / "model.onnx", home / "inputs.npz"
    if not (model.exists() and inputs.exists()):
        home.mkdir(parents=True, exist_ok=True)
        # Files appear whole or not at all, whether a build is interrupted or two run at once.
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            np.savez(Path(scratch, inputs.name), allow_pickle=False, **RECIPES[name](Path(scratch, model.name)))
            for file in (model, inputs):
                Path(scratch, file.name).replace(file)
    with np.load(inputs) as arrays:
        return model, dict(arrays)
