"""One model's entries in the disk cache: its module, an index for each segment, and the executables that those name.

An entry that is damaged, stale or foreign reads as missing, and is then written again.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu_graph.errors import Error
from anygpu_graph.weights.buffers import COMPUTED, Buffers
from anygpu_graph.weights.recipe import Extent, Weight

from . import cache, codec, keys, verifier
from .executable import Deferral, Executable, Guards
from .module import Module

MOST_VARIANTS = 64  # In a segment's index.
LARGEST_INLINE = 64 << 10  # Larger computed weights are entries of their own, which executables share.


class Dependencies(NamedTuple):
    """The weights whose values the compiler looked at, and a digest of those values."""

    extents: tuple[Extent, ...]
    digest: str


class IndexLine(NamedTuple):
    """A line of a segment's index."""

    guards: Guards
    dependencies: Dependencies
    target: str | Deferral  # An executable's key. Buckets with the same kernels have the same key.


class Index(NamedTuple):
    variants: tuple[IndexLine, ...]


class Entry(NamedTuple):
    content: Module | Executable
    dependencies: Dependencies | None
    computed: tuple[tuple[str, bytes], ...]  # The small weights that are in no file.


class Store:
    def __init__(self, key: str | None, buffers: Buffers, alignment: int) -> None:
        """With no key, nothing is found and nothing is kept."""
        self._key, self._buffers, self._alignment = key, buffers, alignment
        self._module_digest = ""
        self._digests: dict[Extent, str] = {}
        self._in_module: set[Extent] = set()
        self._computed: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        self._indexes: dict[str, tuple[bytes, Index]] = {}

    # Modules

    def read_module(self) -> Module | None:
        data = self._key and cache.read(self._key)
        if not data:
            return None
        try:
            entry = codec.decode(Entry, data)
            if not isinstance(module := entry.content, Module) or not entry.dependencies:
                return None
            verifier.verify_module(module)
            same_files = all(self._buffers[name].size == size for name, _, size in module.files)
            if not (same_files and self.holds(entry.dependencies)):
                return None
            computed = dict(entry.computed)
            constants = {
                value: each._replace(weight=each.weight and self._with_data(each.weight, computed))
                for value, each in module.constants.items()
            }
        except (ValueError, Error):
            return None
        self._adopt(data, entry.dependencies)
        return module._replace(constants=constants)

    def write_module(self, module: Module) -> None:
        self._in_module = set()
        dependencies = self._dependencies()
        data = codec.encode(Entry(module, dependencies, self._keep_computed(module.weights)))
        self._write(self._key, data)
        self._adopt(data, dependencies)

    def _adopt(self, data: bytes, dependencies: Dependencies) -> None:
        """Executables belong to this very module, with these very weights folded into it."""
        self._module_digest = cache.key_of(data)
        self._in_module = set(dependencies.extents)

    # Executables

    def read_variants(self, graph: int, position: int) -> tuple[IndexLine, ...]:
        key = self._index_key(graph, position)
        data = key and cache.read(key)
        if not (key and data):
            return ()
        if self._indexes.get(key, [None])[0] != data:
            try:
                index = codec.decode(Index, data)
                for variant in index.variants:
                    verifier.verify_guards(variant.guards)
            except ValueError:
                return ()
            self._indexes[key] = data, index
        return self._indexes[key][1].variants

    def read_executable(self, key: str) -> Executable | None:
        data = cache.read(cache.key_of("executable", key))
        if not data or cache.key_of(data) != key:
            return None
        try:
            entry = codec.decode(Entry, data)
            if not isinstance(executable := entry.content, Executable):
                return None
            verifier.verify_executable(executable, self._alignment)
            computed = dict(entry.computed)
            weights = [self._with_data(each, computed) for each in executable.weights]
        except ValueError:
            return None
        return executable._replace(weights=tuple(weights))

    def write_executable(self, executable: Executable) -> str:
        """Return its key, which is a digest of its content."""
        data = codec.encode(Entry(executable, None, self._keep_computed(executable.weights)))
        key = cache.key_of(data)
        self._write(cache.key_of("executable", key), data)
        return key

    def write_variant(self, graph: int, position: int, guards: Guards, target: str | Deferral) -> None:
        """Two processes may each drop the other's new line. That only costs one of them a compile."""
        line = IndexLine(guards, self._dependencies(), target)
        variants = line, *(each for each in self.read_variants(graph, position) if each[:2] != line[:2])
        self._write(self._index_key(graph, position), codec.encode(Index(variants[:MOST_VARIANTS])))

    def _index_key(self, graph: int, position: int) -> str | None:
        return self._key and cache.key_of(self._key, self._module_digest, f"{graph} {position}")

    def _write(self, key: str | None, data: Any) -> None:
        if self._key and key:
            cache.write(key, data)

    # Weights

    def holds(self, dependencies: Dependencies) -> bool:
        """Whether the weights still have the values that the compiler saw."""
        try:
            return self._digest(dependencies.extents) == dependencies.digest
        except Error:
            return False

    def _dependencies(self) -> Dependencies:
        extents = sorted(self._buffers.inspected - self._in_module)
        return Dependencies(tuple(extents), self._digest(extents))

    def _digest(self, extents: Sequence[Extent]) -> str:
        for extent in extents:
            if extent not in self._digests:
                self._digests[extent] = keys.digest_of(self._buffers.bytes_of(extent))
        return cache.key_of(*(self._digests[extent] for extent in extents))

    def _keep_computed(self, weights: Iterable[Weight]) -> tuple[tuple[str, bytes], ...]:
        """Write the large ones, and return the small ones."""
        computed = {weight.extent.buffer: weight.data for weight in weights if weight.data is not None}
        for name, data in computed.items():
            if data.size > LARGEST_INLINE:
                self._write(cache.key_of(name), data.data)
        return tuple((name, data.tobytes()) for name, data in computed.items() if data.size <= LARGEST_INLINE)

    def _with_data(self, weight: Weight, inline: dict[str, bytes]) -> Weight:
        """Executables share one copy of a computed weight."""
        name, _, size = weight.extent
        if not name.startswith(COMPUTED):
            return weight
        data = self._computed.get(name)
        if data is None:
            stored = inline[name] if name in inline else cache.read(cache.key_of(name))
            if stored is None:
                raise codec.Malformed("a computed weight is missing")
            data = self._computed[name] = np.frombuffer(stored, np.uint8)
        if data.size != size:
            raise codec.Malformed("a computed weight has another size")
        return dataclasses.replace(weight, data=data)
