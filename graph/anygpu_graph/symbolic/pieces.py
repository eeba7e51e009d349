"""Positions in a sequence, and the lengths of a split's pieces. The compiler and the runtime check them alike."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu_graph.errors import Error

from .sizes import Dim


def item_position(position: Dim, length: Dim, last: Dim) -> Dim:
    """A position that may count from the end, as one from the start. It may be `last` at the most."""
    if not -length <= position <= last:
        raise Error(f"position {position!r} is out of range for a sequence of {length!r} tensors")
    return position + length if position < 0 else position


def check_lengths(size: Dim, lengths: Sequence[Dim], rank: int) -> None:
    """SplitToSequence takes a scalar, which is the length of every piece but the last, or a list of all lengths."""
    fits = lengths[0] > 0 if rank == 0 else rank == 1 and min(lengths, default=0) >= 0 and sum(lengths) == size
    if not fits:
        raise Error(f"cannot split {size!r} elements into pieces of lengths {list(lengths)}")
