"""Sentence embeddings from fastembed, unchanged, on anygpu's provider, checked against its CPU results.

pip install fastembed
python examples/fastembed_minilm.py [vulkan | opencl]
"""

import sys

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

import anygpu

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A graphics card can run this model.",
    "The network is evaluated on a GPU.",
    "Knead the dough, and let it rise for an hour in a warm place.",
]


def embed(providers: list) -> np.ndarray:
    return np.stack(list(TextEmbedding(MODEL, providers=providers).embed(SENTENCES)))


def main() -> None:
    TextEmbedding.add_custom_model(MODEL, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=MODEL), dim=384)
    anygpu.register()
    # With fallback off, a node that would run on the CPU is an error.
    options = {"device": sys.argv[1] if sys.argv[1:] else "auto", "fallback": False}
    ours, usual = embed([(anygpu.get_ep_name(), options)]), embed(["CPUExecutionProvider"])

    for sentence, similarity in zip(SENTENCES[1:], ours[1:] @ ours[0]):
        print(f"similarity to the first sentence {similarity:5.2f}: {sentence}")
    print(f"largest difference from the CPU's embeddings: {np.abs(ours - usual).max():.1e}")
    np.testing.assert_allclose(ours, usual, atol=1e-5)


if __name__ == "__main__":
    main()
