"""Making up the inputs that were not given, so that they are valid for real models."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from anygpu.compile.interface import port_of
from anygpu.generation.decoder import attention_of, cached_head_size, table_rows
from anygpu_graph.errors import Error

LENGTH, IMAGE_SIDE = 16, 224

Sampler = Callable[[str, tuple[int, ...], np.random.Generator], np.ndarray]


def dimensions_of(value: ir.Value) -> list[int | str]:
    """A dynamic size that has no name is called INPUT.AXIS."""
    return [
        f"{value.name}.{axis}" if size in (None, "") else size for axis, size in enumerate(port_of(value).dims or ())
    ]  # type: ignore[misc]


def choose_sizes(
    inputs: Sequence[ir.Value], given: Mapping[str, Any], wanted: Mapping[str, int], defaults: Mapping[str, int]
) -> dict[str, int]:
    """Take each dynamic size from --dim, a given array or the model's defaults, or else from its name and place."""
    shapes = {str(value.name): dimensions_of(value) for value in inputs}
    names = list(dict.fromkeys(size for shape in shapes.values() for size in shape if isinstance(size, str)))
    if unknown := [name for name in wanted if name not in names]:
        raise Error(f"the model has no dynamic size {unknown[0]!r}; it has {', '.join(map(repr, names)) or 'none'}")
    head_sizes, windows = _cache_sizes(inputs)
    sizes = {**head_sizes, **windows, **defaults, **wanted}
    for name in shapes.keys() & given.keys():
        for label, size in zip(shapes[name], getattr(given[name], "shape", ())):
            if isinstance(label, str):
                if wanted.get(label, size) != size:
                    raise Error(f"--dim {label}={wanted[label]} does not fit input {name!r}, where it is {size}")
                sizes[label] = size
    pasts = [shape[2] for name, shape in shapes.items() if "past" in name and len(shape) == 4]
    past = min(pasts, default=None, key=lambda size: (size in windows, isinstance(size, int)))
    if windows and isinstance(past, str):  # A window's rows are unspecified until the sequence has filled it.
        sizes.setdefault(past, max(LENGTH, max(windows.values()) - 1))
    for name, shape in sorted(shapes.items(), key=lambda item: "mask" in item[0]):
        for axis, label in enumerate(shape):
            if isinstance(label, str) and label not in sizes:
                sizes[label] = _guess(label, axis, len(shape), is_image="past" not in name)
                if past is not None and "mask" in name and axis == len(shape) - 1 and "input_ids" in shapes:
                    # A decoder's mask covers the cache and the new tokens.
                    parts = past, shapes["input_ids"][-1]
                    sizes[label] = sum(sizes[part] if isinstance(part, str) else part for part in parts)
    return sizes


def _cache_sizes(inputs: Sequence[ir.Value]) -> tuple[dict[str, int], dict[str, int]]:
    """What GroupQueryAttention needs of its caches: the sizes of heads, and the lengths that hold sliding windows."""
    head_sizes, windows = {}, {}
    for value in inputs:
        if attention := attention_of(value):
            *_, length, width = dimensions_of(value)
            if isinstance(width, str) and (size := cached_head_size(attention)):
                head_sizes[width] = size
            if isinstance(length, str) and attention.attributes.get_int("sliding_window_cache"):
                windows[length] = max(attention.attributes.get_int("local_window_size", 0), 1)
    return head_sizes, windows


def _guess(label: str, axis: int, rank: int, is_image: bool) -> int:
    if "batch" in label.lower() or (axis == 0 and rank > 1):
        return 1
    if rank == 3 and label.endswith(".1"):  # Unnamed, it is most often the batch of a recurrent state.
        return 1
    return (3 if axis == 1 else IMAGE_SIDE) if rank == 4 and is_image else LENGTH


def generate(
    inputs: Sequence[ir.Value], given: Mapping[str, Any], sizes: Mapping[str, int], sampler: Sampler | None
) -> dict[str, np.ndarray]:
    """The inputs that are missing from `given`."""
    shapes = {v: tuple(sizes[s] if isinstance(s, str) else s for s in dimensions_of(v)) for v in inputs}
    length = next((shape[1] for shape in shapes.values() if len(shape) > 1), LENGTH)
    made = {}
    for seed, (value, shape) in enumerate(shapes.items()):
        name, random = str(value.name), np.random.default_rng(seed)
        if name in given or isinstance(value.type, ir.OptionalType):
            continue
        if not isinstance(value.type, ir.TensorType) or value.shape is None or value.dtype == ir.DataType.STRING:
            raise Error(
                f"input {name!r} cannot be made up, as it is no numeric tensor of known rank: give it with --inputs"
            )
        try:
            array = sampler(name, shape, random) if sampler else _values(value, shape, length, random)
        except (ValueError, MemoryError):
            raise Error(f"input {name!r} is too large to make: its shape would be {list(shape)}") from None
        made[name] = np.asarray(array).astype(value.type.dtype.numpy())
    return made


def _values(value: ir.Value, shape: tuple[int, ...], length: int, random: np.random.Generator) -> Any:
    name, dtype = str(value.name).lower(), value.dtype
    assert dtype is not None
    if "mask" in name:
        return np.ones(shape)
    if dtype == ir.DataType.BOOL:
        return random.integers(0, 2, shape)
    if not dtype.is_integer():
        return random.standard_normal(shape, np.float32)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if rows := table_rows(value):
        return random.integers(0, rows, shape)
    if re.search(r"len(gth)?s?$", name):
        return np.full(shape, length)
    if re.search("token_type|segment", name):
        return np.zeros(shape)
    return random.integers(0, 256, shape) if dtype == ir.DataType.UINT8 else random.integers(1, 10, shape)
