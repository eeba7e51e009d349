"""Generator: a language model with its cache."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from anygpu_graph.errors import Error, reported_as

from .cache import NO_TOKENS, Cache, common_length
from .decoding_session import DecodingSession
from .files import locate
from .sampling import Sampler, check_count
from .text import ChatFormat, Messages

TokenIds = Sequence[int] | np.ndarray


class Generator:
    """Runs a decoder-only language model over one sequence of tokens, with its cache on the device.

    `source` is a folder, a hub name or an .onnx file, and `options` are those of InferenceSession. A call that
    fails or is interrupted leaves the sequence as it was.
    """

    def __init__(
        self, source: str | os.PathLike[str], device: str = "auto", max_length: int = 4096, **options: Any
    ) -> None:
        check_count("max_length", max_length, 1)
        self._files = locate(source)
        longest = min(int(max_length), self._files.context_length() or int(max_length))
        self.session = DecodingSession(self._files.graph, device, longest, **options)
        self.max_length = self.session.max_length
        self._vocabulary, self._end_tokens = self.session.decoder.vocabulary, self._files.end_tokens()
        with reported_as(lambda: f"max_length={max_length} is too large"):
            self._cache = Cache(self.session)
        self._sequence = NO_TOKENS  # The cache may lag behind it, or be ahead.
        self._step_seconds: list[float] = []  # For each token of the latest reply.

    def feed(self, token_ids: TokenIds) -> np.ndarray:
        """Append tokens to the sequence, and return the last position's logits."""
        sequence = self._joined(self._sequence, token_ids)
        logits = self._cache.logits_after(sequence)
        self._sequence = sequence
        return logits

    def generate(
        self,
        token_ids: TokenIds,
        max_new_tokens: int | None = 64,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Append tokens, then yield and append the model's own, up to an end token, which is left out.

        With max_new_tokens=None, it also ends when the sequence has max_length tokens.
        """
        sampler = Sampler(temperature, top_k, top_p, seed)
        prompt = self._joined(self._sequence, token_ids)
        return self._continued(prompt, self._reply_limit(prompt, max_new_tokens), sampler, self._end_tokens)

    def chat(
        self,
        messages: Messages,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yield the text of a reply to a whole conversation. Whatever the cache holds of it is reused."""
        sampler = Sampler(temperature, top_k, top_p, seed)
        prompt = self._joined(NO_TOKENS, self._format.encode(messages))
        limit = self._reply_limit(prompt, max_new_tokens)
        if not self._cache.can_rewind:
            # The next turn may spell this reply differently, but will share the history before it.
            history = np.array(self._format.encode(messages, opens_reply=False), np.int64)
            if shared := common_length(history, prompt[:-1]):
                self._cache.logits_after(prompt[:shared])
                self._cache.checkpoint()
        ends = self._end_tokens | {self._format.end_token}
        return self._format.decode(self._continued(prompt, limit, sampler, ends))

    def reset(self) -> None:
        """Start a new sequence."""
        self._sequence = NO_TOKENS
        self._cache.clear()

    @functools.cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat(self._files)

    def _reply_limit(self, prompt: np.ndarray, max_new_tokens: int | None) -> int:
        if max_new_tokens is None:
            return max(self.max_length - len(prompt), 1)
        check_count("max_new_tokens", max_new_tokens, 0)
        return max_new_tokens

    def _continued(self, sequence: np.ndarray, limit: int, sampler: Sampler, ends: Collection[Any]) -> Iterator[int]:
        before, self._step_seconds = self._sequence, []
        try:
            self._sequence = sequence
            for _ in range(limit):
                start = time.perf_counter()
                token = sampler(self._cache.logits_after(sequence))
                if token in ends:
                    break
                self._sequence = sequence = self._joined(sequence, [token])
                self._step_seconds.append(time.perf_counter() - start)
                yield token
        except (Exception, KeyboardInterrupt):
            self._sequence = before
            raise

    def _joined(self, sequence: np.ndarray, token_ids: TokenIds) -> np.ndarray:
        try:
            tokens = np.asarray(token_ids)
        except ValueError:  # The list is ragged.
            tokens = np.asarray(None)
        if tokens.size == 0:
            raise Error("there must be at least one token")
        if tokens.dtype.kind not in "iu" or tokens.ndim != 1:
            raise Error(f"token ids must be a flat list of integers from 0 to {self._vocabulary - 1}")
        if (outside := (tokens < 0) | (tokens >= self._vocabulary)).any():
            raise Error(f"token id {tokens[outside][0]} is out of range: the model has 0 to {self._vocabulary - 1}")
        if (length := len(sequence) + len(tokens)) > self.max_length:
            raise Error(f"the sequence would have {length} tokens, but max_length is {self.max_length}")
        return np.concatenate([sequence, tokens], dtype=np.int64)
