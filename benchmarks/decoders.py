"""Language models to measure, as onnxruntime-genai's builder writes them: 4-bit weights in blocks of 32,
GroupQueryAttention with rotary embedding, and a cache for each layer. The weights are random.

python benchmarks/decoders.py NAME FOLDER
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

BLOCK = 32
MICROSOFT = "com.microsoft"


class Size(NamedTuple):
    width: int
    layers: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int
    longest: int = 8192

    @property
    def head(self):
        return self.width // self.heads

    @property
    def weight_bytes(self):
        """What one token must read: half a byte a weight, and a float16 scale for each block."""
        layer = self.width * (2 * self.width + 2 * self.kv_heads * self.head + 3 * self.inner)
        return (self.layers * layer + self.width * self.vocabulary) * (1 / 2 + 2 / BLOCK)

    def cache_bytes(self, tokens):
        return 2 * self.layers * self.kv_heads * self.head * tokens * 2


SIZES = {
    "tiny": Size(128, 2, 4, 2, 256, 512, 2048),
    "llama_1b": Size(2048, 16, 32, 8, 8192, 128256),
    "llama_7b": Size(4096, 32, 32, 32, 11008, 32000),
}


class Builder:
    """A graph whose large weights go straight to a file, so that they are never all in memory."""

    def __init__(self, size, data):
        self.size, self.data = size, data
        self.random = np.random.default_rng(0)
        self.nodes, self.weights = [], []

    def constant(self, array):
        name = f"w{len(self.weights)}"
        if array.nbytes < 1024:
            self.weights.append(onnx.numpy_helper.from_array(array, name))
            return name
        type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=type, data_location=TensorProto.EXTERNAL)
        offset = self.data.seek(-self.data.tell() % 4096, 1)
        for key, value in {"location": Path(self.data.name).name, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(array.data)
        self.weights.append(tensor)
        return name

    def node(self, op_type, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, f"{op_type}{len(self.nodes)}", **attributes))
        return outputs[0]

    def linear(self, x, k, n, outputs=None):
        codes = self.random.integers(0, 2**64, n * k // 16, np.uint64).view(np.uint8).reshape(n, k // BLOCK, -1)
        scale = np.float16(0.2 / k**0.5)
        scales = self.random.choice([-scale, scale], n * k // BLOCK)
        attributes = {"K": k, "N": n, "bits": 4, "block_size": BLOCK, "domain": MICROSOFT}
        return self.node("MatMulNBits", x, self.constant(codes), self.constant(scales), outputs=outputs, **attributes)

    def gain(self):
        return self.constant(np.ones(self.size.width, np.float16))

    def add_and_norm(self, stream, x):
        normed, summed = f"normed{len(self.nodes)}", f"sum{len(self.nodes)}"
        attributes = {"outputs": [normed, "", "", summed], "epsilon": 1e-5, "domain": MICROSOFT}
        self.node("SkipSimplifiedLayerNormalization", stream, x, self.gain(), **attributes)
        return normed, summed

    def positions(self):
        """The inputs that every layer's attention shares: lengths, and tables of cosines and sines."""
        size, node, one = self.size, self.node, self.constant(np.array([1]))
        lengths = node("Sub", node("ReduceSum", "attention_mask", one), one)
        total = node("Gather", node("Shape", "attention_mask"), self.constant(np.array(1)))
        angles = np.arange(size.longest)[:, None] * 10000.0 ** (-np.arange(0, size.head, 2) / size.head)
        tables = [self.constant(function(angles).astype(np.float16)) for function in (np.cos, np.sin)]
        return [node("Cast", lengths, to=TensorProto.INT32), node("Cast", total, to=TensorProto.INT32), *tables]

    def layer(self, number, x, stream, positions):
        size, node = self.size, self.node
        past, present = (cache_names(prefix, number) for prefix in ("past_key_values", "present"))
        qkv = self.linear(x, size.width, size.width + 2 * size.kv_heads * size.head)
        attributes = {"num_heads": size.heads, "kv_num_heads": size.kv_heads, "do_rotary": 1, "domain": MICROSOFT}
        outputs = [f"mixed{number}", *present]
        mixed = node("GroupQueryAttention", qkv, "", "", *past, *positions, outputs=outputs, **attributes)
        x, stream = self.add_and_norm(stream, self.linear(mixed, size.width, size.width))
        gate = self.linear(x, size.width, size.inner)
        hidden = node("Mul", node("Mul", gate, node("Sigmoid", gate)), self.linear(x, size.width, size.inner))
        return self.add_and_norm(stream, self.linear(hidden, size.inner, size.width))

    def decoder(self):
        size, positions = self.size, self.positions()
        rows = self.random.standard_normal((509, size.width)).astype(np.float16)
        stream = self.node("Gather", self.constant(np.resize(rows, (size.vocabulary, size.width))), "input_ids")
        x = self.node("SimplifiedLayerNormalization", stream, self.gain(), axis=-1, epsilon=1e-5, stash_type=1)
        for number in range(size.layers):
            x, stream = self.layer(number, x, stream, positions)
        self.linear(x, size.width, size.vocabulary, ["logits"])


def cache_names(prefix, layer):
    return [f"{prefix}.{layer}.{part}" for part in ("key", "value")]


def write(size, path):
    """Write the model, with its weights in a file beside it."""
    path, declare = Path(path), helper.make_tensor_value_info
    with path.with_suffix(".data").open("wb") as data:
        builder = Builder(size, data)
        builder.decoder()

    def caches(prefix, length):
        names = [name for layer in range(size.layers) for name in cache_names(prefix, layer)]
        return [declare(name, TensorProto.FLOAT16, ["batch", size.kv_heads, length, size.head]) for name in names]

    ids = declare("input_ids", TensorProto.INT64, ["batch", "tokens"])
    mask = declare("attention_mask", TensorProto.INT64, ["batch", "total"])
    logits = declare("logits", TensorProto.FLOAT16, ["batch", "tokens", size.vocabulary])
    inputs, outputs = [ids, mask, *caches("past_key_values", "past")], [logits, *caches("present", "total")]
    graph = helper.make_graph(builder.nodes, "decoder", inputs, outputs, builder.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return path


if __name__ == "__main__":
    print(write(SIZES[sys.argv[1]], Path(sys.argv[2], f"{sys.argv[1]}.onnx")))
