"""Lazy tensors. A tensor is a view of memory, or a function from indices to a value.

Nothing is computed when an operator builds one. `stored` turns a function into memory by adding a
step; whatever is still a function when the plan is scheduled is computed inside its readers.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anygpu_graph.symbolic.known import Known
from anygpu_graph.symbolic.sizes import Dim, Shape, is_symbolic, key_of, same, typical
from anygpu_graph.weights.recipe import Weight
from anygpu_kernels.context import Origin, capabilities, context
from anygpu_shaders.ir.tree import current
from anygpu_shaders.language import F16, F32, Index, Scalar, Value, as_index, constant

from .access import current_kernel, forbid_in_kernel
from .layout import Indices, Layout
from .storage import Producer, Storage, View

CHEAP = 12  # Up to this many operations, computing an element again beats a trip through memory.
DEEPEST = 24  # Longer chains of lazy tensors are cut, which bounds recursion and the size of kernels.


class Width(enum.IntEnum):
    """How a float32 tensor is kept in fp16 mode. A result takes the greatest of its operands'."""

    EITHER = 0  # Sums, indices and modest constants: kept whole, but no reason to keep others whole.
    HALF = 1  # Comes from a GEMM.
    WHOLE = 2  # An input, or a constant beyond float16's range, such as a mask.


class NeedsValues(Exception):
    """An operator needs, while planning, values that only the device can compute."""


@dataclass(frozen=True)
class Tiling:
    """A hint of which elements share work or cache lines, as counts by axis."""

    thread: Mapping[int, int]  # Elements in one thread.
    workgroup: Mapping[int, int] = field(default_factory=dict)  # Threads in one workgroup.


@dataclass(frozen=True)
class KnownValues:
    """A tensor's values, where planning can see them. Calling it gives them."""

    load: Callable[[], Known]
    is_constant: bool  # They are constants or sizes, not an input's data.

    def __call__(self) -> Known:
        forbid_in_kernel()
        return self.load()


@dataclass(eq=False)
class Expression:
    """How a tensor that is not in memory computes an element from its operands."""

    element: Callable[..., Value]
    operands: Sequence[LazyTensor] = ()
    cost: int = 0  # Roughly the operations for one element, with those of its operands.
    tilings: Sequence[Tiling] = ()
    checks: bool = False  # It may report bad data.
    widens: bool = False  # It only decodes its first operand, which is the better one to store.
    # How an operand's layout looks through this tensor; None if it reads its operands in some other way.
    move: Callable[[Layout], Layout | None] | None = None
    store: Callable[[Sequence[int] | None], View | None] | None = None  # A better way than one Fill.
    only_reshapes: bool = False

    def __post_init__(self) -> None:
        self.depth: int = max([0, *[operand.depth + 1 for operand in self.operands]])
        self.leaves: frozenset[Storage] = frozenset().union(*[operand.leaves for operand in self.operands])


