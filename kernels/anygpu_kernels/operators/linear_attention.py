"""Linear attention, as in Gated DeltaNet: a matrix for each head that every token decays, amends and reads."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from dataclasses import dataclass

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import ceil_div, power_of_two_above, upper_bound
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, Width
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise
from anygpu_kernels.tensor.storage import Writer
from anygpu_kernels.tensor.templates import blank, launch
from anygpu_shaders import maths
from anygpu_shaders.language import (
    F32,
    Array,
    Index,
    Value,
    as_index,
    barrier,
    combine_across,
    fma,
    loop,
    masked,
    thread_id,
    unravel,
    where,
)

from .registry import operator
from .unsupported import MICROSOFT, beyond

THREADS = 64
ROWS_PER_THREAD = 16
TOKENS_PER_LAUNCH = 16_384  # Desktop drivers reset a long kernel, and Mesa's software one ends long loops.
RULES = ("linear", "gated", "delta", "gated_delta")


@dataclass(frozen=True)
class Scan:
    """The kernel's body, for tokens from `first` on. The inputs' axes are batch, token, head and channel.

    A state's columns are independent. A few threads keep one in registers, so the state is read and written once.
    """

    q: LazyTensor
    k: LazyTensor
    v: LazyTensor
    decay: LazyTensor | None  # A factor for each of a state's rows.
    beta: LazyTensor | None  # Without it, values are added as they are. With it, the delta rule applies.
    past: LazyTensor  # Batch, head, row, column.
    scale: float
    first: int

    @property
    def sharers(self) -> int:
        """Threads for each column."""
        return min(power_of_two_above(-(-int(self.past.shape[2]) // ROWS_PER_THREAD)), THREADS)

    @property
    def grid(self) -> list:
        batch, heads, _, columns = self.past.shape
        return [batch, heads, ceil_div(columns, THREADS // self.sharers)]

    def __call__(self, number: Index, write_output: Writer, write_state: Writer) -> None:
        heads, height, width = self.past.shape[1:]
        batch, head, block = unravel(number, self.grid)
        column, part = divmod(block * THREADS + thread_id(), self.sharers)
        count = -(-int(height) // self.sharers)
        rows = [part * count + row for row in range(count)]
        # Threads beyond the last column repeat it, since all must take part in the sums.
        source = column.clamp(0, width - 1)
        state = Array(F32, count)
        state.assign([self._row(self.past, (batch, head, row, source), row) for row in rows])
        barrier()  # Without one on each side of a loop that has barriers, PoCL's compiler may abort.
        for step in loop(as_index(self.v.shape[1] - self.first).clamp(0, TOKENS_PER_LAUNCH)):
            token = step + self.first
            updated = self._updated([state[row] for row in range(count)], batch, token, head, rows, source)
            state.assign(updated)
            readers = max(int(self.q.shape[2]) // int(heads), 1)
            for reader in range(readers):
                query = self._vector(self.q, batch, token, head * self.q.shape[2] // heads + reader, rows)
                result = self._dot(query, updated) * self.scale
                with masked((part < 1) & (column < width)):
                    write_output([((batch, token, head * readers + reader, column), result)])
        barrier()
        for n, row in enumerate(rows):
            with masked((row < height) & (column < width)):
                write_state([((batch, head, row, column), state[n])])

    def _updated(
        self, state: list[Value], batch: Index, token: Index, head: Index, rows: list[Index], column: Index
    ) -> list[Value]:
        key = self._vector(self.k, batch, token, head * self.k.shape[2] // self.v.shape[2], rows)
        value = self.v[batch, token, head, column].to(F32)
        if self.decay:
            state = list(map(python.mul, state, self._vector(self.decay, batch, token, head, rows)))
        if self.beta:
            value = (value - self._dot(key, state)) * self.beta[batch, token, head].to(F32)
        return [fma(entry, value, old) for entry, old in zip(key, state)]

    def _vector(self, x: LazyTensor, batch: Index, token: Index, head: Index, rows: list[Index]) -> list[Value]:
        return [self._row(x, (batch, token, head, row), row) for row in rows]

    def _row(self, x: LazyTensor, indices: Sequence[Index], row: Index) -> Value:
        """Zero beyond the state's last row."""
        with masked(inside := row < self.past.shape[2]):
            value = x[indices].to(F32)
        return where(inside, value, 0)

    def _dot(self, vector: list[Value], state: list[Value]) -> Value:
        own = vector[0] * state[0]
        for entry, old in zip(vector[1:], state[1:]):
            own = fma(entry, old, own)
        return combine_across([own], python.add, self.sharers)[0]


