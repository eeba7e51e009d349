"""Letting outputs take over the memory of donated inputs, where no reader of the old values can tell."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from anygpu_kernels.tensor.lazy import Step
from anygpu_kernels.tensor.steps import Copy, steps_writing
from anygpu_kernels.tensor.storage import Storage


def drop_copies(outputs: Sequence[Storage], readers: Mapping[Storage, set[Step]]) -> set[Step]:
    """Drop each copy of a donated input that nothing else reads. Kernels then amend the input in place."""
    dropped: set[Step] = set()
    for output, donor in _offers(outputs):
        first = steps_writing(output)[0]
        if isinstance(first, Copy) and readers.get(donor, set()) <= {first}:
            output.donor = donor
            output.writers.remove(first)
            dropped.add(first)
    return dropped


def reuse_spent(
    outputs: Sequence[Storage], readers: Mapping[Storage, set[Step]], positions: Mapping[Step, int]
) -> None:
    """Write an output over a donated input whose last reader runs before the output's first writer."""
    for output, donor in _offers(outputs):
        first = min(positions[step] for step in steps_writing(output))
        if all(positions[step] < first for step in readers.get(donor, ())):
            output.donor = donor


def _offers(outputs: Sequence[Storage]) -> Iterator[tuple[Storage, Storage]]:
    """Each output that still has its own memory, with the donated input that it would like, if that is still free."""
    for output in outputs:
        donor = output.replaces
        is_offered = donor and donor.is_donated and output.writers and not output.donor
        if donor and is_offered and not any(other.donor is donor for other in outputs):
            yield output, donor
