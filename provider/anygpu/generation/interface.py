"""A decoder's inputs and outputs, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Role = Literal["tokens", "mask", "positions", "has_past", "one"]
StateKind = Literal["fixed", "growing", "recurrent"]


@dataclass(frozen=True)
class State:
    """A tensor that one step hands to the next.

    A fixed KV cache has room for the longest sequence, and a growing one is as long as the sequence so far. Both
    can be rewound. A recurrent state sums up all the tokens, so it cannot.
    """

    past: str
    present: str
    kind: StateKind
    dtype: str
    shape: list[int | None]  # None marks the axis of tokens.
    window: int = 0  # The least capacity of a sliding-window cache.


@dataclass(frozen=True)
class Decoder:
    inputs: list[tuple[str, Role, str, int]]  # Name, role, type and rank of those that are no state.
    logits: str
    states: list[State]
    vocabulary: int
    longest: int | None  # The most tokens that the graph allows.
    growing_sizes: list[str]  # The names of the dynamic sizes that follow the sequence's length.
    takes_padded_mask: bool  # Zeros after the sequence change nothing, so the mask's shape need never change.
