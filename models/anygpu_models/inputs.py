"""Fixed inputs that are enough like real data for a comparison of outputs to mean something."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence

import numpy as np

from .sources import KOKORO, MINILM, PIPER, PIPER_VOICE, from_hub

Inputs = dict[str, np.ndarray]

SENTENCES = ["The quick brown fox jumps over the lazy dog.", "Graphics cards are fast."]
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks."  # noqa: RUF001
PIPER_RATE, SPEECH_RATE = 22_050, 16_000


def photo(height: int, width: int, batch: int = 1) -> np.ndarray:
    """Seeded images in [-1, 1] with structure at several scales, like a photograph."""
    rng = np.random.default_rng(0)
    image = np.zeros((batch, 3, height, width))
    for cell in (64, 16, 4, 1):
        noise = rng.standard_normal((batch, 3, -(-height // cell), -(-width // cell)))
        image += cell**0.5 * noise.repeat(cell, 2).repeat(cell, 3)[..., :height, :width]
    return np.tanh(image / image.std()).astype(np.float32)


def text_image(lines: Sequence[str], height: int, width: int) -> np.ndarray:
    """Black text on white, scaled to [-1, 1]."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).multiline_text((6, 6), "\n".join(lines), "black", ImageFont.load_default(30), spacing=30)
    return np.ascontiguousarray(np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1)


def minilm_tokens() -> Inputs:
    """A batch of two sentences, the second padded, so that the mask matters."""
    vocabulary = json.loads(from_hub(MINILM, "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    rows = [["[CLS]", *text.lower().replace(".", " .").split(), "[SEP]"] for text in SENTENCES]
    ids = np.array([[vocabulary[word] for word in row] + [0] * (len(rows[0]) - len(row)) for row in rows], np.int64)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def piper_phonemes() -> Inputs:
    table = json.loads(from_hub(PIPER, PIPER_VOICE + ".json").read_text("utf-8"))["phoneme_id_map"]
    ids = [table[symbol][0] for symbol in "^_" + "_".join(PHONEMES) + "_$"]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # Noise, length, noise in durations: no noise, so runs repeat.
    }


def kokoro_phonemes() -> Inputs:
    """'Hi.' in a seeded voice."""
    vocabulary = json.loads(from_hub(KOKORO, "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    return {
        "input_ids": np.array([[vocabulary[symbol] for symbol in "$hˈI.$"]], np.int64),  # noqa: RUF001
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


@functools.cache
def speech() -> np.ndarray:
    """'The quick brown fox' at 16 kHz, spoken by Piper."""
    import onnxruntime

    piper = onnxruntime.InferenceSession(from_hub(PIPER, PIPER_VOICE), providers=["CPUExecutionProvider"])
    audio = piper.run(None, piper_phonemes())[0].ravel()
    times = np.arange(0, len(audio) - 1, PIPER_RATE / SPEECH_RATE)
    return np.interp(times, np.arange(len(audio)), audio).astype(np.float32)
