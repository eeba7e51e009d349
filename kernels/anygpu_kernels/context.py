"""The planning context: what operators and the code generator know of the device and the present node."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from anygpu_graph.naming import node_text
from anygpu_graph.symbolic.sizes import Dim
from anygpu_graph.weights.buffers import Buffers
from anygpu_shaders.ir.architectures import MatrixInstruction
from anygpu_shaders.language import Capabilities

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """The model's node that a tensor or a step comes from."""

    name: str
    op_type: str
    domain: str = ""

    def __str__(self) -> str:
        return node_text(self.domain, self.op_type, self.name)


@dataclass
class Context:
    """The state of one segment's compilation."""

    capabilities: Capabilities
    choose: Callable[[str, int], int]  # Given a problem's key and how many candidates it has, picks one.
    run_number: Callable[[], Dim] = int  # Gives a size that is one larger on each run, for random numbers.
    buffers: Buffers = field(default_factory=Buffers)  # Where the model's weights lie.
    fresh_seed: Callable[[], Sequence[Any]] = list  # Gives items that no other node or session has.
    halves: bool = False  # Whether the present node may keep float32 tensors as float16.
    origin: Origin = Origin("", "")
    choice: str | None = None  # The key of the choice that new steps are timed for.
    made: dict[Hashable, Any] = field(default_factory=dict)  # What `once` has made.
    probe: Callable[[], MatrixInstruction | None] | None = None  # Tries the matrix instruction, if that is still to do.
    probe_integers: Callable[[], MatrixInstruction | None] = lambda: None  # Gives the one for bytes, if it works.


_context: ContextVar[Context] = ContextVar("context")
context = _context.get


def capabilities() -> Capabilities:
    return context().capabilities


def once(key: Hashable, make: Callable[[], T]) -> T:
    """What the plan's first call with this key made. Layers share work on their common inputs this way."""
    made = context().made
    try:
        return made[key]
    except KeyError:
        pass
    return made.setdefault(key, make())


def matrix_instruction() -> MatrixInstruction | None:
    """The device's, as far as it works. Trying it takes a kernel, so ask only with float16 operands in hand."""
    state = context()
    if state.probe and state.capabilities.matrix:
        state.capabilities = replace(state.capabilities, matrix=state.probe())
        state.probe = None
    return state.capabilities.matrix


def integer_matrix_instruction() -> MatrixInstruction | None:
    """The same, for operands of signed bytes."""
    return once(integer_matrix_instruction, context().probe_integers)


@contextmanager
def planning(state: Context) -> Iterator[Context]:
    """Make `state` the context of this thread, for the block."""
    token = _context.set(state)
    try:
        yield state
    finally:
        _context.reset(token)


@contextmanager
def tuned(key: str, candidates: Sequence[T]) -> Iterator[T]:
    """Yield the first candidate, or the one that tuning found faster for the steps made in the block."""
    state, distinct = context(), list(dict.fromkeys(candidates))
    outer, state.choice = state.choice, key
    try:
        yield distinct[state.choose(key, len(distinct))]
    finally:
        state.choice = outer
