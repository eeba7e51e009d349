"""NonMaxSuppression. A workgroup takes one class of one image.

Each thread keeps a bit for each of its boxes that is still a candidate. A round drops those that overlap
the last box chosen, and in the same pass looks for the best that remains, so nothing is sorted.
"""

from __future__ import annotations

from typing import Any

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import ceil_div, derive, power_of_two_above, upper_bound
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import capabilities, context
from anygpu_kernels.tensor.constants import from_array, number
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to
from anygpu_kernels.tensor.pointwise import pointwise
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import launch, writable_copy
from anygpu_shaders import maths
from anygpu_shaders.language import (
    BOOL,
    F32,
    I32,
    I64,
    U32,
    Array,
    Index,
    Value,
    Variable,
    barrier,
    break_if,
    combine_across,
    constant,
    loop,
    masked,
    thread_id,
    unravel,
    when,
    where,
)

from .arguments import scalar_value
from .registry import operator
from .selecting import selected

NONE = int(I32.highest)  # Stands for no box, and loses every tie.
Box = list[tuple[Value, Value]]  # Its low and high edge along each axis.


def _box(boxes: LazyTensor, image: Index, index: Index, centred: int) -> Box:
    pairs = [(boxes[image, index, axis], boxes[image, index, axis + 2]) for axis in (0, 1)]
    if centred:
        return [(centre - size * 0.5, centre + size * 0.5) for centre, size in pairs]
    return [(maths.minimum(*pair), maths.maximum(*pair)) for pair in pairs]


def _overlaps(a: Box, b: Box, threshold: Value) -> Value:
    def area(box: Box) -> Value:
        height, width = (maths.maximum(high - low, 0) for low, high in box)
        return height * width

    common = area([(maths.maximum(x[0], y[0]), maths.minimum(x[1], y[1])) for x, y in zip(a, b)])
    return (common > 0) & (maths.divide(common, area(a) + area(b) - common) > threshold)


def _optional(x: LazyTensor | None, name: str, default: Any) -> Any:
    return default if x is None or x.is_empty else scalar_value(x, name)


@operator("NonMaxSuppression", trims=lambda _: [0])
def non_max_suppression(
    boxes: LazyTensor,
    scores: LazyTensor,
    most: LazyTensor | None = None,
    iou_threshold: LazyTensor | None = None,
    score_threshold: LazyTensor | None = None,
    *,
    center_point_box: int = 0,
) -> tuple[LazyTensor, LazyTensor]:
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise Error(f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    (images, classes, count), origin = scores.shape, context().origin
    limit = derive(min, max(_optional(most, "max_output_boxes_per_class", 0), 0), count, least=0)
    overlap, floor = _optional(iou_threshold, "iou_threshold", 0.0), _optional(score_threshold, "score_threshold", None)
    boxes, scores = boxes.stored(), scores.stored()
    threads = min(power_of_two_above(max(upper_bound(count) // 4, 32)), 1024, capabilities().workgroup_size)
    picks = writable_copy(broadcast_to(from_array(NONE, I32), (images, classes, limit)))

    def body(workgroup: Index, write: Writer) -> None:
        image, kind = divmod(workgroup, classes)
        alive = Array(U32, -(-upper_bound(count) // (32 * threads)), -1)
        last, finished = Variable(constant(NONE, I32)), Variable(constant(False, BOOL))
        barrier()
        for iteration in loop(limit):
            with masked(last.value != NONE):
                chosen = _box(boxes, image, Index.of(last.value, 0), center_point_box)
            best, best_score = Variable(constant(NONE, I32)), Variable(constant(F32.lowest, F32))
            seen = Variable(constant(0, I32))
            for slot in loop(ceil_div(count, threads)):
                seen.value += threads
                index, bit = slot * threads + thread_id(), constant(1, U32) << (slot % 32).to(U32)
                with when((index < count) & ((alive[slot // 32] & bit) != 0)):
                    score = scores[image, kind, index]
                    stays = score == score if floor is None else score > number(floor, F32)
                    box = _box(boxes, image, index, center_point_box)
                    stays &= (index != last.value) & ~_overlaps(box, chosen, number(overlap, F32))
                    alive[slot // 32] ^= where(stays, 0, bit)
                    with when(stays & ((score > best_score.value) | (best.value == NONE))):
                        best.value, best_score.value = index, score
            (top,) = combine_across([best_score.value], maths.maximum, threads)
            (last.value,) = combine_across([where(best_score.value == top, best.value, NONE)], maths.minimum, threads)
            with when(thread_id() < 1):
                write([((image, kind, iteration), last.value)])
            is_last = (last.value == NONE) | (iteration + 1 >= limit)
            finished.value = is_last & (seen.value >= count)
            barrier()
            if iteration.number is None:  # A loop of one iteration is written out, and has nothing to leave.
                break_if(is_last)
        barrier()
        check(finished.value, origin, "the driver cut a long loop short")  # Mesa's software driver does.

    launch("suppress", [boxes, scores], [picks], images * classes, threads, body, checks=True)
    positions, total = selected(pointwise(lambda pick: pick != NONE, picks, dtype=BOOL))

    def element(row: Index, column: Index) -> Value:
        place = unravel(Index.of(positions[row], 0), picks.shape)
        return where(column < 1, place[0], where(column < 2, place[1], picks[place])).to(I64)

    return computed((picks.count, 3), I64, element, [positions, picks], cost=8), total
