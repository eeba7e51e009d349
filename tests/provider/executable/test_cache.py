"""The disk cache is bounded, and no state of its folder can stop a run or change a result."""

import os
import subprocess
import sys
import tempfile

import pytest
from support import check, normal, single

from anygpu.executable import cache

KEY = cache.key_of("kernel")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    return tmp_path


def compile_afresh(device):
    check(device, *single("Neg", normal(3, 37)))._engine.pipelines._jobs.clear()
    check(device, *single("Neg", normal(3, 37)))


def test_it_is_bounded_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    (theirs := folder / KEY).write_text("a file of the user's")
    os.utime(theirs, (0, 0))
    cache.write(KEY, b"used")
    for number in range(100):
        cache.write(key := cache.key_of(str(number)), bytes(50_000))
        os.utime(folder / f"{key}{cache.SUFFIX}", (number, number))
        assert cache.read(KEY) == b"used"
        assert sum(path.stat().st_size for path in folder.iterdir()) <= cache.MOST_BYTES
    assert cache.read(key) and theirs.exists()


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.write(KEY, b"content")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read(KEY) is None
    cache.write(KEY, b"content")
    assert cache.read(KEY) == b"content"


def test_a_binary_that_the_driver_refuses_is_compiled_again(device, monkeypatch):
    monkeypatch.setattr(cache, "read", lambda key: b"from another driver" * 10)
    compile_afresh(device)


def test_a_folder_that_cannot_be_written(device, folder, monkeypatch):
    def refuse(**options):  # Permissions would not stop root.
        raise PermissionError

    cache.write(KEY, b"old")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "NamedTemporaryFile", refuse)
        cache.write(KEY, b"new")
        assert cache.read(KEY) == b"old"
        compile_afresh(device)
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(folder / f"{KEY}{cache.SUFFIX}" / "under a file"))
    compile_afresh(device)


def test_two_writers_at_once_and_killed_while_writing():
    script = f"""
import sys
from anygpu.executable import cache
cache.write({KEY!r}, sys.argv[1].encode() * 2_000_000)
print(flush=True)
while True:
    cache.write({KEY!r}, sys.argv[1].encode() * 2_000_000)
"""
    whole = [letter * 2_000_000 for letter in (b"a", b"b")]
    writers = [subprocess.Popen([sys.executable, "-c", script, letter], stdout=subprocess.PIPE) for letter in "ab"]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        assert all(cache.read(KEY) in whole for _ in range(50))
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert whole.count(cache.read(KEY)) == 1
