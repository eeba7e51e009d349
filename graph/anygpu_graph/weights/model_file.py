"""A model's bytes and its external data, before anything has parsed them."""

from __future__ import annotations

import copy
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.limits import LARGEST_FILE

from .buffers import Buffers
from .skeleton import EMBEDDED, Skeleton

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself: run `git lfs pull`"


class ModelFile:
    """The model as it was when this was made. It is read once, and its weights are views of those bytes."""

    def __init__(self, source: ModelSource) -> None:
        self.path: Path | None = None
        self.oversized: Any = None  # A ModelProto too large for protobuf to write, in place of `data`.
        if isinstance(source, (str, os.PathLike)):
            self.label = repr(os.fspath(source))
            self.path = Path(source).absolute()
            data = _read(self.path, self.label)
        elif isinstance(source, bytes):
            self.label = "the data given"
            data = np.frombuffer(source, np.uint8)
        elif getattr(getattr(source, "DESCRIPTOR", None), "name", None) == "ModelProto":
            self.label = "the ModelProto"
            data = np.frombuffer(self._serialized(source), np.uint8)
        else:
            raise Error(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
        if _is_lfs_pointer(data):
            raise Error(f"{self.label} {LFS_ADVICE}")
        if not data.size and self.oversized is None:
            raise Error(f"{self.label} is not an ONNX model: it is empty")
        self.skeleton = Skeleton(data)
        self.buffers = Buffers(functools.partial(_map_external, self.path))
        self.buffers.add(EMBEDDED, data)

    @property
    def data(self) -> np.ndarray:
        return self.buffers[EMBEDDED]

    def _serialized(self, proto: Any) -> bytes:
        from google.protobuf.message import EncodeError

        try:
            return proto.SerializeToString()
        except (EncodeError, ValueError):
            self.oversized = copy.deepcopy(proto)
            return b""


def _is_lfs_pointer(data: np.ndarray) -> bool:
    return data[: len(LFS_POINTER)].tobytes() == LFS_POINTER


def _read(path: Path, label: str) -> np.ndarray:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise Error(f"{label} is not an ONNX model: above 2 GB, a model keeps its weights as external data")
        # numpy asks for huge pages, which halves the time. It cannot read a pipe.
        data = np.fromfile(path, np.uint8) if path.is_file() else np.frombuffer(path.read_bytes(), np.uint8)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {label}: {getattr(error, 'strerror', error)}") from None
    data.flags.writeable = False
    return data


def _map_external(model: Path | None, location: str) -> np.ndarray:
    """The only way to external data, for the importer and for stored executables alike."""
    if model is None:
        raise Error(f"the model keeps weights in {location!r}, so it must be given as a path, to find that file")
    file = (model.parent / location).resolve()
    # Download caches link both the model and its data into one folder of blobs.
    if not any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise Error(f"the external data {location!r} is outside the model's folder")
    if not file.is_file():
        raise Error(f"the external data {location!r} is missing from {str(model.parent)!r}")
    data = np.asarray(np.memmap(file, np.uint8, "r")) if file.stat().st_size else np.empty(0, np.uint8)
    if _is_lfs_pointer(data):
        raise Error(f"the external data {location!r} {LFS_ADVICE}")
    return data