@dataclass(eq=False)
class LazyTensor:
    """A view of a `storage`, or an `expression`. Storing an expression turns the tensor into a view, in place."""

    dtype: Scalar
    layout: Layout  # For an expression, the layout that it would like.
    storage: Storage | None = None
    expression: Expression | None = None
    width: Width = Width.EITHER
    stays_lazy: bool = False  # A GEMM computes it as it goes, to keep packed weights packed.
    known: KnownValues | None = None
    made_as: Any = None  # A record of how it was made, for operators that recognise a pattern.
    origin: Origin = field(default_factory=lambda: context().origin)

    def __post_init__(self) -> None:
        self.shape: Shape = self.layout.shape
        # The storages that it reads, as they were when it was made or stored.
        self.leaves = self.expression.leaves if self.expression else frozenset([self.storage] if self.storage else [])
        self.may_halve = context().halves
        self._copies: dict[Hashable, LazyTensor] = {}

    @property
    def operands(self) -> Sequence[LazyTensor]:
        return self.expression.operands if self.expression else ()

    @property
    def cost(self) -> int:
        return self.expression.cost if self.expression else 0

    @property
    def tilings(self) -> Sequence[Tiling]:
        return self.expression.tilings if self.expression else ()

    @property
    def depth(self) -> int:
        """The longest chain of expressions beneath it."""
        return self.expression.depth if self.expression else 0

    @property
    def rank(self) -> int:
        return len(self.layout.shape)

    @property
    def count(self) -> Dim:
        return self.layout.count

    @property
    def is_empty(self) -> bool:
        return self.layout.is_empty

    @property
    def storage_type(self) -> Scalar:
        """The element type that it has in memory, or would have."""
        if self.storage:
            return self.storage.type
        return F16 if self.dtype is F32 and self.width is Width.HALF and self.may_halve else self.dtype

    # While planning

    @property
    def is_constant(self) -> bool:
        return self.known is not None and self.known.is_constant

    def values(self) -> list[Any]:
        """The elements, flat, for an input that decides a shape. They may be symbolic."""
        if self.known is None:
            if self.is_empty:
                return []
            raise NeedsValues
        return self.known().items

    def ints(self) -> list[int]:
        return [int(value) for value in self.values()]

    def floats(self) -> list[float]:
        return [float(value) for value in self.values()]

    @property
    def is_weight(self) -> bool:
        """Whether this is a constant in memory, or a fixed view of one."""
        if not (self.storage and self.storage.weight):
            return False
        return not any(map(is_symbolic, (*self.shape, *self.layout.strides, self.layout.offset)))

    @property
    def array(self) -> np.ndarray | None:
        """A weight's values. The executable then depends on them."""
        return context().buffers.inspect(self.recipe) if self.is_weight else None

    @property
    def recipe(self) -> Weight:
        """A weight as this view sees it."""
        assert self.storage and self.storage.weight
        forbid_in_kernel()
        return self.storage.weight.strided(self.shape, self.layout.strides, self.layout.offset)

    # Inside a kernel

    def __getitem__(self, indices: Any) -> Value:
        """One element. The indices must be in range wherever the enclosing masks hold."""
        indices = tuple(map(as_index, indices if isinstance(indices, (tuple, list)) else [indices]))
        builder = current()
        key = (self, builder.mask, *[(index.terms, index.offset) for index in indices])
        return builder.remember(key, lambda: self._evaluate(indices))

    def _evaluate(self, indices: Indices) -> Value:
        assert len(indices) == self.rank, f"{len(indices)} indices for a tensor of rank {self.rank}"
        if self.is_empty:
            return constant(0, self.dtype)
        if self.expression:
            reduced = [Index() if type(n) is int and n == 1 else i for i, n in zip(indices, self.shape)]
            return self.expression.element(*reduced)
        assert self.storage
        return current_kernel().read(self.storage, lambda: self.layout.address(indices))

    # Storing

    def stored(self, order: Sequence[int] | None = None, type: Scalar | None = None) -> LazyTensor:
        """This tensor in memory: as `type`, and with the last axis of `order` contiguous, if given."""
        natural = type is None or type is self.storage_type
        if self.expression and natural:
            store = self.expression.store
            self._become(store(order) if store else None, order)
        inner = [axis for axis in order or () if not same(self.shape[axis], 1)][-1:]
        if self.storage and type in (None, self.storage.type) and all(map(self.layout.is_contiguous_along, inner)):
            return self
        return self.copied(self.layout.order if order is None else order, type or self.storage_type)

    def copied(self, order: Sequence[int], type: Scalar) -> LazyTensor:
        """A dense copy. Asking twice gives the same one."""
        layout = Layout.dense(self.shape, order)
        key = (key_of(layout.strides), type)
        if key not in self._copies:
            view = View(Storage(type, self.count), layout)
            self.write_to(view)
            self._copies[key] = view_of(view, self.dtype, self.width)
        return self._copies[key]

    def write_to(self, target: View) -> None:
        """Add a step that evaluates this tensor into the target."""
        if not self.is_empty:
            Fill([self], targets=[target], origin=self.origin)

    def _become(self, view: View | None, order: Sequence[int] | None) -> None:
        """Turn into `view`, or into a dense copy. Every reader then finds the stored values."""
        if view is None:
            layout = Layout.dense(self.shape, self.layout.order if order is None else order)
            view = View(Storage(self.storage_type, self.count), layout)
            copy.copy(self).write_to(view)
        self.storage, self.layout, self.expression = view.storage, view.layout, None
        self.shape, self.leaves = view.layout.shape, frozenset([view.storage])

    def cheap(self) -> LazyTensor:
        """This tensor, fit to have each element read many times."""
        if self.expression and self.expression.widens:
            self.operands[0].cheap()
            return self
        return self.stored() if self.cost > CHEAP or self.tilings else self

    def shared(self) -> LazyTensor:
        """This tensor, fit for several readers: none of them should repeat its work or its reads."""
        if self.expression and self.expression.widens:
            self.operands[0].shared()
            return self
        large = [leaf for leaf in self.leaves if 2 * typical(leaf.count) > typical(self.count)]
        return self.stored() if len(large) > 1 else self.cheap()

    def as_output(self) -> Storage:
        """A row-major storage of the tensor's own type that nothing else hands out."""
        layout = Layout.dense(self.shape)
        if not self.storage and self.storage_type is self.dtype:
            self.stored(range(self.rank))
        storage = self.storage
        reusable = storage and storage.writers and storage.type is self.dtype and not storage.is_output
        if not (storage and reusable and self.layout.same_as(layout) and same(storage.count, self.count)):
            storage = Storage(self.dtype, self.count)
            self.write_to(View(storage, layout))
        storage.is_output = True
        return storage


