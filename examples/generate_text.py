"""Continue a text with DistilGPT-2. The attention cache stays on the device from one token to the next.

    pip install ".[export]"
    python examples/generate_text.py "The best thing about graphics cards is"

The first run downloads the weights and exports them to ONNX, which takes PyTorch.
"""

import argparse
from collections.abc import Iterator

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import anygpu
from anygpu.models import zoo

CONTEXT = 1024  # The most tokens that the model can attend to.


def generate(session: anygpu.InferenceSession, prompt: list[int], count: int) -> Iterator[int]:
    """Yield the likeliest next token, `count` times."""
    names = [each.name for each in session.get_inputs() if each.name.startswith("past.")]
    wanted = ["logits", *(name.replace("past.", "present.") for name in names)]
    cache: list = [np.zeros((1, 12, 0, 64), np.float32)] * len(names)
    new = prompt
    for length in range(len(prompt), len(prompt) + count):
        feeds = {"input_ids": np.array([new], np.int64), "attention_mask": np.ones((1, length), np.int64)}
        logits, *cache = session.run_on_device(wanted, feeds | dict(zip(names, cache)))
        new = [int(logits.numpy()[0, -1].argmax())]  # Only the logits come back to the host.
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a text with DistilGPT-2.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    prompt = tokenizer.encode(arguments.prompt)
    if not prompt or len(prompt) + arguments.tokens > CONTEXT:
        parser.error(f"the prompt needs at least one token, and with --tokens at most {CONTEXT}")
    model, _ = zoo.fetch("distilgpt2_kv")
    session = anygpu.InferenceSession(model, arguments.device, fallback=False)

    printer = TextStreamer(tokenizer)
    printer.put(np.array(prompt))
    for token in generate(session, prompt, arguments.tokens):
        if token == tokenizer.eos_token_id:
            break
        printer.put(np.array([token]))
    printer.end()


if __name__ == "__main__":
    main()
