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
from anygpu.device.workers import Workers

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
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (os.path.join(parent, name) for name in sorted(files) if name.endswith((".py", ".pyc")))


@functools.cache
def code_digest() -> str:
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
                    digest.update(file.read())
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