def _in_heads(x: LazyTensor, like: LazyTensor, heads: int, width: int, role: str) -> LazyTensor:
    if heads < 1 or width < 1 or x.shape != (*like.shape[:2], heads * width):
        raise Error(f"its {role} of shape {list(x.shape)} does not fit its heads and queries of {list(like.shape)}")
    return reshape(x.stored(range(3)), [*x.shape[:2], heads, width])


def _decay_factors(decay: LazyTensor, q: LazyTensor, heads: int, height: int) -> LazyTensor:
    """From logarithms, for each head or for each row."""
    # Their errors compound from token to token.
    factors = pointwise(lambda value: maths.exp(value.to(F32)), decay, dtype=F32, cost=COSTLY, width=Width.WHOLE)
    factors = _in_heads(factors, q, heads, 1 if decay.shape[-1:] == (heads,) else height, "decay")
    return broadcast_to(factors, [*q.shape[:2], heads, height])


@operator("LinearAttention", domain=MICROSOFT, unsupported=beyond(6, 2, state_window=[0]))
def linear_attention(
    q: LazyTensor,
    k: LazyTensor,
    v: LazyTensor,
    past: LazyTensor | None = None,
    decay: LazyTensor | None = None,
    beta: LazyTensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,  # Only a hint.
    scale: float = 0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[LazyTensor, LazyTensor]:
    if update_rule not in RULES:
        raise Error(f"update_rule must be one of {', '.join(RULES)}, not {update_rule!r}")
    if ("gated" in update_rule and not decay) or ("delta" in update_rule and not beta):
        raise Error(f"update_rule={update_rule!r} lacks its decay or its beta")
    fewer, more = sorted([q_num_heads, kv_num_heads])
    if any(x.rank != 3 for x in (q, k, v)) or fewer < 1 or more % fewer:
        raise Error(f"{q_num_heads} heads of {list(q.shape)} cannot read {kv_num_heads} heads of {list(v.shape)}")
    height, width = int(q.shape[2]) // q_num_heads, int(v.shape[2]) // kv_num_heads
    queries, values = _in_heads(q, q, q_num_heads, height, "query"), _in_heads(v, q, kv_num_heads, width, "value")
    keys = _in_heads(k, q, int(k.shape[2]) // height, height, "key")
    shape = (q.shape[0], kv_num_heads, height, width)
    if kv_num_heads % keys.shape[2] or (past and past.shape != shape):
        raise Error(f"its keys or its past state do not fit a state of shape {list(shape)}")
    factors = _decay_factors(decay, q, kv_num_heads, height) if decay and "gated" in update_rule else None
    rates = broadcast_to(beta.stored(), values.shape[:3]) if beta and "delta" in update_rule else None

    state = past or broadcast_to(from_array(0, q.dtype), shape)
    dtype, output = state.dtype, blank([*q.shape[:2], more, width], q.dtype, width=Width.HALF)
    for first in range(0, upper_bound(q.shape[1]), TOKENS_PER_LAUNCH):
        scan = Scan(queries, keys, values, factors, rates, state, scale or height**-0.5, first)
        is_last = first + TOKENS_PER_LAUNCH >= upper_bound(q.shape[1])
        reads, state = [queries, keys, values, factors, rates, state], blank(shape, dtype if is_last else F32)
        batch, heads, blocks = scan.grid
        launch("linear_attention", reads, [output, state], batch * heads * blocks, THREADS, scan)
    return reshape(output, [*q.shape[:2], more * width]), convert(state, dtype)
