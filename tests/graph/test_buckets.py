"""Bounds on symbolic sizes, and the guards that they record."""

import pytest

from anygpu_graph.symbolic.buckets import capped_bound, dimensions, upper_bound
from anygpu_graph.symbolic.program import FIRST_SIZE
from anygpu_graph.symbolic.scope import Scope

LENGTHS = (2, 16, 17, 64, 65, 256, 257, 512, 513, 5000, 70_000)


def bound_and_guards(find, length):
    scope = Scope()
    scope.arguments += 1
    return find(*dimensions(scope, [(FIRST_SIZE, length)])), scope.guards()


@pytest.mark.parametrize("cap", [1, 16, 17, 65, 256, 300, 4097])
def test_a_capped_bound_serves_exactly_the_sizes_that_have_the_same(cap):
    expected = {length: min(bound_and_guards(upper_bound, length)[0], cap) for length in LENGTHS}
    for length in LENGTHS:
        bound, guards = bound_and_guards(lambda size: capped_bound(size, cap), length)
        assert bound == expected[length]
        served = [other for other in LENGTHS if guards.run([0] * FIRST_SIZE + [other]) is not None]
        assert served == [other for other in LENGTHS if expected[other] == bound]
