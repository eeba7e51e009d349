"""A model's inputs and outputs, and checking what a caller feeds against them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.device.transfers import DeviceMemory, Tensor
from anygpu.executable.module import Interface, Port
from anygpu_graph.errors import Error, Unsupported, reported_as
from anygpu_graph.limits import MOST_ELEMENTS
from anygpu_shaders.ir.types import SCALARS

from .donation import GONE, Donated

NO_NUMBERS = "only an array of numbers can be uploaded"


@dataclass(frozen=True)
class Argument:
    """An input or an output, as onnxruntime describes it."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """A model's descriptive fields, under onnxruntime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def argument_of(port: Port) -> Argument:
    return Argument(port.name, port.type, list(port.dims or ()))


def check_count(what: str, shape: tuple[int, ...]) -> None:
    if (count := math.prod(shape)) > MOST_ELEMENTS:
        raise Error(f"{what} is too large: it has {count:,} elements, and a tensor holds at most {MOST_ELEMENTS:,}")


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def uploadable(given: Any) -> np.ndarray:
    """An array of a type that kernels take, in the host's byte order."""
    with reported_as(lambda: NO_NUMBERS):
        array = np.asarray(given)
    if array.dtype.kind in "OSUT":
        raise Error(f"{NO_NUMBERS}, not this {type(given).__name__}")
    check_count("the array", array.shape)
    if (dtype := native(array.dtype)) not in SCALARS:
        raise Unsupported(f"tensors of type {dtype} have no kernels")
    return array.astype(dtype, copy=False)


def names_in(given: Iterable[str] | str | None, what: str) -> list[str]:
    """One name, or any collection of them."""
    is_collection = isinstance(given, Iterable) and not isinstance(given, str)
    names: list[Any] = list(given) if is_collection else [] if given is None else [given]  # type: ignore[arg-type]
    if bad := [name for name in names if not isinstance(name, str)]:
        raise Error(f"{what} must be names, not {type(bad[0]).__name__}")
    return names


class Signature:
    """The names that a run may give and ask for."""

    def __init__(self, interface: Interface) -> None:
        self.inputs = {port.name: Input(port) for port in interface.inputs}
        self.outputs = list(map(argument_of, interface.outputs))
        self.defaults = set(interface.defaults)
        self._metadata = interface.metadata

    @property
    def metadata(self) -> ModelMetadata:
        fields = self._metadata._asdict()
        return ModelMetadata(custom_metadata_map=dict(fields.pop("properties")), **fields)

    def overridden_by(self, feeds: Mapping[str, Any]) -> frozenset[str]:
        """Check the feeds' names, and return those that replace a default."""
        if not hasattr(feeds, "keys"):
            raise Error(f"the inputs must be a dictionary from names to arrays, not {type(feeds).__name__}")
        if feeds.keys() == self.inputs.keys():
            return frozenset()
        expected = ", ".join(map(repr, self.inputs)) or "none"
        if unknown := [name for name in feeds if name not in self.inputs and name not in self.defaults]:
            raise Error(f"the model has no input {unknown[0]!r}; its inputs are {expected}")
        for name, each in self.inputs.items():
            if name not in feeds and not each.argument.type.startswith("optional"):
                raise Error(f"input {name!r} is missing; the model's inputs are {expected}")
        return frozenset(self.defaults.intersection(feeds))

    def positions_of(self, output_names: Iterable[str] | None) -> list[int]:
        """Where these outputs are. No names stand for all."""
        names, wanted = [output.name for output in self.outputs], names_in(output_names, "the outputs")
        if isinstance(output_names, str):
            raise Error(f"give a list of outputs, such as {[output_names]}")
        if unknown := [name for name in wanted if name not in names]:
            raise Error(f"the model has no output {unknown[0]!r}; its outputs are {names}")
        return list(map(names.index, wanted) if wanted else range(len(names)))


class Input:
    def __init__(self, port: Port) -> None:
        self.argument = argument_of(port)
        self._dtype = np.dtype(port.dtype) if port.dtype else None
        self._accepted: tuple[int, ...] | None = None
        self._item = Input(Port(port.name, port.type, None, port.item_dtype)) if port.item_dtype else None

    def check(self, given: Any, memory: DeviceMemory | None) -> Any:
        """Return what was given as an array or a tensor, or raise an error that says what is wrong with it."""
        dtype, name = self._dtype, self.argument.name
        if self._item:
            if not isinstance(given, (list, tuple)):
                raise Error(f"input {name!r} must be a list of arrays, not this {type(given).__name__}")
            return [self._item.check(item, memory) for item in given]
        if dtype is None:
            return given
        if isinstance(given, Tensor):
            if type(given) is Donated:
                raise Error(f"input {name!r} {GONE}")
            if memory is None or given._memory.device is not memory.device:
                raise Error(f"input {name!r} is a tensor on another device, or on one that was lost")
        elif type(given) is not np.ndarray:
            try:
                given = np.asarray(given) if isinstance(given, (np.ndarray, np.generic)) else _from_python(given, dtype)
            except (TypeError, ValueError, OverflowError):
                raise Error(f"input {name!r} must be an array of {dtype}, not this {type(given).__name__}") from None
        if given.dtype != dtype:
            if native(given.dtype) != dtype:
                raise Error(f"input {name!r} must have the type {dtype}, not {given.dtype}")
            check_count(f"input {name!r}", given.shape)
            given = given.astype(dtype)
        if given.shape != self._accepted:
            wanted = self.argument.shape
            fits = len(wanted) == len(given.shape) and all(
                w == n or not isinstance(w, int) for w, n in zip(wanted, given.shape)
            )
            if wanted and not fits:  # As in onnxruntime, a declared scalar takes any shape: callers often give [1].
                raise Error(f"input {name!r} must have the shape {wanted}, not {list(given.shape)}")
            check_count(f"input {name!r}", given.shape)
            self._accepted = given.shape
        return given


def _from_python(given: Any, dtype: np.dtype[Any]) -> np.ndarray:
    natural = np.asarray(given)
    if natural.dtype.kind not in "biuf" or (natural.size and natural.dtype.kind == "f" and dtype.kind in "biu"):
        raise TypeError
    return np.array(given, dtype)
