"""A decoder's cache on the device, and the steps that bring it to the end of a sequence."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anygpu.execute.donation import Donated
from anygpu_graph.errors import Error, reported_as

from .decoding_session import DecodingSession
from .interface import Role, State

CHUNK = 512  # A prompt goes through in steps of this many tokens, which bounds the scratch memory.
NO_TOKENS = np.empty(0, np.int64)


class Contents(NamedTuple):
    """The states after these tokens, by their inputs' names. A state that is missing is empty."""

    tokens: np.ndarray
    tensors: dict[str, Any]


EMPTY = Contents(NO_TOKENS, {})


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of two sequences' common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class Cache:
    """It is only ever a cache: whatever it lacks of a sequence, or has lost to an error, is computed again.

    The contents are replaced in one assignment, so that Ctrl-C cannot leave tokens and tensors that disagree.
    """

    def __init__(self, session: DecodingSession) -> None:
        decoder, max_length = session.decoder, session.max_length
        self._session, self._decoder, self._max_length = session, decoder, max_length
        self._pasts = [state.past for state in decoder.states]
        self._outputs = [decoder.logits, *(state.present for state in decoder.states)]
        self._recurrent = [state.past for state in decoder.states if state.kind == "recurrent"]
        self._donated = [name for name in self._pasts if name not in self._recurrent]
        self._ones_then_zeros = np.repeat(np.array([1, 0], np.int8), max_length)
        self._contents = EMPTY
        self._checkpoint = EMPTY  # Of the recurrent states alone.

    @property
    def can_rewind(self) -> bool:
        return not self._recurrent

    def clear(self) -> None:
        self._checkpoint = EMPTY
        self._rewind(0)

    def checkpoint(self) -> None:
        """Keep the recurrent states as they are now, to rewind to. No step overwrites them, so it copies nothing."""
        tokens, tensors = self._contents
        self._checkpoint = Contents(tokens, {name: tensors[name] for name in self._recurrent})

    def logits_after(self, sequence: np.ndarray) -> np.ndarray:
        """The last position's logits. Only the tokens after the longest usable prefix are computed."""
        kept = common_length(self._contents.tokens, sequence[:-1])
        if kept < len(self._contents.tokens) or not self._contents.tensors:
            self._rewind(kept)
        for end in range(len(self._contents.tokens) + CHUNK, len(sequence), CHUNK):
            self._step(sequence[:end])
        return self._step(sequence)

    def _rewind(self, length: int) -> None:
        """Go back to this many tokens, or to fewer if the states do not allow it."""
        tokens, old = self._contents
        states = self._decoder.states
        if self._recurrent:
            saved = self._checkpoint.tokens
            length = len(saved) if common_length(saved, tokens[:length]) == len(saved) else 0
        growing = [state for state in states if state.kind == "growing"]
        if length and any(old[state.past].shape[state.shape.index(None)] != len(tokens) for state in growing):
            length = 0  # The model has dropped what left its window.
        tensors = {state.past: self._rewound(state, old.get(state.past), length) for state in states}
        self._contents = Contents(tokens[:length], tensors)

    def _rewound(self, state: State, tensor: Any, length: int) -> Any:
        if state.kind == "fixed" and tensor is not None:
            return tensor  # Rows beyond the sequence are never read.
        if state.kind == "recurrent" and length:
            return self._checkpoint.tensors[state.past]
        if length:
            array = np.take(tensor.numpy() if self._session.device else tensor, range(length), state.shape.index(None))
        else:
            capacity = max(self._max_length, state.window) if state.kind == "fixed" else 0
            shape = [capacity if size is None else size for size in state.shape]
            with reported_as(lambda: f"a cache of shape {shape} cannot be made; is max_length too large?"):
                array = np.zeros(shape, state.dtype)
        return self._session.upload(array) if self._session.device else array

    def _step(self, sequence: np.ndarray) -> np.ndarray:
        before = self._contents
        feeds = dict(before.tensors)
        for name, role, dtype, rank in self._decoder.inputs:
            feeds[name] = self._input(role, rank, sequence, len(before.tokens)).astype(dtype, copy=False)
        try:
            self._contents = EMPTY  # The run takes the donated tensors.
            logits, *presents = self._run(feeds)
        except BaseException:
            if not any(isinstance(tensor, Donated) for tensor in before.tensors.values()):
                self._contents = before
            raise
        self._contents = Contents(sequence, dict(zip(self._pasts, presents)))
        try:
            logits = logits.numpy() if self._session.device else logits  # Ctrl-C during this wait loses nothing.
        except Error:
            self._contents = EMPTY
            raise
        return logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32, copy=False)

    def _run(self, feeds: dict[str, Any]) -> list[Any]:
        if not self._session.device:
            return self._session.run(self._outputs, feeds)
        return self._session._run_on_device(self._outputs, feeds, self._donated, prefetch=1)

    def _input(self, role: Role, rank: int, sequence: np.ndarray, start: int) -> np.ndarray:
        end = len(sequence)
        if role == "tokens":
            values = sequence[start:]
        elif role == "mask":
            width = self._max_length if self._decoder.takes_padded_mask else end
            values = self._ones_then_zeros[self._max_length - end :][:width]
        elif role == "positions":
            values = np.arange(start, end)
            if rank == 3:  # Time, height and width, which are all the same for text.
                return np.tile(values, (3, 1, 1))
        else:
            return np.full([1] * rank, role == "one" or start > 0)
        return values.reshape(*[1] * (rank - 1), -1)