@dataclass(eq=False)
class Step(Producer):
    """Work that writes `targets`, and may evaluate `reads`. Fusion joins steps into kernels."""

    reads: Sequence[LazyTensor]


class Fill(Step):
    """Evaluate one lazy tensor into one target."""


def view_of(view: View, dtype: Scalar, width: Width = Width.EITHER) -> LazyTensor:
    """A tensor that reads the view. `dtype` may be wider than the storage's type."""
    return LazyTensor(dtype, view.layout, view.storage, width=width)


def width_of(operands: Sequence[LazyTensor]) -> Width:
    """The width of a result that is computed from these operands."""
    widths = [operand.width for operand in operands if operand.dtype is F32]
    return max(widths) if widths else Width.EITHER


def fit(operands: Sequence[LazyTensor], outputs: int = 1) -> None:
    """Store lazy operands until one kernel can bind all that they read, its outputs and the error word.

    Where that would not help, or would unpack a weight, `bundling` finds room later.
    """
    budget = capabilities().bindings - outputs - 1
    if all(each.depth < DEEPEST for each in operands) and sum([len(each.leaves) for each in operands]) <= budget:
        return
    for operand in sorted(operands, key=lambda each: -len(each.leaves)):
        leaves = frozenset().union(*(each.leaves for each in operands))
        helps = len(operands) > 1 and len(operand.leaves) > 1 and not operand.stays_lazy
        if operand.depth >= DEEPEST or (len(leaves) > budget and helps):
            operand.stored()


def computed(
    shape: Sequence[Dim],
    dtype: Scalar,
    element: Callable[..., Value],
    reads: Sequence[LazyTensor | None] = (),
    *,
    cost: int = 1,
    order: Sequence[int] | None = None,
    width: Width | None = None,
    **fields: Any,
) -> LazyTensor:
    """A lazy tensor whose element at (i, j, ...) is element(i, j, ...), which may index `reads`.

    `cost` is roughly the operations for one element. `order` lists the axes as they would best lie in memory.
    `fields` are the rest of its Expression.
    """
    operands = [tensor for tensor in reads if tensor is not None]
    fit(operands)
    cost += sum([operand.cost for operand in set(operands)])
    expression = Expression(element, operands, cost, **fields)
    width = width_of(operands) if width is None else width
    return LazyTensor(dtype, Layout.dense(tuple(shape), order), expression=expression, width=width)
