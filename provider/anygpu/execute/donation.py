"""Donation: a caller gives up a tensor, so that the run may write its results into that memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from anygpu.device.transfers import Tensor
from anygpu_graph.errors import Error

GONE = "was donated to a run, which may have overwritten it"


class Donated(Tensor):
    """What a tensor becomes once it is donated. It holds no memory."""

    __slots__ = ()

    def numpy(self) -> NoReturn:
        raise Error(f"the tensor {GONE}")


def give_up(tensor: Tensor) -> None:
    if type(tensor) is Tensor:
        tensor.__class__ = Donated
        tensor._download = None
        del tensor._allocation


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The device tensors among some values, and in those that are sequences."""
    for value in values:
        if type(value) is Tensor:
            yield value
        elif isinstance(value, list):
            yield from tensors_in(value)


def check_donations(names: Iterable[str], inputs: Mapping[str, int], values: Mapping[int, Any]) -> tuple[int, ...]:
    """The values that the run may overwrite. An array that is named is only uploaded, so there is nothing to give."""
    donated = set()
    for name in names:
        if name not in inputs:
            raise Error(f"cannot donate {name!r}: it is none of the inputs that are fed")
        if type(values[inputs[name]]) is Tensor:
            donated.add(inputs[name])
    uses = Counter(given._allocation for given in tensors_in(values.values()))
    for name, value in inputs.items():
        if value in donated and uses[values[value]._allocation] > 1:
            raise Error(f"cannot donate {name!r}: the same tensor is fed as another input too")
    return tuple(sorted(donated))
