"""Reading inputs and writing results. Nothing is unpickled, and no file is left half written."""

from __future__ import annotations

import json
import os
import tempfile
import urllib.parse
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from anygpu.compile.fallback import is_foreign
from anygpu_graph.errors import Error


def read_inputs(path: Path, inputs: Sequence[ir.Value]) -> dict[str, Any]:
    """Read an .npz file, an .npy file for a model with one input, or a folder of ONNX test data."""
    if path.is_dir():
        return _read_test_data(path, inputs)
    loaded = _read_numpy(path)
    if isinstance(loaded, dict):
        names = {_member_name(str(value.name)): str(value.name) for value in inputs}
        return {names.get(member) or member: array for member, array in loaded.items()}
    if len(inputs) != 1:
        raise Error(f"{str(path)!r} is one array, and the model has {len(inputs)} inputs: use --input NAME={path}")
    return {str(inputs[0].name): loaded}


def read_input(text: str) -> Any:
    """Read an .npy file, or a number or a list written out."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        loaded = _read_numpy(Path(text))
    if isinstance(loaded, dict):
        raise Error(f"{text!r} holds several arrays: use --inputs {text}")
    return loaded


def _read_numpy(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise Error(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except MemoryError:
        raise Error(f"{str(path)!r} says that it holds more than fits in memory") from None
    except Exception:  # Each of numpy's parsers has errors of its own.
        raise Error(f"{str(path)!r} is not a whole .npy or .npz file of plain arrays (pickles are refused)") from None


def _read_test_data(folder: Path, inputs: Sequence[ir.Value]) -> dict[str, Any]:
    folder = first if (first := folder / "test_data_set_0").is_dir() else folder
    feeds: dict[str, Any] = {}
    while (path := folder / f"input_{len(feeds)}.pb").exists():
        if len(feeds) == len(inputs):
            raise Error(f"{str(folder)!r} holds more inputs than the model's {len(inputs)}")
        value = inputs[len(feeds)]
        is_sequence = isinstance(value.type, ir.SequenceType)
        try:
            proto: Any = (onnx.SequenceProto if is_sequence else onnx.TensorProto).FromString(path.read_bytes())
            data = onnx.numpy_helper.to_list(proto) if is_sequence else onnx.numpy_helper.to_array(proto, str(folder))
        except (OSError, DecodeError, ValueError, TypeError, KeyError, onnx.checker.ValidationError):
            raise Error(f"{str(path)!r} cannot be read as an ONNX tensor") from None
        is_named = proto.name not in feeds and any(proto.name == each.name for each in inputs)
        if (name := proto.name if is_named else str(value.name)) in feeds:
            raise Error(f"{str(folder)!r} holds input {name!r} twice")
        feeds[name] = data
    if not feeds and inputs:
        raise Error(f"{str(folder)!r} is not ONNX test data: it has no input_0.pb")
    return feeds


def check_writable(path: Path | None, sources: Sequence[Path]) -> None:
    """Fail before the work, not after it."""
    if path is None:
        return
    if not path.parent.is_dir():
        raise Error(f"cannot write {str(path)!r}: its folder does not exist")
    if path.exists() and not path.is_file():
        raise Error(f"cannot write {str(path)!r}: it is not a plain file")
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
        raise Error(f"cannot write {str(path)!r}: the command reads that file")


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """Write beside the file, and put the result in its place only once it is complete."""
    try:
        with tempfile.TemporaryDirectory(prefix=".anygpu-", dir=path.resolve().parent) as folder:
            with (partial := Path(folder, "partial")).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path.resolve())
    except OSError as error:
        raise Error(f"cannot write {str(path)!r}: {error.strerror}") from None


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode())


def _member_name(name: str) -> str:
    """Percent-encode a name that, as a path, would lead out of the folder where the archive is unzipped."""
    path = PureWindowsPath(name)  # It knows both separators, and drives.
    return urllib.parse.quote(name, safe="") if path.anchor or ".." in path.parts else name


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Not np.savez, whose own keywords would collide with outputs called "file" or "allow_pickle"."""
    with whole_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise Error(f"output {name!r} is a sequence or a map, which an .npz file cannot hold")
            member_name = _member_name(name)
            if "\0" in name or (member_name != name and member_name in arrays):  # A member's name ends at a NUL.
                raise Error(f"output {name!r} has a name that an .npz file cannot hold")
            if is_foreign(array.dtype):  # bfloat16 and the like would be read back as raw bytes.
                array = array.astype(np.float32)
            with archive.open(f"{member_name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array, allow_pickle=False)
