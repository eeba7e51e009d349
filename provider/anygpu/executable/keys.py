"""Cache keys. A key holds the contents of what it covers, since sizes and modification times can be made to lie."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator

import numpy as np

from anygpu.device.interface import Device
from anygpu.device.workers import Job, Workers

from .cache import key_of
from .options import Options

PACKAGES = ("anygpu", "anygpu_graph", "anygpu_kernels", "anygpu_shaders")
LIBRARIES = ("onnx", "onnx_ir", "onnxruntime")  # Their schemas and type inference shape what the compiler does.
CHUNK = 4 << 20

_hashers = Workers(min(os.cpu_count() or 1, 16))


def digest_of(data: np.ndarray) -> str:
    """A digest of bytes. Large data is hashed in chunks, on all cores."""
    if data.size <= CHUNK:
        return hashlib.sha256(data.data).hexdigest()
    return key_of(*_hashers.map(digest_of, [data[start : start + CHUNK] for start in range(0, data.size, CHUNK)]))


def _sources(folder: str) -> Iterator[str]:
    for name, entry in sorted((entry.name, entry) for entry in os.scandir(folder)):
        if name.endswith((".py", ".pyc")):
            yield entry.path
        elif name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def code_digest() -> str:
    return start_code_digest().result()


@functools.cache
def start_code_digest() -> Job[str]:
    """Call it early, and the files are read while the model is, and while the device opens."""
    return _hashers.submit(_hash_code)


def _hash_code() -> str:
    """Our own code, and the installs of the libraries that the compiler uses. It imports none of them."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    for name in (*PACKAGES, *LIBRARIES):
        spec = importlib.util.find_spec(name)
        origin = spec.origin if spec else None
        if not origin or not os.path.isfile(origin):  # In a frozen or zipped program, which is replaced whole.
            origin = sys.executable
        elif name in PACKAGES:
            for path in _sources(os.path.dirname(origin)):
                with open(path, "rb", buffering=0) as file:
                    digest.update(file.readall())
            continue
        status = os.stat(origin)
        digest.update(f"{name} {status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()


def module_key(model: str, options: Options, device: Device) -> str:
    """`model` stands for the graph, and for every weight that is not in a buffer of its own."""
    info = device.info
    target = info.api, info.name, info.driver, info.vendor_id, device.alignment, device.capabilities
    choices = options.precision, options.tune, sorted(options.keep_fp32)
    return key_of("module", code_digest(), model, repr(choices), repr(target))
