"""Checks that the tests of image and sequence operators share."""

import numpy as np
from hypothesis import settings
from support import assert_same, build, check, node, on_onnxruntime, plans_of

FEW = settings(max_examples=6)  # Each example compiles kernels of its own.


def f32(*values):
    return np.array(values, np.float32)


def with_constants(op_type, x, *constants, outputs="y", opset=21, dynamic=None, channels_last=False, **attributes):
    """The model and the feeds for a node whose other inputs are constants, or None."""
    names = ["" if array is None else f"c{number}" for number, array in enumerate(constants)]
    nodes = [node(op_type, ["turned" if channels_last else "x", *names], outputs, **attributes)]
    if channels_last:
        nodes.insert(0, node("Transpose", "x", "turned", perm=[0, x.ndim - 1, *range(1, x.ndim - 1)]))
        x = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    given = {name: array for name, array in zip(names, constants) if name}
    return build(nodes, {"x": x}, given, opset, dynamic and {"x": dynamic}), {"x": x}


def check_one_plan_serves(device, model, first, *others, tolerance=None, reference=on_onnxruntime):
    """The feeds are in one bucket, so only the first may need kernels."""
    session = check(device, model, first, tolerance, reference)
    plans = len(plans_of(session))
    for feeds in others:
        assert_same(session.run(None, feeds), reference(model, feeds), tolerance)
    assert len(plans_of(session)) == plans
    return session
