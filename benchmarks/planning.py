"""CPU seconds to plan a 30-layer decoder, cold: tracing, fusion, writing the kernels, emitting SPIR-V and linking.

python benchmarks/planning.py

Each figure is the best of a few new processes. Any Vulkan device will do: it is given an H100's capabilities, and
nothing is compiled, uploaded or run. The decoders have SmolLM2-135M's sizes, and random weights.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from onnx import TensorProto, helper

import anygpu
from anygpu.compile import compiler, segments
from anygpu.compile.segments import compile_segment
from anygpu.device.discovery import open_device
from anygpu_shaders.ir.architectures import NVIDIA

WIDTH, LAYERS, HEADS, KV_HEADS, INNER, VOCABULARY = 576, 30, 9, 3, 1536, 49152
HEAD = WIDTH // HEADS
PHASES = {"prompt": (100, 0), "token": (1, 100)}  # New tokens, and tokens in the cache.
REPEATS = 3
H100 = {
    "is_gpu": True,
    "compute_units": 132,
    "workgroup_size": 1024,
    "workgroup_count": 2**31 - 1,
    "shared_bytes": 48 << 10,
    "bindings": 31,
    "binding_bytes": 1 << 31,
    "subgroup_size": 32,
    "buffer_addresses": True,
    "rounds_halves": True,
    "loop_limit": 0,
}


class Graph:
    """A model in the making. Its weights are overlapping ranges of one file, which keeps that small."""

    def __init__(self, folder):
        self.folder, self.nodes, self.weights, self.inputs, self.outputs = folder, [], [], [], []
        numbers = np.random.default_rng(0).standard_normal(VOCABULARY * WIDTH + (1 << 21), np.float32)
        numbers.astype(np.float16).tofile(folder / "weights")

    def weight(self, *shape, type=TensorProto.FLOAT16):
        tensor = TensorProto(name=f"w{len(self.weights)}", dims=shape, data_type=type, data_location="EXTERNAL")
        length = int(np.prod(shape)) * helper.tensor_dtype_to_np_dtype(type).itemsize
        for key, value in {"location": "weights", "offset": 4096 * len(self.weights), "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        return tensor.name

    def node(self, op_type, *inputs, outputs=None, **attributes):
        """An input that is not a name becomes a Constant node, as in a torch export."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, names, outputs, f"{op_type}{len(self.nodes)}", **attributes))
        return outputs[0]

    def constant(self, value):
        return self.node("Constant", value=onnx.numpy_helper.from_array(np.asarray(value)))

    def cache(self, layer):
        """The names of a layer's past keys and values, and of its present ones."""
        past, present = ([f"{name}.{layer}.{part}" for part in ("key", "value")] for name in ("past", "present"))
        for names, values, length in ((past, self.inputs, "past"), (present, self.outputs, "total")):
            shape = ["batch", KV_HEADS, length, HEAD]
            values += [helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape) for name in names]
        return past, present

    def save(self, name):
        for input, length in (("ids", "tokens"), ("mask", "total")):
            self.inputs.append(helper.make_tensor_value_info(input, TensorProto.INT64, ["batch", length]))
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT16, ["batch", "tokens", VOCABULARY])
        graph = helper.make_graph(self.nodes, name, self.inputs, [logits, *self.outputs], self.weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), self.folder / f"{name}.onnx")


