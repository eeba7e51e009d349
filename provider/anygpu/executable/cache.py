"""The disk cache. Entries are disposable: one that is missing, stale or damaged is made again."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

DIGEST_BYTES = 32
SUFFIX = ".anygpu"  # No other file is ever removed, whatever folder the cache is pointed at.
MOST_BYTES = 512 << 20
CHECKS = 16  # The folder is measured at a process's first write, and then after each such part of MOST_BYTES.
BLOCK = 4096  # The least room that a file takes.

_unmeasured = MOST_BYTES


def folder() -> Path:
    return Path(os.environ.get("ANYGPU_CACHE_DIR") or platformdirs.user_cache_dir("anygpu"))


def key_of(*parts: str | bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def _digest(key: str, data: bytes | memoryview) -> bytes:
    return bytes.fromhex(key_of(key, data))


def read(key: str) -> bytes | None:
    path = folder() / f"{key}{SUFFIX}"
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    data = entry[DIGEST_BYTES:]
    return data if entry[:DIGEST_BYTES] == _digest(key, data) else None


def write(key: str, data: bytes | memoryview) -> None:
    """An entry appears whole or not at all. What a killed process leaves behind ages out like any entry."""
    global _unmeasured
    if len(data) > MOST_BYTES // 2:  # It would push out everything else, and then itself.
        return
    import tempfile  # A warm start writes nothing, and saves this import.

    with contextlib.suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        _unmeasured += len(data) + BLOCK
        if _unmeasured > MOST_BYTES // CHECKS:
            _unmeasured = len(data) + BLOCK
            _evict(MOST_BYTES - MOST_BYTES // CHECKS)
        with tempfile.NamedTemporaryFile(suffix=SUFFIX, dir=folder(), delete=False) as file:
            file.writelines([_digest(key, data), data])
        os.replace(file.name, folder() / f"{key}{SUFFIX}")


def _evict(room: int) -> None:
    """Keep the entries that were used last. Another process may be removing the same files."""
    entries = []
    for path in folder().glob(f"*{SUFFIX}"):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size + BLOCK, path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
