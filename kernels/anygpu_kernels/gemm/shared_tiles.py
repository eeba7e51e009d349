"""The loader: it moves a block of one operand from a tensor, through registers, into shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygpu_graph.symbolic.sizes import Dim, same
from anygpu_graph.symbolic.windows import Window
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_shaders.ir.architectures import MatrixInstruction, Use
from anygpu_shaders.ir.tree import Op, current
from anygpu_shaders.language import (
    F16,
    Index,
    Scalar,
    Value,
    barrier,
    cooperative,
    loop,
    masked,
    postponed,
    shared,
    thread_id,
    unravel,
    when,
    where,
)

from .operands import is_movement

Fetched = list[tuple[Value, list[tuple[Index, Index, Value]]]]
BANKS = 32  # Of shared memory, a word wide.


class Image(NamedTuple):
    """A convolution's input, of shape (N, C, ...) with channels last in memory, and the windows over it."""

    tensor: LazyTensor
    windows: Sequence[Window]


@dataclass(frozen=True)
class Operand:
    """A tensor of shape (batch..., outer, K), where the product sums over K."""

    tensor: LazyTensor
    zero_when_masked: bool = False  # It is nothing but loads, so masking it gives zeros with no more work.
    image: Image | None = None  # Its rows are the windows over this.

    @property
    def outer(self) -> Dim:
        return self.tensor.shape[-2]

    @property
    def k(self) -> Dim:
        return self.tensor.shape[-1]

    @property
    def k_major(self) -> bool:
        """Whether neighbours in memory are neighbours in K."""
        order = self.tensor.layout.order
        return order.index(self.tensor.rank - 1) > order.index(self.tensor.rank - 2)

    @property
    def gathers(self) -> bool:
        """Whether it takes work to find an element, as in a convolution's windows."""
        return self.tensor.cost > 0 and not _is_only_loads(self.tensor)

    def element(self, batch: Index, outer: Index, k: Index) -> Value:
        """Zero beyond the tensor's edges."""
        inside = (outer < self.outer) & (k < self.k)
        with masked(inside):
            value = self.tensor[(*unravel(batch, self.tensor.shape[:-2]), outer, k)]
        return value if self.zero_when_masked or _is_only_loads(self.tensor) else where(inside, value, 0)


def mma_k_major(operand: Operand) -> bool:
    """Whether K runs along the shared tile from which a matrix instruction reads this operand."""
    return operand.k_major or cooperative.instruction().loads_k_major


def _is_only_loads(x: LazyTensor) -> bool:
    return bool(x.storage) or (is_movement(x) and _is_only_loads(x.operands[0]))


def shared_tile_bytes(type: Scalar, outer: int, k: int, k_major: bool) -> int:
    lines, length = (outer, k) if k_major else (k, outer)
    return lines * (length * type.bytes + 16)


def exchange_bytes(matrix: MatrixInstruction | None, subgroups: int) -> int:
    """The shared memory through which cooperative matrices reach their lanes, if they must."""
    return subgroups * cooperative.EXCHANGE_BYTES if matrix and matrix.needs_exchange else 0