def fused_decoder(g):
    """As onnxruntime-genai's builder writes it: 4-bit weights, and GroupQueryAttention."""

    def microsoft(*arguments, **attributes):
        return g.node(*arguments, domain="com.microsoft", **attributes)

    def linear(x, depth, columns, **more):
        packed, scales = g.weight(columns, depth // 32, 16, type=TensorProto.UINT8), g.weight(columns * depth // 32)
        return microsoft("MatMulNBits", x, packed, scales, K=depth, N=columns, bits=4, block_size=32, **more)

    def add_and_norm(x, skip):
        outputs = [f"normed{len(g.nodes)}", "", "", f"sum{len(g.nodes)}"]
        microsoft("SkipSimplifiedLayerNormalization", x, skip, g.weight(WIDTH), outputs=outputs, epsilon=1e-5)
        return outputs[0], outputs[3]

    lengths = g.node("Cast", g.node("Sub", g.node("ReduceSum", "mask", [1]), [1]), to=TensorProto.INT32)
    total = g.node("Cast", g.node("Gather", g.node("Shape", "mask"), 1), to=TensorProto.INT32)
    rotary = g.weight(8192, HEAD // 2), g.weight(8192, HEAD // 2)
    stream = g.node("Gather", g.weight(VOCABULARY, WIDTH), "ids")
    x = g.node("SimplifiedLayerNormalization", stream, g.weight(WIDTH), axis=-1, epsilon=1e-5, stash_type=1)
    for layer in range(LAYERS):
        past, present = g.cache(layer)
        inputs = linear(x, WIDTH, WIDTH + 2 * KV_HEADS * HEAD), "", "", *past, lengths, total, *rotary
        attributes = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1}
        mixed = microsoft("GroupQueryAttention", *inputs, outputs=[f"mixed{layer}", *present], **attributes)
        x, stream = add_and_norm(stream, linear(mixed, WIDTH, WIDTH))
        hidden = g.node("Mul", silu(g, linear(x, WIDTH, INNER)), linear(x, WIDTH, INNER))
        x, stream = add_and_norm(stream, linear(hidden, INNER, WIDTH))
    linear(x, WIDTH, VOCABULARY, outputs=["logits"])


def plain_decoder(g):
    """As torch exports it: standard operators only, with shapes computed in the graph."""
    node = g.node
    g.inputs.append(helper.make_tensor_value_info("positions", TensorProto.INT64, ["batch", "tokens"]))
    rotary = [node("Unsqueeze", node("Gather", g.weight(8192, HEAD), "positions"), [1]) for _ in range(2)]
    keys = node("Range", 0, node("Squeeze", size_of(g, "mask", 1)), 1)
    causal = node("LessOrEqual", keys, node("Unsqueeze", "positions", [1, 3]))
    seen = node("And", causal, node("Unsqueeze", node("Cast", "mask", to=TensorProto.BOOL), [1, 2]))
    mask = node("Where", seen, np.float16(0), np.float16(-65504))
    stream = node("Gather", g.weight(VOCABULARY, WIDTH), "ids")
    for layer in range(LAYERS):
        stream = node("Add", stream, plain_attention(g, rms_norm(g, stream), layer, rotary, mask))
        x = rms_norm(g, stream)
        gate, up = (node("MatMul", x, g.weight(WIDTH, INNER)) for _ in range(2))
        stream = node("Add", stream, node("MatMul", node("Mul", silu(g, gate), up), g.weight(INNER, WIDTH)))
    node("MatMul", rms_norm(g, stream), g.weight(WIDTH, VOCABULARY), outputs=["logits"])


def plain_attention(g, x, layer, rotary, mask):
    node = g.node

    def shape(*sizes):
        return node("Concat", *sizes, axis=0)

    def heads(count):
        projected = node("MatMul", x, g.weight(WIDTH, count * HEAD))
        return node("Transpose", node("Reshape", projected, [0, 0, count, HEAD]), perm=[0, 2, 1, 3])

    def rotated(y):
        low, high = (node("Slice", y, [start], [start + HEAD // 2], [3]) for start in (0, HEAD // 2))
        turned = node("Concat", node("Neg", high), low, axis=-1)
        return node("Add", node("Mul", y, rotary[0]), node("Mul", turned, rotary[1]))

    def cached(new, past, present):
        joined = node("Concat", past, new, axis=2, outputs=[present])
        batch, total = size_of(g, joined, 0), size_of(g, joined, 2)
        wide = shape(batch, [KV_HEADS, HEADS // KV_HEADS], total, [HEAD])
        repeated = node("Expand", node("Unsqueeze", joined, [2]), wide)
        return node("Reshape", repeated, shape(batch, [HEADS], total, [HEAD]))

    keys, values = map(cached, (rotated(heads(KV_HEADS)), heads(KV_HEADS)), *g.cache(layer))
    scores = node("MatMul", rotated(heads(HEADS)), node("Transpose", keys, perm=[0, 1, 3, 2]))
    weights = node("Softmax", node("Add", node("Mul", scores, np.float16(HEAD**-0.5)), mask), axis=-1)
    mixed = node("Transpose", node("MatMul", weights, values), perm=[0, 2, 1, 3])
    return node("MatMul", node("Reshape", mixed, [0, 0, WIDTH]), g.weight(WIDTH, WIDTH))


def size_of(g, x, axis):
    return g.node("Unsqueeze", g.node("Gather", g.node("Shape", x), axis), [0])


def silu(g, x):
    return g.node("Mul", x, g.node("Sigmoid", x))


def rms_norm(g, x):
    wide = g.node("Cast", x, to=TensorProto.FLOAT)
    mean = g.node("ReduceMean", g.node("Pow", wide, np.float32(2)), [-1])
    scale = g.node("Div", np.float32(1), g.node("Sqrt", g.node("Add", mean, np.float32(1e-5))))
    return g.node("Mul", g.weight(WIDTH), g.node("Cast", g.node("Mul", wide, scale), to=TensorProto.FLOAT16))


def feeds_for(phase):
    tokens, past = PHASES[phase]
    cache = np.zeros((1, KV_HEADS, past, HEAD), np.float16)
    feeds = {f"past.{layer}.{part}": cache for layer in range(LAYERS) for part in ("key", "value")}
    feeds["positions"] = np.arange(past, past + tokens)[None]
    return feeds | {"ids": np.ones((1, tokens), np.int64), "mask": np.ones((1, past + tokens), np.int64)}


class Planned(BaseException):
    """Ends a run as soon as its executable has been linked."""


def plan(model, feeds):
    """The CPU seconds that the first segment takes to compile, and its executable."""
    device = open_device("vulkan")
    device.capabilities = dataclasses.replace(device.capabilities, architecture=NVIDIA, matrix=NVIDIA.matrix, **H100)
    session = anygpu.InferenceSession(model, "vulkan", fallback=False)

    def compile_and_stop(segment, *arguments, **keywords):
        start = time.process_time()
        executable = compile_segment(segment, *arguments, **keywords).target
        assert executable.end == segment.stop, "the model must be one segment"
        raise Planned(time.process_time() - start, executable)

    with (
        patch.object(compiler, "compile_segment", compile_and_stop),
        patch.object(segments, "probe", lambda _: NVIDIA.matrix),
        patch.object(session._engine.pipelines, "start"),
    ):
        try:
            session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
        except Planned as planned:
            return planned.args


def main():
    with tempfile.TemporaryDirectory() as folder:
        for build in (fused_decoder, plain_decoder):
            graph = Graph(Path(folder))
            build(graph)
            graph.save(build.__name__)
            for phase in PHASES:
                command = [sys.executable, sys.argv[0], f"{folder}/{build.__name__}.onnx", phase]
                lines = [subprocess.check_output(command, text=True) for _ in range(REPEATS)]
                print(f"{build.__name__:14} {phase:7} {min(lines, key=lambda line: float(line.split()[0]))}", end="")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        os.environ["ANYGPU_CACHE_DIR"] = tempfile.mkdtemp(dir=Path(sys.argv[1]).parent)
        seconds, made = plan(sys.argv[1], feeds_for(sys.argv[2]))
        print(f"{seconds:.2f} s for {len(made.dispatches)} dispatches of {len(made.kernels)} kernels")
    else:
        main()
