"""Chunks: what a lane loads of a quantised weight at one time. Each is up to 16 bytes of one block of one column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu_shaders.language import F32, U32, Array, Index, Value, paced

from .weight import QuantizedWeight


class Chunk(NamedTuple):
    words: Sequence[Value]
    scale: Value
    zero: Value


def chunk_words(weight: QuantizedWeight) -> int:
    """The most words that a lane can load at once and still need only one scale, or 0 if they are too few."""
    for words in (4, 2, 1):
        length = words * weight.codes_per_word
        within_block = weight.block_size % length == 0 or weight.block_size >= weight.k
        if within_block and length >= 8 and int(weight.words.shape[-1]) % words == 0:
            return words
    return 0


def load_chunk(weight: QuantizedWeight, column: Sequence[Index], number: Index, words: int) -> Chunk:
    """Start loading a column's chunk. One beyond the last repeats it, and must meet activations of zero."""
    length = words * weight.codes_per_word
    number = number.clamp(0, (weight.k - 1) // length)
    block = (*column, number * length // weight.block_size)
    with paced():
        codes = [weight.words[(*column, number * words + n)] for n in range(words)]
        return Chunk(codes, weight.scales[block].to(F32), weight.zeros[block].to(F32))


class HeldChunks:
    """Chunks that one iteration of a loop loads for the next, so that loads are always in flight."""

    def __init__(self, first: Sequence[Chunk]) -> None:
        self._count, self._size = len(first), len(first[0].words) + 2
        self._registers = Array(U32, self._count * self._size)
        self.assign(first)

    def assign(self, chunks: Sequence[Chunk]) -> None:
        self._registers.assign(
            [value.bitcast(U32) for each in chunks for value in (*each.words, each.scale, each.zero)]
        )

    def chunks(self) -> list[Chunk]:
        rows = [[self._registers[n * self._size + word] for word in range(self._size)] for n in range(self._count)]
        return [Chunk(words, scale.bitcast(F32), zero.bitcast(F32)) for *words, scale, zero in rows]
