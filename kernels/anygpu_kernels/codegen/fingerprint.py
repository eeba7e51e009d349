"""A cache key for a fusion group: a description of everything that the code which writes its kernel can reach.

Writing a kernel is a pure function of the group, the device and the tuner's choices, and the last two are fixed for a
plan. A group is a small graph of plain data and closures, which ends at storages. The key lists that graph, with each
function as its code and what it closes over, so two groups with equal keys differ only in which storages they bind,
their uniforms, and which nodes they blame. Nothing here knows any operator: a new field or a new closure is part of the
key unless `HIDDEN` names it, and a group that holds an object of an unknown kind gets no key at all.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu_graph.symbolic.symbols import Real, Size
from anygpu_kernels.context import Origin
from anygpu_kernels.schedule.footprints import Footprint
from anygpu_kernels.schedule.groups import FusionGroup, Stage
from anygpu_kernels.tensor.access import Uniform
from anygpu_kernels.tensor.layout import Layout
from anygpu_kernels.tensor.lazy import Expression, LazyTensor, Width
from anygpu_kernels.tensor.steps import TemplateKernel
from anygpu_kernels.tensor.storage import Storage
from anygpu_shaders.language import Scalar

# The fields that serve only tracing and scheduling. What a kernel computes must not depend on them.
HIDDEN: dict[type, tuple[str, ...]] = {
    FusionGroup: ("position", "has_readers", "kept"),  # Each storage's description says whether it is kept.
    Stage: ("depth",),
    Footprint: ("origins",),
    LazyTensor: ("known", "made_as", "origin", "shape", "leaves", "_copies"),
    Expression: ("operands", "leaves", "depth", "cost", "move", "store"),
    TemplateKernel: ("choice",),  # It only names a choice: what was chosen is in the body.
    Storage: ("weight", "writers", "is_output", "gemm_operands", "age"),
}
LITERALS = frozenset({int, bool, str, bytes, types.NoneType, Scalar, Width})  # Each is its own token.
SINGLETONS = (enum.Enum, type, types.ModuleType, np.dtype, np.ufunc)  # Equal only if they are the same.


Token = tuple[Any, ...]


class Fingerprint(NamedTuple):
    """A key, and the storages, nodes and uniforms that it leaves unnamed, in an order that equal keys share."""

    key: Hashable
    storages: list[Storage]
    origins: list[Origin]
    uniforms: list[Uniform]


class _Opaque(Exception):
    """An object whose contents cannot be listed."""


def fingerprint(group: FusionGroup) -> Fingerprint | None:
    try:
        return _Walk(group).run()
    except _Opaque:
        return None


class _Walk:
    """Visits objects breadth first. Each gives one token, which fixes how many parts it adds to the queue."""

    def __init__(self, group: FusionGroup) -> None:
        self.group = group
        self.queue: list[Any] = [group]
        self.seen: dict[int, int] = {}
        self.storages: list[Storage] = []
        self.origins: dict[Origin, int] = {}
        self.uniforms: list[Uniform] = []

    def run(self) -> Fingerprint:
        tokens = [item if type(item) in LITERALS else _describers[type(item)](self, item) for item in self.queue]
        kinds = tuple(map(type, self.queue))  # They tell True from 1, and a literal from any other token.
        return Fingerprint((kinds, tuple(tokens)), self.storages, list(self.origins), self.uniforms)

    def earlier(self, item: object) -> Token | None:
        """A reference to the object, if it has been visited. That keeps sharing in the key, and ends cycles."""
        count = len(self.seen)
        number = self.seen.setdefault(id(item), count)
        return (None, number) if number < count else None

    def sequence(self, item: Sequence[Any]) -> Token:
        self.queue += item
        return type(item), len(item)

    def mutable_sequence(self, item: list[Any]) -> Token:
        return self.earlier(item) or self.sequence(item)

    def mapping(self, item: dict[Any, Any]) -> Token:
        return self.earlier(item) or (dict, self.sequence([*item, *item.values()]))

    def function(self, item: types.FunctionType) -> Token:
        if reference := self.earlier(item):
            return reference
        self.queue += item.__defaults__, item.__kwdefaults__, item.__dict__ or None
        for cell in item.__closure__ or ():
            try:
                self.queue.append(cell.cell_contents)
            except ValueError:  # The variable was never assigned.
                self.queue.append(types.CellType)
        return types.FunctionType, id(item.__code__), id(item.__globals__)

    def method(self, item: types.MethodType) -> Token:
        return types.MethodType, self.sequence((item.__func__, item.__self__))

    def builtin(self, item: types.BuiltinFunctionType) -> Token:
        return item.__qualname__, self.sequence((item.__self__,))

    def partial(self, item: functools.partial[Any]) -> Token:
        return functools.partial, self.sequence((item.func, item.args, item.keywords))

    def instance(self, item: object) -> Token:
        if reference := self.earlier(item):
            return reference
        fields = vars(item)
        kind: Any = type(item)
        names = _visible(kind, *fields)
        self.queue += map(fields.__getitem__, names)
        return names

    def storage(self, item: Storage) -> Token:
        if id(item) in self.seen:
            return self.instance(item)
        self.storages.append(item)
        return self.instance(item), item.weight is None, self.group.producer(item) is None, item in self.group.kept

    def origin(self, item: Origin) -> Token:
        return Origin, self.origins.setdefault(item, len(self.origins))

    def uniform(self, item: Uniform) -> Token:
        self.uniforms.append(item)
        return self.earlier(item) or (Uniform,)

    def array(self, item: np.ndarray | np.generic) -> Token:
        if item.dtype == object:
            return np.ndarray, item.shape, self.sequence(list(item.flat))
        return type(item), item.dtype.str, item.dtype.name, item.shape, item.tobytes()

    def opaque(self, item: object) -> Token:
        raise _Opaque


@functools.cache
def _visible(kind: Any, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name not in HIDDEN.get(kind, ()))


Describer = Callable[[_Walk, Any], Token]


class _Describers(dict[type, Describer]):
    def __missing__(self, kind: type) -> Describer:
        return self.setdefault(kind, _describer(kind))


def _describer(kind: type) -> Describer:
    if issubclass(kind, SINGLETONS):
        return lambda _, item: (object, id(item))
    if issubclass(kind, np.generic):
        return _Walk.array
    if issubclass(kind, tuple) and not kind.__dictoffset__:
        return _Walk.sequence
    # Only a class that is written in Python, with no slots, keeps all of its state in vars().
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")
    if is_plain and (dataclasses.is_dataclass(kind) or kind.__module__.startswith("anygpu_kernels.")):
        return _Walk.instance
    return _Walk.opaque


_describers = _Describers(
    {
        float: lambda _, item: (float, repr(item)),  # repr tells -0.0 from 0.0, and makes NaN equal itself.
        range: lambda _, item: (range, item.start, item.stop, item.step),
        list: _Walk.mutable_sequence,
        dict: _Walk.mapping,
        types.FunctionType: _Walk.function,
        types.MethodType: _Walk.method,
        types.BuiltinFunctionType: _Walk.builtin,
        functools.partial: _Walk.partial,
        np.ndarray: _Walk.array,
        Size: lambda _, item: (Size, item.terms),
        Real: lambda _, item: (Real, item.atom),
        Layout: lambda _, item: (Layout, item.key),
        Storage: _Walk.storage,
        Origin: _Walk.origin,
        Uniform: _Walk.uniform,
    }
)