class SharedTile:
    """A block in shared memory. Each line has a spare vector, which avoids bank conflicts.

    Its stages hold several blocks, one after another in K.
    """

    def __init__(self, type: Scalar, outer: int, k: int, k_major: bool, stages: int = 1) -> None:
        self.type, self.outer, self.k, self.k_major = type, outer, k, k_major
        self.lanes = 16 // type.bytes
        self.pitch = (stages * k if k_major else outer) + self.lanes
        self.memory = shared(type, shared_tile_bytes(type, outer, stages * k, k_major) // type.bytes)
        self.source_line: Callable[[Index], Index] = lambda line: line  # Lets an accumulator permute the lines.

    def position(self, outer: Any, k: Any) -> Index:
        line, place = (outer, k) if self.k_major else (k, outer)
        return Index() + line * self.pitch + place

    def fetch(self, operand: Operand, batch: Index, first_outer: Any, first_k: Any) -> Fetched:
        """Start loading this thread's share of a block."""
        # Float16 that is transposed on its way moves in pairs along K, so that it is stored as whole words.
        in_pairs = self.type is F16 and self.k_major and not operand.k_major
        count, fetched = self.outer * self.k // (self.lanes * (2 if in_pairs else 1)), []
        for start in range(0, count, current().workgroup_size):
            number = thread_id() + start
            places = self._pairs(number) if in_pairs else self._vector(number, operand.k_major)
            with masked(exists := number < count):
                values = [
                    (outer, k, operand.element(batch, self.source_line(outer) + first_outer, k + first_k))
                    for outer, k in places
                ]
            fetched.append((exists, values))
        return fetched

    def _vector(self, number: Index, k_major: bool) -> list[tuple[Index, Index]]:
        """Neighbouring threads take neighbouring vectors of the tensor."""
        line, vector = divmod(number, (self.k if k_major else self.outer) // self.lanes)
        places = [vector * self.lanes + lane for lane in range(self.lanes)]
        return [(line, place) if k_major else (place, line) for place in places]

    def _pairs(self, number: Index) -> list[tuple[Index, Index]]:
        """Two vectors of the tensor. Neighbouring threads go along K, which spreads their stores over the banks."""
        vector, pair = divmod(number, self.k // 2)
        return [(vector * self.lanes + lane, 2 * pair + side) for side in (0, 1) for lane in range(self.lanes)]

    def put(self, fetched: Fetched, stage: Any = 0) -> None:
        start = self.position(0, stage * self.k)
        for exists, values in fetched:
            with when(exists):
                self.memory.store((start + self.position(o, d), value.to(self.type)) for o, d, value in values)

    def matrices(self, use: Use, first: Index, count: int, k: Any) -> Iterator[Op]:
        """Neighbouring cooperative matrices at one K. Each is loaded when it is asked for."""
        for number in range(count):
            start = self.position(first + number * cooperative.instruction().extent(use)[0], k)
            yield cooperative.load(use, self.memory, start, self.pitch, column_major=self.k_major == (use == "b"))


class SkewedTile(SharedTile):
    """A tile of words that lies along `outer`, and is filled from vectors along K.

    Such vectors start four lines apart, where a spare vector on each line would put every other one in the same banks.
    """

    def __init__(self, type: Scalar, outer: int, k: int) -> None:
        super().__init__(type, outer, k, k_major=False)
        self.skew = max(BANKS // k, 1) * self.lanes

    def position(self, outer: Any, k: Any) -> Index:
        line = Index() + k
        return line * self.outer + line // self.lanes * self.skew + outer


def prefetching(
    tiles: Sequence[SharedTile],
    fetch: Callable[[Index], list[Fetched]],
    iterations: Dim | Index,
    loads_first: bool = False,
) -> Iterator[Index]:
    """A main loop whose body finds its blocks in the shared tiles, while the next iteration's loads are in flight.

    A second stage would save a barrier, but it measured no faster: compilers then move the stores, and their wait,
    into the arithmetic. `loads_first` puts the loads before the barrier that starts an iteration.
    """

    def put(fetched: list[Fetched]) -> None:
        for tile, values in zip(tiles, fetched):
            tile.put(values)
        if not loads_first:
            barrier()

    is_single = not isinstance(iterations, Index) and same(iterations, 1)
    put(fetch(Index()))
    for iteration in loop(iterations):
        # Knowing that the next iteration exists lets its loads share this one mask, where the blocks are whole.
        with masked(iteration + 1 < iterations), postponed() as finish_fetching:
            upcoming = [] if is_single else fetch(Index.of(Value((iteration + 1).op), 0, iteration.bounds[1]))
        if loads_first:
            barrier()
        yield iteration
        if upcoming:
            barrier()
            finish_fetching()
            put(upcoming)
    if loads_first and not is_single:
        barrier()  # Either way, the tiles are at rest when it ends.


def fetching(
    tiles: Sequence[SharedTile], fetch: Callable[[Index], list[Fetched]], iterations: Dim | Index
) -> Iterator[Index]:
    """The same loop with no loads in flight, which saves their registers. Other workgroups must hide the wait."""
    for iteration in loop(iterations):
        for tile, values in zip(tiles, fetch(iteration)):
            tile.put(values)
        barrier()
        yield iteration
        barrier()
