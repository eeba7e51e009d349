"""The session behind a Generator. With a warm cache, opening it parses no graph."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from anygpu.executable import cache
from anygpu.executable.keys import code_digest
from anygpu.execute.replay import Replay
from anygpu.execute.source import Source
from anygpu.opening import source_of
from anygpu.session import InferenceSession
from anygpu_graph.errors import reported_as

from .interface import Decoder, State


class DecodingSession(InferenceSession):
    """It gives only the last position's logits, and one shape bucket serves a sequence up to `max_length`."""

    def __init__(self, path: Path, device: str, max_length: int, **options: Any) -> None:
        self.max_length = max_length
        super().__init__(path, device, **options)
        if self.device is None:
            self._recognise(source_of(self._file))

    def replay(self, outputs: Sequence[str], feeds: Mapping[str, Any], pasts: Sequence[str]) -> Replay | None:
        """A replay of this run, whose outputs are the logits and then what each of `pasts` becomes."""
        model, frame, (logits, *presents) = self._start(outputs, feeds)
        values = dict(zip([port.name for port in model.module.interface.inputs], model.main.inputs))
        return Replay.of(model, frame, logits, {values[name]: present for name, present in zip(pasts, presents)})

    def _recognise(self, source: Source) -> None:
        self.decoder = _decoder_in(source)
        self.max_length = min(self.max_length, self.decoder.longest or self.max_length)

    def _adapted(self, source: Source) -> Source:
        self._recognise(source)
        return dataclasses.replace(
            source,
            digest=f"{source.digest} last logits",
            load=functools.partial(_pruned, source.load),
            limits=dict.fromkeys(self.decoder.growing_sizes, self.max_length),
        )


def _decoder_in(source: Source) -> Decoder:
    key = cache.key_of("decoder", code_digest(), str(source.digest))
    if entry := cache.read(key):
        fields = json.loads(entry)
        return Decoder(**fields | {"states": [State(**state) for state in fields["states"]]})
    from .decoder import describe_decoder

    with reported_as(lambda: "the model is malformed"):
        decoder = describe_decoder(source.load().graph)
    cache.write(key, json.dumps(dataclasses.asdict(decoder)).encode())
    return decoder


def _pruned(load: Callable[[], Any]) -> Any:
    from .pruning import keep_last_logits, keep_whole_windows

    model = load()
    with reported_as(lambda: "the model is malformed"):
        keep_whole_windows(model)
        keep_last_logits(model)
    return model
