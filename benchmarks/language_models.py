"""Generating with the models of decoders.py, through Generator.feed, beside the memory roof and llama.cpp.

python benchmarks/language_models.py llama_1b llama_7b --llama-bench PATH

The roof is the time to read the weights and the live cache once, at the speed of a copy on the same device.
llama.cpp runs Q4_0 models of the same sizes. Writing those needs the `gguf` package.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import decoders
import numpy as np
from memory import count_allocations
from onnx import parser

import anygpu
from anygpu.device.discovery import open_device
from anygpu.device.transfers import memory_of

PROMPT, TOKENS, DEPTHS = 512, 64, (128, 4096)
WARM_SECONDS = 1  # After a pause, Vulkan's clocks take a while to rise.
COPY_BYTES = 1 << 29


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def warm_up(function):
    function()
    end = time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < end:
        function()


def copy_speed(api, size):
    """Bytes a second, read and written."""
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = parser.parse_model(f"{header} g (float[{size // 4}] x) => (float[{size // 4}] y) {{ y = Neg(x) }}")
    session = anygpu.InferenceSession(model, api, fallback=False)
    feeds = {"x": session.upload(np.random.default_rng(0).random(size // 4, np.float32))}

    def copies():
        for _ in range(20):
            session.run_on_device(None, feeds)
        session.synchronize()

    warm_up(copies)
    return 20 * 2 * size / min(timed(copies) for _ in range(3))


def measure(path, size, api, prompt, depths):
    """Seconds for a prompt, and for each token after each depth; and the most device memory that was held."""
    memory_of(open_device(api)).trim()  # Idle buffers from before would be used, and not counted.
    totals = count_allocations(open_device(api))
    model = anygpu.Generator(path, api, max_length=max(depths) + TOKENS, fallback=False)
    ids = np.random.default_rng(0).integers(0, size.vocabulary, max(depths) + TOKENS)

    def from_start(count):
        model.reset()
        return timed(model.feed, ids[:count])

    def tokens_after(depth):
        from_start(depth)
        return [timed(model.feed, [token]) for token in ids[depth : depth + TOKENS].tolist()]

    warm_up(lambda: from_start(prompt))
    results = {"prompt": [from_start(prompt) for _ in range(7)]}
    for depth in depths:
        warm_up(lambda depth=depth: tokens_after(depth))
        results[depth] = tokens_after(depth)
    model.reset()
    assert np.isfinite(model.feed(ids[:1])).all()
    return results, max(totals)


def write_gguf(size, path):
    import gguf

    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    counts = {"context_length": size.longest, "embedding_length": size.width, "block_count": size.layers}
    counts |= {"feed_forward_length": size.inner, "vocab_size": size.vocabulary, "rope.dimension_count": size.head}
    counts |= {"attention.head_count": size.heads, "attention.head_count_kv": size.kv_heads}
    for key, count in counts.items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    width, shared, inner = size.width, size.kv_heads * size.head, size.inner
    layer = {"attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width)}
    layer |= {"attn_output": (width, width), "ffn_gate": (inner, width), "ffn_up": (inner, width)}
    layer |= {"ffn_down": (width, inner), "attn_norm": (width,), "ffn_norm": (width,)}
    shapes = {"token_embd": (size.vocabulary, width), "output": (size.vocabulary, width), "output_norm": (width,)}
    shapes |= {f"blk.{number}.{name}": shape for number in range(size.layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        blocks = random.integers(0, 2**16, (shape[0] * shape[1] // decoders.BLOCK, 9), np.uint16)
        scale = np.float16(0.2 / shape[1] ** 0.5)
        blocks[:, 0] = random.choice([-scale, scale], len(blocks)).view(np.uint16)
        rows = blocks.view(np.uint8).reshape(shape[0], -1)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_llama_cpp(program, path, prompt, depths):
    """The same figures, from llama-bench. Each test runs twice, and the second counts, since the first compiles."""
    results = {}
    for tests in (["-p", f"{prompt},{prompt}", "-n", 0], ["-p", 0, "-n", TOKENS, "-d", ",".join(map(str, depths * 2))]):
        command = [program, "-m", path, "-ngl", 99, "-fa", 1, "-r", 5, "-o", "json", *tests]
        for row in json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout):
            count = row["n_gen"] or 1
            results["prompt" if row["n_prompt"] else row["n_depth"]] = [ns / 1e9 / count for ns in row["samples_ns"]]
    return results


def report(label, results, peer, roofs):
    for key, seconds in results.items():
        median = statistics.median(seconds)
        line = f"{label:20} {'a prompt' if key == 'prompt' else f'a token after {key}':20} {median * 1e3:8.3f} ms"
        if peer:
            line += f", {statistics.median(peer[key]) / median:.2f}x llama.cpp"
        if key in roofs:
            line += f", {roofs[key] / median:.0%} of the roof ({roofs[key] * 1e3:.2f} ms)"
            line += f", slowest {max(seconds) / median:.2f}x the median"
        print(line, flush=True)


def compare(name, folder, options):
    size, path, peer = decoders.SIZES[name], folder / f"{name}.onnx", None
    prompt, depths = (24, (16, 32)) if name == "tiny" else (PROMPT, DEPTHS)
    if options.llama_bench:
        if not path.with_suffix(".gguf").exists():
            write_gguf(size, path.with_suffix(".gguf"))
        peer = measure_llama_cpp(options.llama_bench, path.with_suffix(".gguf"), prompt, depths)
        report(f"{name} llama.cpp", peer, None, {})
    if not path.exists():
        decoders.write(size, path)
    for api in options.device or ["vulkan", "opencl"]:
        speed = copy_speed(api, COPY_BYTES // 512 if name == "tiny" else COPY_BYTES)
        roofs = {depth: (size.weight_bytes + size.cache_bytes(depth)) / speed for depth in depths}
        results, held = measure(path, size, api, prompt, depths)
        report(f"{name} {api}", results, peer, roofs)
        needed = path.with_suffix(".data").stat().st_size + size.cache_bytes(max(depths) + TOKENS)
        print(f"{name + ' ' + api:20} {held / 1e6:,.0f} MB held, {held / needed:.3f}x the weights and the cache")


def main():
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("names", nargs="+", choices=decoders.SIZES)
    arguments.add_argument("--device", action="append", help="by default, vulkan and opencl")
    arguments.add_argument("--llama-bench", type=Path, help="llama.cpp's benchmark, built with its Vulkan back end")
    arguments.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "anygpu-decoders"))
    options = arguments.parse_args()
    options.folder.mkdir(exist_ok=True)
    for name in options.names:
        compare(name, options.folder, options)


if __name__ == "__main__":
    main()
