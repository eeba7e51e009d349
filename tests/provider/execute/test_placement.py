"""Tensors that are alive together never share memory, and little is wasted."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from anygpu.execute.memory_planner import place

spans = st.tuples(st.integers(0, 12), st.integers(0, 12)).map(lambda pair: tuple(sorted(pair)))


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 40), spans), max_size=20), st.sampled_from([40, 100, 10_000]))
def test_blocks_that_are_alive_together_are_apart(tensors, limit):
    blocks, chunks = place([size for size, _ in tensors], [span for _, span in tensors], limit)
    assert [block.size for block in blocks] == [size for size, _ in tensors]
    assert all(
        0 <= block.offset <= chunks[block.chunk] - block.size and chunks[block.chunk] <= limit for block in blocks
    )
    for (a, (_, first)), (b, (_, second)) in itertools.combinations(zip(blocks, tensors), 2):
        assert first[1] < second[0] or second[1] < first[0] or not a.overlaps(b)


def test_a_small_early_tensor_leaves_no_hole():
    assert place([3, 1, 4], [(0, 1), (1, 2), (2, 3)], 100)[1] == [5]
