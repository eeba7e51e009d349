"""Recipes for published ONNX files, and for what onnxruntime's own tools make of MiniLM.

A recipe writes a model to the path that it is given, and returns inputs for it.
"""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
import onnx

from .inputs import SPEECH_RATE, Inputs, kokoro_phonemes, minilm_tokens, piper_phonemes, speech, text_image
from .sources import KOKORO, MINILM, PIPER, PIPER_VOICE, RAPIDOCR, SILERO, WHISPER, from_hub, from_wheel


def _minilm_file() -> Path:
    return from_hub(MINILM, "onnx/model.onnx")


def minilm(path: Path) -> Inputs:
    shutil.copyfile(_minilm_file(), path)
    return minilm_tokens()


def minilm_int8(path: Path) -> Inputs:
    shutil.copyfile(from_hub(MINILM, "onnx/model_quantized.onnx"), path)
    return minilm_tokens()


def minilm_fp16(path: Path) -> Inputs:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    OnnxModel(convert_float_to_float16(onnx.load(_minilm_file()), keep_io_types=True)).save_model_to_file(str(path))
    return minilm_tokens()


def minilm_fused(path: Path) -> Inputs:
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(_minilm_file()), "bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(path))
    return minilm_tokens()


def minilm_q4(path: Path) -> Inputs:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = onnx.version_converter.convert_version(onnx.load(_minilm_file()), 21)
    source.ir_version = 10
    quantizer = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    return minilm_tokens()


def piper(path: Path) -> Inputs:
    shutil.copyfile(from_hub(PIPER, PIPER_VOICE), path)
    return piper_phonemes()


def kokoro(path: Path) -> Inputs:
    shutil.copyfile(from_hub(KOKORO, "onnx/model.onnx"), path)
    return kokoro_phonemes()


def whisper_tiny_decoder(path: Path) -> Inputs:
    """The step after Whisper's prompt, with the cache that the prompt leaves. The encoder's states are seeded."""
    import onnxruntime

    shutil.copyfile(from_hub(WHISPER, "onnx/decoder_model_merged.onnx"), path)
    decoder = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    past = [each.name for each in decoder.get_inputs() if each.name.startswith("past_key_values.")]
    inputs = dict.fromkeys(past, np.zeros((1, 6, 0, 64), np.float32))
    inputs["input_ids"] = np.array([[50258, 50259, 50359]], np.int64)  # Start, English, transcribe.
    inputs["encoder_hidden_states"] = np.random.default_rng(0).standard_normal((1, 100, 384), np.float32)
    inputs["use_cache_branch"] = np.array([False])
    present = decoder.run([name.replace("past_key_values", "present") for name in past], inputs)
    inputs |= zip(past, present)
    return inputs | {"input_ids": np.array([[50363]], np.int64), "use_cache_branch": np.array([True])}


def ocr_det(path: Path) -> Inputs:
    path.write_bytes(from_wheel(RAPIDOCR, "rapidocr/models/PP-OCRv6_det_small.onnx"))
    return {"x": text_image(["The quick brown fox", "jumps over", "the lazy dog"], 192, 320)}


def ocr_rec(path: Path) -> Inputs:
    path.write_bytes(from_wheel(RAPIDOCR, "rapidocr/models/PP-OCRv6_rec_small.onnx"))
    return {"x": text_image(["The quick brown fox"], 48, 320)}


def silero_vad(path: Path) -> Inputs:
    """Two streams, each 64 samples of context and a chunk of 512."""
    path.write_bytes(from_wheel(SILERO, "silero_vad/data/silero_vad.onnx"))
    return {
        "input": np.stack([speech()[4000:4576], speech()[9000:9576]]),
        "state": np.zeros((2, 2, 128), np.float32),
        "sr": np.array(SPEECH_RATE, np.int64),
    }


RECIPES = (
    minilm,
    minilm_fp16,
    minilm_int8,
    minilm_q4,
    minilm_fused,
    piper,
    ocr_det,
    ocr_rec,
    silero_vad,
    kokoro,
    whisper_tiny_decoder,
)
