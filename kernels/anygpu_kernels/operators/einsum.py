"""Einsum: diagonals are views, sums are reductions, and each pair of operands is one batched GEMM."""

from __future__ import annotations

import itertools
import operator as python
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from anygpu_graph.equations import TERM, split_equation
from anygpu_graph.errors import Error
from anygpu_graph.symbolic import shapes
from anygpu_graph.symbolic.sizes import Dim, product, typical
from anygpu_kernels.matmul import matmul
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, permute, reshape
from anygpu_kernels.tensor.pointwise import convert, pointwise, widened

from .arguments import of_one_type
from .reducing import total
from .registry import operator

Label = str | int  # A letter, or the place of an axis under the ellipsis, counted from the end.


class Term(NamedTuple):
    tensor: LazyTensor
    labels: list[Label]

    def arranged(self, *groups: Sequence[Label]) -> LazyTensor:
        """With one axis for each group of labels; those that it lacks count for nothing."""
        order = [[self.labels.index(label) for label in group if label in self.labels] for group in groups]
        moved = permute(self.tensor, [axis for axes in order for axis in axes])
        return reshape(moved, [product(self.tensor.shape[axis] for axis in axes) for axes in order])


@operator("Einsum")
def einsum(*operands: LazyTensor, equation: str) -> LazyTensor:
    labelled, output = _parse(equation, [operand.rank for operand in of_one_type(*operands)])
    sizes: dict[Label, Dim] = {}
    for operand, labels in zip(operands, labelled):
        for label, size in zip(labels, operand.shape):
            (sizes[label],) = shapes.broadcast((sizes.get(label, 1),), (size,))
    terms = [_distinct(operand, labels, sizes) for operand, labels in zip(operands, labelled)]

    def needed(others: Sequence[Term]) -> set[Label]:
        return {*output, *(label for term in others for label in term.labels)}

    def others(pair: Collection[int]) -> list[Term]:
        return [term for number, term in enumerate(terms) if number not in pair]

    def result_size(pair: tuple[int, int]) -> int:
        kept = {*terms[pair[0]].labels, *terms[pair[1]].labels} & needed(others(pair))
        return typical(product(sizes[label] for label in kept))

    terms = [_summed(term, needed(others([number]))) for number, term in enumerate(terms)]
    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=result_size)
        terms = [_contracted(terms[pair[0]], terms[pair[1]], needed(others(pair)), sizes), *others(pair)]
    return broadcast_to(terms[0].arranged(*([label] for label in output)), [sizes[label] for label in output])


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    problem = Error(f"the equation {equation!r} does not fit operands of ranks {list(ranks)}")

    def labels_of(text: str, hidden: int) -> list[Label]:
        match = TERM.fullmatch(text)
        if not match:
            raise problem
        return [*match[1], *(range(-hidden, 0) if match[2] else ()), *match[3]]

    texts, result = split_equation(equation)
    inputs = [labels_of(text, rank - len(text.replace("...", ""))) for text, rank in zip(texts, ranks)]
    counts = Counter(label for labels in inputs for label in labels)
    lone = sorted(label for label, count in counts.items() if isinstance(label, str) and count == 1)
    result = "..." + "".join(lone) if result is None else result
    output = labels_of(result, sum(isinstance(label, int) for label in counts))
    if len(texts) != len(ranks) or list(map(len, inputs)) != list(ranks) or Counter(output) - Counter(set(counts)):
        raise problem
    return inputs, output


def _distinct(x: LazyTensor, labels: list[Label], sizes: dict[Label, Dim]) -> Term:
    """Take the diagonal of axes that share a label, and drop those of size one, which may be broadcast."""
    if any(x.shape[labels.index(label)] != size for label, size in zip(labels, x.shape)):
        raise Error(f"a tensor of shape {list(x.shape)} has no diagonal along the axes that share a letter")
    kept = list(dict.fromkeys(label for label, size in zip(labels, x.shape) if size != 1))
    if len(set(labels)) == len(labels):
        return Term(reshape(x, [size for size in x.shape if size != 1]), kept)
    diagonal = computed(
        [sizes[label] for label in kept],
        x.dtype,
        lambda *indices: x[[indices[kept.index(label)] if label in kept else 0 for label in labels]],
        [x],
    )
    return Term(diagonal, kept)


def _summed(term: Term, needed: Collection[Label]) -> Term:
    x, axes = term.tensor, [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    summed = reshape(total(widened(x), axes), [size for axis, size in enumerate(x.shape) if axis not in axes])
    return Term(convert(summed, x.dtype), [label for label in term.labels if label in needed])


def _contracted(a: Term, b: Term, needed: Collection[Label], sizes: dict[Label, Dim]) -> Term:
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = ([label for label in shared if (label in needed) is kept] for kept in (True, False))
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    labels, apart = [*batch, *rows, *columns], [[label] for label in batch]
    if summed:
        result = convert(matmul(a.arranged(*apart, rows, summed), b.arranged(*apart, summed, columns)), a.tensor.dtype)
        return Term(reshape(result, [sizes[label] for label in labels]), labels)
    return Term(pointwise(python.mul, *(term.arranged(*([label] for label in labels)) for term in (a, b))), labels)
