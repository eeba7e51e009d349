"""Random numbers."""

from __future__ import annotations

from anygpu.graph.errors import Unsupported
from anygpu.shaders import BOOL

from ..constants import from_array
from ..movement import broadcast_to
from ..registry import operator
from ..tensor import Tensor


@operator("Dropout")
def dropout(
    x: Tensor,
    rate: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Tensor]:
    if training and training.values()[0]:
        raise Unsupported("training mode has no kernel")
    return [x, broadcast_to(from_array(True, BOOL), x.shape)]
