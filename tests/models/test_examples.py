"""The examples, with real weights. They need the `export` and `ray` extras, so they run with ANYGPU_TEST_ALL=1."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import DEVICES
from tiny_decoders import END, byte_tokenizer, expected_tokens, write_folder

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


def test_the_chat_example_gives_the_replies_of_onnxruntime(tmp_path):
    model, tokenizer = write_folder(tmp_path, "growing", template="{{ messages[-1].content }}"), byte_tokenizer()
    expected = ""
    for question in ["What is the capital of France?", "And of Italy?"]:
        reply = expected_tokens(model, tokenizer.encode(question).ids, 3, [END])
        expected += f"> {question}\n{tokenizer.decode(reply)}\n"
    assert output_of("generate_text.py", ".", "--tokens", "3", "--device", DEVICES[0], folder=tmp_path) == expected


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
