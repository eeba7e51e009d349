"""Opening a model on a device. This is the one place where the runtime is joined to the compiler."""

from __future__ import annotations

import functools
from typing import Any

from anygpu.executable.cache import key_of
from anygpu.executable.keys import module_key
from anygpu.executable.options import Options
from anygpu.execute.engine import Engine
from anygpu.execute.loader import Compiler, Loader
from anygpu.execute.model import LoadedModel
from anygpu.execute.source import Source
from anygpu.guest import importing
from anygpu_graph.weights.model_file import ModelFile


def source_of(file: ModelFile) -> Source:
    """Large weights are not in the digest. The store hashes those whose values the compiler has used."""
    digest = None if file.oversized else key_of(file.skeleton.proto, b"".join(file.skeleton.samples))
    return Source(digest, file.buffers, functools.partial(parse, file))


def parse(file: ModelFile) -> Any:
    from anygpu_graph.importing.loading import load

    return load(file)


@functools.cache
def _import_compiler() -> Any:
    """Only the first call touches the garbage collector. A start with a warm cache makes none."""
    with importing():
        from anygpu.compile import compiler

    return compiler


def open_model(source: Source, engine: Engine, options: Options) -> LoadedModel:
    def new_compiler() -> Compiler:
        return _import_compiler().ModelCompiler(source, engine, options)

    key = None
    if source.digest and not source.dump:
        variant = source.digest, sorted(source.overridden), sorted(source.limits.items())
        key = module_key(repr(variant), options, engine.device)
    return LoadedModel(Loader(engine, options, key, source.buffers, new_compiler))
