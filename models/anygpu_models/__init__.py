"""Built-in models, and recipes that fetch or export real ones."""

from . import warp

# Each has `build()`, `SIZES` for its dynamic dimensions, and `sample(name, shape, random)` to make an input.
BUILT_IN = {"warp": warp}
