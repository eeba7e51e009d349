"""T5's relative position bias, which the transformer optimiser writes as one node."""

from __future__ import annotations

import numpy as np

from anygpu_graph.errors import Error
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import reshape
from anygpu_shaders import maths
from anygpu_shaders.language import I32, Index, Value, where

from .arguments import scalar_value
from .registry import operator
from .unsupported import MICROSOFT

FURTHEST = 1 << 20  # The largest max_distance, which is the length of a table.


def _buckets_by_distance(count: int, furthest: int) -> np.ndarray:
    """Half the buckets hold one distance each. The others grow geometrically, up to `furthest`."""
    exact, distances = count // 2, np.arange(furthest + 1)
    growth = np.log(np.maximum(distances, exact) / exact) / np.log(furthest / exact)
    far = exact + np.floor(growth * (count - exact) + 1e-9)  # A bound that is a whole number must not round down.
    return np.where(distances < exact, distances, np.minimum(far, count - 1)).astype(np.int32)


@operator("RelativePositionBias", domain=MICROSOFT)
def relative_position_bias(
    table: LazyTensor, queries: LazyTensor, keys: LazyTensor, *, max_distance: int, is_bidirectional: int = 0
) -> LazyTensor:
    """The table declares the shape (buckets, heads), and is column-major. Keys after the query use its second half."""
    count = int(table.shape[0]) // (2 if is_bidirectional else 1) if table.rank == 2 else 0
    if not 0 < count // 2 < max_distance <= FURTHEST:
        raise Error(f"a table of shape {list(table.shape)} does not fit a max_distance of {max_distance}")
    lengths = [scalar_value(each, "length") for each in (queries, keys)]
    if any(length < 0 for length in lengths):
        raise Error(f"its lengths {lengths} must not be negative")
    by_head = reshape(table, table.shape[::-1])
    buckets = from_array(_buckets_by_distance(count, max_distance), I32)

    def element(_: Index, head: Index, query: Index, key: Index) -> Value:
        behind = (query - key).to(I32)
        distance = abs(behind) if is_bidirectional else maths.maximum(behind, 0)
        bucket = buckets[Index.of(maths.minimum(distance, max_distance), 0)]
        if is_bidirectional:
            bucket = where(behind < 0, bucket + count, bucket)
        return by_head[head, Index.of(bucket, 0)]

    return computed([1, table.shape[1], *lengths], table.dtype, element, [by_head, buckets], cost=6)
