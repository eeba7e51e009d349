"""Planting faults in kernels, and a small model to find them in."""

import dataclasses

from support import build, node, normal

from anygpu_kernels import operators  # noqa: F401
from anygpu_kernels.operators import registry
from anygpu_kernels.tensor.lazy import computed
from anygpu_shaders.language import where


def named(op_type, inputs, name, **attributes):
    return node(op_type, inputs, name, name=name, **attributes)


def chain():
    feeds = {"x": normal(1, 2, 8, 8)}
    nodes = [
        named("Abs", "x", "magnitude"),
        named("Sqrt", "magnitude", "root"),
        named("Tanh", "root", "squash"),
        named("Mul", "squash x", "gate"),
        named("Add", "gate x", "y"),
    ]
    return build(nodes, feeds), feeds


def plant(monkeypatch, op_type, spoil):
    """Pass the operator's result through `spoil(result, *inputs)`."""
    sound = registry.OPERATORS["", op_type]

    def faulty(*inputs, **attributes):
        return spoil(sound.function(*inputs, **attributes), *inputs)

    monkeypatch.setitem(registry.OPERATORS, ("", op_type), dataclasses.replace(sound, function=faulty))


def at_one_element(change):
    def spoil(y, *_):
        return computed(y.shape, y.dtype, lambda *i: where(sum(i) < 1, change(y[i]), y[i]), [y], cost=1)

    return spoil
