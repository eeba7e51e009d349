"""A decoder's cache on the device, and the steps that bring it to the end of a sequence."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anygpu.execute.donation import Donated
from anygpu.execute.replay import Replay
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
        is_fixed = decoder.takes_padded_mask and all(state.kind == "fixed" for state in decoder.states)
        self._may_replay = is_fixed and session.device is not None
        self._replay: Replay | None = None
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
        grows = state.kind == "growing"
        if self._session.device is None and length:
            return np.take(tensor, range(length), state.shape.index(None))
        if self._session.device is None:
            return self._zeros(state, 0 if grows else max(self._max_length, state.window))
        if not length:
            tensor = self._session.upload(self._zeros(state, max(self._max_length, state.window)))
        return tensor._shortened(state.shape.index(None), length) if grows else tensor  # It keeps the rest as room.

    @staticmethod
    def _zeros(state: State, capacity: int) -> np.ndarray:
        shape = [capacity if size is None else size for size in state.shape]
        with reported_as(lambda: f"a cache of shape {shape} cannot be made; is max_length too large?"):
            return np.zeros(shape, state.dtype)

    def _step(self, sequence: np.ndarray) -> np.ndarray:
        start, states = len(self._contents.tokens), self._contents.tensors
        inputs = self._decoder.inputs
        arrays = {name: self._input(role, rank, sequence, start).astype(dtype) for name, role, dtype, rank in inputs}
        replay = self._replay_for(arrays, states) if len(sequence) == start + 1 else None
        logits: Any
        if replay:
            logits = replay(arrays)  # It writes only beyond the tokens so far, so Ctrl-C spoils nothing.
        else:
            logits, states = self._run(states | arrays)
        self._contents = Contents(sequence, states)
        try:
            last = logits.numpy() if self._session.device else logits  # Ctrl-C during this wait loses nothing.
        except Error:
            self._contents = EMPTY
            raise
        return last.reshape(-1, last.shape[-1])[-1].astype(np.float32, copy=False)

    def _replay_for(self, arrays: dict[str, np.ndarray], states: dict[str, Any]) -> Replay | None:
        """The quick way to take one token, if the model updates all its states in place."""
        if self._may_replay and not (self._replay and self._replay.serves(states)):
            self._replay = self._session.replay(self._outputs, states | arrays, self._pasts)
            self._may_replay = self._replay is not None
        return self._replay

    def _run(self, feeds: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The logits, and the new states."""
        before, session = self._contents, self._session
        try:
            self._contents = EMPTY  # The run takes the donated tensors.
            if session.device:
                logits, *presents = session._run_on_device(self._outputs, feeds, self._donated, prefetch=1)
            else:
                logits, *presents = session.run(self._outputs, feeds)
        except BaseException:
            if not any(isinstance(tensor, Donated) for tensor in before.tensors.values()):
                self._contents = before
            raise
        return logits, dict(zip(self._pasts, presents))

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
