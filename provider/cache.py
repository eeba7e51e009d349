"""The disk cache. Entries are disposable: one that is missing, stale or damaged is made again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("ANYGPU_CACHE_DIR") or platformdirs.user_cache_dir("anygpu"))


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    data = entry[DIGEST_BYTES:]
    return data if entry[:DIGEST_BYTES] == hashlib.sha256(data).digest() else None


def write(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
        os.replace(file.name, folder() / key)
