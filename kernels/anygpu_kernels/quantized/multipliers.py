"""The multipliers of the quantised GEMV. Each takes dot products of a lane's chunks of codes with the activations.

A multiplier keeps the activations in shared memory, in the form that its instruction reads.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from anygpu_shaders import maths
from anygpu_shaders.language import F16, F32, I8, I32, U32, Index, Value, constant, fma, shared, thread_id, when, where
from anygpu_shaders.language.conversions import dot_bytes, pack

from . import mma
from .chunks import Chunk
from .mma import QUAD, WARP, halves_of
from .weight import QuantizedWeight

TINY = 1e-30  # Smaller activations count as zero where they become integers.


class Multiplier(ABC):
    """It holds `chunks` chunks of `length` activations, for each of `rows`."""

    element_bytes: int  # Of shared memory, for each activation.

    def __init__(self, weight: QuantizedWeight, length: int, chunks: int, rows: int) -> None:
        self.weight, self.length, self.chunks, self.rows = weight, length, chunks, rows

    @staticmethod
    def run_length(weight: QuantizedWeight, length: int) -> int:
        """How many consecutive activations one thread stages."""
        return max(8, weight.codes_per_word)

    @abstractmethod
    def stage(self, row: int, start: Index, values: Sequence[Value]) -> None:
        """Put a run of activations in shared memory."""

    @abstractmethod
    def dots(self, number: Index, chunks: Sequence[Chunk]) -> list[list[Value]]:
        """For each chunk and each row, the sum of (code - zero point) * activation over staged chunk `number`."""


class ScalarMultiplier(Multiplier):
    """Float32 multiply-adds, for any GPU. Each code is decoded once for all rows."""

    element_bytes = 5

    def __init__(self, weight: QuantizedWeight, length: int, chunks: int, rows: int) -> None:
        super().__init__(weight, length, chunks, rows)
        self.pitch = length + 4 if length >= 16 else length  # The lanes of a quad then read different banks.
        self.memory = shared(F32, rows * chunks * self.pitch)

    def _position(self, row: int, number: Index, offset: Index | int) -> Index:
        return (number + row * self.chunks) * self.pitch + offset

    def stage(self, row: int, start: Index, values: Sequence[Value]) -> None:
        number, first = divmod(start, self.length)
        self.memory.store((self._position(row, number, first + n), value) for n, value in enumerate(values))

    def dots(self, number: Index, chunks: Sequence[Chunk]) -> list[list[Value]]:
        sums = [[constant(0, F32)] * self.rows for _ in chunks]
        for offset in range(self.length):
            word, position = divmod(offset, self.weight.codes_per_word)
            activations = [self.memory[self._position(row, number, offset)] for row in range(self.rows)]
            for n, chunk in enumerate(chunks):
                code = self.weight.decode(chunk.words[word], Index((), position), chunk.zero)
                sums[n] = [fma(code, activation, total) for activation, total in zip(activations, sums[n])]
        return sums


class IntegerMultiplier(Multiplier):
    """Dot products of four bytes, for models that allow their activations to be rounded to integers.

    A chunk's activations get one step, and are kept as 16 bits in two planes of bytes. That takes twice the dot
    products of 8 bits, which a GEMV has time for, and is 256 times as exact.
    """

    element_bytes = 3
    LARGEST = 127 * 256 + 127

    def __init__(self, weight: QuantizedWeight, length: int, chunks: int, rows: int) -> None:
        super().__init__(weight, length, chunks, rows)
        self.pitch = length // 2 + 4  # Words: the two planes, and a vector for the step and the sum.
        self.memory = shared(U32, rows * chunks * self.pitch)

    @staticmethod
    def run_length(weight: QuantizedWeight, length: int) -> int:
        return length

    def stage(self, row: int, start: Index, values: Sequence[Value]) -> None:
        """A mask selects one code of each byte, so a word holds the activations of those four."""
        largest = functools.reduce(maths.maximum, map(abs, values))
        inverse = where(largest > TINY, self.LARGEST / largest, 0)
        whole = [maths.round_even(value * inverse).to(I32) for value in values]
        per_byte, per_word = 8 // self.weight.bits, self.weight.codes_per_word
        firsts = [word + field for word in range(0, self.length, per_word) for field in range(per_byte)]
        low = [whole[first + byte * per_byte] for first in firsts for byte in range(4)]
        high = [value + 128 >> 8 for value in low]
        step, total = largest * (1 / self.LARGEST), sum(whole[1:], whole[0]).to(F32)
        words = [*pack(low, I8), *pack(high, I8), *pack([step, total], F32)]
        first = (start // self.length + row * self.chunks) * self.pitch
        self.memory.store((first + n, word) for n, word in enumerate(words))

    def dots(self, number: Index, chunks: Sequence[Chunk]) -> list[list[Value]]:
        bits, count = self.weight.bits, self.length // 4
        offset = 128 if bits == 8 else 0  # Whole bytes are made signed.
        mask, flip = ((1 << bits) - 1) * 0x0101_0101, offset * 0x0101_0101
        results: list[list[Value]] = [[] for _ in chunks]
        for row in range(self.rows):
            *words, step, total = (
                self.memory[(number + row * self.chunks) * self.pitch + n] for n in range(2 * count + 2)
            )
            for chunk, found in zip(chunks, results):
                codes = [word >> shift & mask ^ flip for word in chunk.words for shift in range(0, 8, bits)]
                low, high = (_integer_dot(codes, plane) for plane in (words[:count], words[count:]))
                centred = fma(offset - chunk.zero, total.bitcast(F32), (high * 256 + low).to(F32))
                found.append(centred * step.bitcast(F32))
        return results


def _integer_dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = constant(0, I32)
    for a, b in zip(left, right):
        total = dot_bytes(a, b, total)
    return total


class MmaMultiplier(Multiplier):
    """NVIDIA's tensor cores, which take about one instruction for each code where float32 takes three.

    Masking a word leaves two codes that are already float16 subnormals, and these are A. The lanes of a quad hold
    different blocks, whose sums must stay apart until they are scaled. So B gives each lane columns of its own, which
    are zero at the other lanes' places, and the lane's accumulators then hold its own dot products.
    """

    element_bytes = 3

    def __init__(self, weight: QuantizedWeight, length: int, chunks: int, rows: int) -> None:
        super().__init__(weight, length, chunks, rows)
        self.run = self.run_length(weight, length)
        self.pitch = chunks * length + 8
        self.halves = shared(F16, rows * self.pitch + length)  # It ends with a chunk of zeros.
        self.run_sums = shared(F32, rows * chunks * length // self.run)  # The zero points multiply these.
        with when(thread_id() < length // 8):
            self.halves.store((rows * self.pitch + thread_id() * 8 + n, 0.0) for n in range(8))

    def stage(self, row: int, start: Index, values: Sequence[Value]) -> None:
        """Codes that one mask selects lie half a word apart, so their activations are stored as pairs."""
        half = self.weight.codes_per_word // 2
        firsts = [word + n for word in range(0, len(values), 2 * half) for n in range(half)]
        words = pack([values[first + side * half] for first in firsts for side in range(2)], F16)
        rounded = halves_of(words)
        self.halves.store((start + row * self.pitch + n, value) for n, value in enumerate(rounded))
        self.run_sums[(start + row * self.chunks * self.length) // self.run] = sum(rounded[1:], rounded[0])

    def dots(self, number: Index, chunks: Sequence[Chunk]) -> list[list[Value]]:
        activations = [self._activations(number, row) for row in range(0, self.rows, 2)]
        totals = [self._total(row, number) for row in range(self.rows)]
        unit = 2.0 ** (16 + self.weight.bits)  # The inverse of what a code of 1 stands for.
        results = []
        for pair in zip(chunks[::2], chunks[1::2], strict=True):
            codes = [self._subnormals(chunk) for chunk in pair]
            products = [_multiply(codes, activations[start : start + 2]) for start in range(0, len(activations), 2)]
            for line, chunk in enumerate(pair):
                own = [value for sums in products for value in sums[4 * line : 4 * line + 4]]
                results.append([fma(value, unit, -chunk.zero * total) for value, total in zip(own, totals)])
        return results

    def _subnormals(self, chunk: Chunk) -> list[Value]:
        """Pairs of codes, each moved to the top of its half's low byte."""
        bits = self.weight.bits
        mask = ((1 << bits) - 1 << 8 - bits) * 0x0001_0001
        shifts = [field - (8 - bits) for field in range(0, 16, bits)]
        return [(word >> shift if shift >= 0 else word << -shift) & mask for word in chunk.words for shift in shifts]

    def _activations(self, number: Index, first_row: int) -> list[Value]:
        """This lane's words of B. Column n belongs to lane n // 2 of each quad, and to row n % 2."""
        column, lane = divmod(thread_id() % WARP, QUAD)
        row = column % 2 + first_row if first_row + 1 < self.rows else first_row
        own, zeros = (row * self.pitch + number * self.length) // 8, self.rows * self.pitch // 8
        start = Index.of(where(column // 2 == lane, own, zeros), 0, zeros) * 8
        return pack([self.halves[start + n] for n in range(self.length)], F16)

    def _total(self, row: int, number: Index) -> Value:
        runs = self.length // self.run
        parts = [self.run_sums[(number + row * self.chunks) * runs + n] for n in range(runs)]
        return sum(parts[1:], parts[0])


def _multiply(a: Sequence[Sequence[Value]], b: Sequence[Sequence[Value]]) -> list[Value]:
    """A lane's elements of A B, from its words of two lines of each. If B has only one, that serves twice."""
    sums = mma.Accumulators(1)
    for start in range(0, len(a[0]), 2):
        sums.add(0, *([*lines[0][start : start + 2], *lines[-1][start : start + 2]] for lines in (a, b)))
    return sums.elements(0)
