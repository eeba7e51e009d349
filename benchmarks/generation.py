"""DistilGPT2, with random weights, one token at a time with the cache left on the device, beside torch.

python benchmarks/generation.py
"""

import statistics
import sys
import time

import numpy as np
import torch
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel
from workloads import FOLDER, Call

import anygpu

PATH, PROMPT, LENGTH, LAYERS = FOLDER / "distilgpt2.onnx", 8, 256, 6
PAST = [f"past{number}" for number in range(2 * LAYERS)]


def step(net, ids, mask, *past):
    cache = DynamicCache()
    for layer, (key, value) in enumerate(zip(past[::2], past[1::2])):
        cache.update(key, value, layer)
    logits = net(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
    return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def network():
    torch.manual_seed(0)
    return Call(step, GPT2LMHeadModel(GPT2Config(n_layer=LAYERS))).eval()


def export(net):
    if not PATH.exists():
        FOLDER.mkdir(exist_ok=True)
        inputs = (
            torch.ones(1, 2, dtype=torch.long),
            torch.ones(1, 9, dtype=torch.long),
            *(torch.randn(1, 12, 7, 64) for _ in PAST),
        )
        shapes = (({1: "new"}, {1: "total"}, *[{2: "past"}] * len(PAST)),)
        program = torch.onnx.export(
            net, inputs, input_names=["ids", "mask", *PAST], dynamic_shapes=shapes, verbose=False
        )
        program.save(PATH, external_data=False)


def generate(one_step, past, tokens):
    """Feed fixed tokens, so that all contenders do the same work. Each step ends with its logits on the host."""
    seconds = []
    for length, token in enumerate(tokens, PROMPT + 1):
        start = time.perf_counter()
        logits, past = one_step(np.array([[token]]), np.ones((1, length), np.int64), past)
        seconds.append(time.perf_counter() - start)
    return np.array(seconds) * 1e3, logits


def report(label, one_step, past, tokens, expected=None):
    first, _ = generate(one_step, past, tokens)  # This pass meets each bucket, and each shape, for the first time.
    again, logits = generate(one_step, past, tokens)
    error = 0 if expected is None else np.abs(logits - expected).max() / np.abs(expected).max()
    print(
        f"{label:12} ms a token: mean {again.mean():.2f}, largest {again.max():.2f}; "
        f"first pass median {statistics.median(first):.2f}, total {first.sum() / 1e3:.1f} s; error {error:.1e}"
    )
    assert error < (1e-2 if "fp16" in label else 1e-4)
    return logits


@torch.no_grad()
def main():
    net = network()
    export(net)
    if "--export-only" in sys.argv:
        return
    random = np.random.default_rng(0)
    past = [random.standard_normal((1, 12, PROMPT, 64), np.float32) for _ in PAST]
    tokens = random.integers(0, 50_000, LENGTH - PROMPT)

    def torch_step(ids, mask, past):
        logits, *past = net(torch.from_numpy(ids).cuda(), torch.from_numpy(mask).cuda(), *past)
        return logits.cpu().numpy(), past

    net.cuda()
    expected = report("torch fp32", torch_step, [torch.from_numpy(each).cuda() for each in past], tokens)
    for api in ("vulkan", "opencl"):
        session = anygpu.InferenceSession(PATH, api, fallback=False)

        def our_step(ids, mask, past, session=session):
            logits, *past = session.run_on_device(None, {"ids": ids, "mask": mask, **dict(zip(PAST, past))})
            return logits.numpy(), past

        report(f"{api} fp32", our_step, list(map(session.upload, past)), tokens, expected)


if __name__ == "__main__":
    main()
