"""The examples, with real weights. They need the `export` and `ray` extras, so they run with ANYGPU_TEST_ALL=1."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import DEVICES

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.skipif(os.environ.get("ANYGPU_TEST_ALL") != "1", reason="slow: set ANYGPU_TEST_ALL=1")


def output_of(example, *arguments, folder):
    command = [sys.executable, EXAMPLES / example, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_cat_is_classified_as_one(tmp_path):
    from anygpu_models.sources import from_wheel

    (tmp_path / "cat.png").write_bytes(from_wheel("scikit-image==0.26.0", "skimage/data/chelsea.png"))
    assert "cat" in output_of("classify_photo.py", "cat.png", "--device", DEVICES[0], folder=tmp_path).splitlines()[0]


def test_the_generated_text_is_what_onnxruntime_gives_without_a_cache(tmp_path):
    from transformers import AutoTokenizer

    from anygpu.compile.fallback import cpu_session
    from anygpu_models import zoo

    prompt, tokenizer = "The capital of France is", AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    session, ids = cpu_session(zoo.fetch("distilgpt2_kv")[0]), tokenizer.encode(prompt)
    empty = {each.name: np.zeros((1, 12, 0, 64), np.float32) for each in session.get_inputs()[2:]}
    for _ in range(8):
        feeds = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        ids.append(int(session.run(["logits"], feeds | empty)[0][0, -1].argmax()))
    found = output_of("generate_text.py", prompt, "--tokens", "8", "--device", DEVICES[0], folder=tmp_path)
    assert found.strip() == tokenizer.decode(ids).strip()


def test_ray_workers_embed_each_line_on_their_own_devices(tmp_path):
    pytest.importorskip("ray.data")
    from pyarrow import parquet

    lines = ["A cat sleeps on the sofa.", "The kitten naps on a couch.", "Interest rates rose again."]
    (tmp_path / "lines.txt").write_text("\n".join(lines * 8))
    flags = ["--batch-size=2", *(f"--device={each}" for each in DEVICES)]
    output_of("embed_with_ray.py", "lines.txt", "out", *flags, folder=tmp_path)
    rows = parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(lines * 8)
    assert len({row["device"] for row in rows}) == len(DEVICES)
    cat, kitten, rates = (np.array([row["embedding"] for row in rows if row["text"] == line]) for line in lines)
    assert (cat @ cat.T).min() > 0.9999 and (cat @ kitten.T).min() > 0.5 > 0.2 > (cat @ rates.T).max()
