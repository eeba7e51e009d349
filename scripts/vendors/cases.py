"""What the vendors' compilers are given: large operators, and one layer of each kind from common models."""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("benchmarks", "tests")]
import decoders
from random_graphs import RandomGraph

from anygpu_models import zoo

SCRATCH = tempfile.TemporaryDirectory()
MICROSOFT = "com.microsoft"


def values(*shape, dtype=np.float32):
    """Nothing is run, so any will do that are not all alike."""
    return np.resize(np.arange(1, 252).astype(dtype), shape)


class Graph:
    """`graph.Add(x, y)` adds a node and returns its output. An operand that is no name is a constant."""

    def __init__(self):
        self.nodes, self.weights, self.inputs, self.feeds = [], [], [], {}

    def input(self, *shape, dtype=np.float32, dynamic=()):
        self.feeds[name := f"x{len(self.feeds)}"] = array = values(*shape, dtype=dtype)
        dims = [*dynamic, *shape[len(dynamic) :]]
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), dims))
        return name

    def name_of(self, operand):
        if not isinstance(operand, str):
            array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
            self.weights.append(numpy_helper.from_array(array, operand := f"w{len(self.weights)}"))
        return operand

    def __getattr__(self, op_type):
        def add(*operands, outputs=1, **attributes):
            names = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
            self.nodes.append(helper.make_node(op_type, list(map(self.name_of, operands)), names, **attributes))
            return names[0]

        return add

    def finish(self):
        """The model and its feeds. Its outputs are the values that no node reads."""
        read = {name for node in self.nodes for name in node.input}
        outputs = [ValueInfoProto(name=name) for node in self.nodes for name in node.output if name not in read]
        graph = helper.make_graph(self.nodes, "case", self.inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), self.feeds


def linear(g, x, k, n):
    return g.Add(g.MatMul(x, values(k, n)), values(n))


def conv(g, x, channels, filters, side, stride=1, group=1):
    weights = values(filters, channels // group, side, side), values(filters)
    return g.Conv(x, *weights, pads=[side // 2] * 4, strides=[stride] * 2, group=group)


def attention(g, q, k, v, mask=None):
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.17)
    return g.MatMul(g.Softmax(g.Add(scores, mask) if mask else scores), v)


def self_attention(g, x, width, mask=None):
    heads = [g.Transpose(g.Reshape(linear(g, x, width, width), [0, 0, 12, -1]), perm=[0, 2, 1, 3]) for _ in "qkv"]
    joined = g.Reshape(g.Transpose(attention(g, *heads, mask), perm=[0, 2, 1, 3]), [0, 0, width])
    return linear(g, joined, width, width)


def perceptron(g, x, width):
    return linear(g, g.Gelu(linear(g, x, width, 4 * width)), 4 * width, width)


def norm(g, x, width):
    return g.LayerNormalization(x, values(width), values(width))


def quantized(g, rows, size=2048, **more):
    codes, scales = values(size, size // 32, 16, dtype=np.uint8), values(size * size // 32)
    g.MatMulNBits(g.input(rows, size), codes, scales, K=size, N=size, bits=4, block_size=32, domain=MICROSOFT, **more)


def rounded(g, x, zero):
    return g.DequantizeLinear(g.QuantizeLinear(x, 0.03, zero), 0.03, zero)


def qdq_conv(g, batch, channels, size, filters, side, stride=1, group=1, dtype=np.int8, is_residual=False):
    """As onnxruntime's quantiser writes it. Unsigned weights have zero points."""
    scales, zero = values(filters) / 1024, dtype(7)
    codes = values(filters, channels // group, side, side, dtype=dtype)
    weights = g.DequantizeLinear(codes, scales, np.full(filters, 120 * (dtype is np.uint8), dtype), axis=0)
    bias = g.DequantizeLinear(values(filters, dtype=np.int32), scales * np.float32(0.03), axis=0)
    x = rounded(g, g.input(batch, channels, size, size), zero)
    y = rounded(g, g.Conv(x, weights, bias, pads=[side // 2] * 4, strides=[stride] * 2, group=group), zero)
    g.Transpose(g.QuantizeLinear(g.Add(y, x) if is_residual else y, 0.03, zero), perm=[0, 2, 3, 1])


def dynamic_linear(g, x, k, n):
    g.DynamicQuantizeLinear(x, outputs=3)
    codes, scale, zero = g.nodes[-1].output
    sums = g.MatMulInteger(codes, values(k, n, dtype=np.int8), zero)
    return g.Add(g.Mul(g.Cast(sums, to=1), g.Mul(scale, 0.01)), values(n))


def dynamic_perceptron(g):
    dynamic_linear(g, g.Gelu(dynamic_linear(g, norm(g, g.input(4096, 384), 384), 384, 1536)), 1536, 384)


def resnet50(g, batch):
    """Each stage has its first two blocks. The others repeat the second."""
    x = g.Relu(conv(g, g.input(batch, 3, 224, 224), 3, 64, 7, 2))
    x, channels = g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]), 64
    for width, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        y = g.Relu(conv(g, g.Relu(conv(g, x, channels, width, 1)), width, width, 3, stride))
        shortcut = x if channels == 4 * width else conv(g, x, channels, 4 * width, 1, stride)
        x, channels = g.Relu(g.Add(conv(g, y, width, 4 * width, 1), shortcut)), 4 * width
    linear(g, g.Flatten(g.GlobalAveragePool(x)), channels, 1000)


def minilm(g, batch):
    ids, mask = (g.input(batch, 128, dtype=np.int64, dynamic=("batch", "length")) for _ in range(2))
    mask = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=1)), -3.4e38)
    x = norm(g, g.Gather(values(512, 384), ids), 384)
    x = norm(g, g.Add(x, self_attention(g, x, 384, mask)), 384)
    norm(g, g.Add(x, perceptron(g, x, 384)), 384)


def vit(g, batch):
    patches = g.Conv(g.input(batch, 3, 224, 224), values(768, 3, 16, 16), values(768), strides=[16, 16])
    tokens = g.Transpose(g.Reshape(patches, [batch, 768, 196]), perm=[0, 2, 1])
    x = g.Add(g.Concat(values(batch, 1, 768), tokens, axis=1), values(197, 768))
    x = g.Add(x, self_attention(g, norm(g, x, 768), 768))
    x = g.Add(x, perceptron(g, norm(g, x, 768), 768))
    linear(g, g.Gather(norm(g, x, 768), 0, axis=1), 768, 1000)


@functools.cache
def decoder_file(size):
    return decoders.write(size, Path(SCRATCH.name, f"{size.width}.onnx"))


def decoder(name, tokens, past):
    size = decoders.SIZES[name]._replace(layers=1, vocabulary=8192)
    cache = np.zeros((1, size.kv_heads, past, size.head), np.float16)
    feeds = {"input_ids": np.zeros((1, tokens), np.int64), "attention_mask": np.ones((1, past + tokens), np.int64)}
    return decoder_file(size), feeds | dict.fromkeys(decoders.cache_names("past_key_values", 0), cache)


def built(write):
    def build():
        write(graph := Graph())
        return graph.finish()

    return build


def random_graph(seed):
    graph = RandomGraph(seed, family="UNKNOWN")  # Any family makes it rich in products.
    return graph.model(graph.outputs), graph.feeds(0)


def case_named(name):
    """The model and inputs of one of CASES, of a random graph's seed, or of a model of the zoo."""
    return CASES[name]() if name in CASES else random_graph(int(name)) if name.isdigit() else zoo.fetch(name)


OPERATORS = {
    "matmul2048": lambda g: g.MatMul(g.input(2048, 2048), g.input(2048, 2048)),
    "linear_vit": lambda g: g.Gelu(linear(g, g.input(1576, 768), 768, 3072)),
    "linear_minilm": lambda g: g.Gelu(linear(g, g.input(128, 384), 384, 1536)),
    "gemv": lambda g: g.Gelu(linear(g, g.input(1, 2048), 2048, 2048)),
    "conv3x3": lambda g: g.Relu(conv(g, g.input(32, 128, 28, 28), 128, 128, 3)),
    "conv3x3_narrow": lambda g: g.LeakyRelu(conv(g, g.input(1, 128, 160, 160), 128, 32, 3)),
    "conv3x3_small": lambda g: g.Relu(conv(g, g.input(1, 256, 14, 14), 256, 256, 3)),
    "conv1x1": lambda g: g.Relu(conv(g, g.input(32, 256, 14, 14), 256, 1024, 1)),
    "conv1x1_short": lambda g: g.Relu(conv(g, g.input(8, 24, 56, 56), 24, 144, 1)),
    "conv7x7": lambda g: g.Relu(conv(g, g.input(8, 3, 224, 224), 3, 64, 7, 2)),
    "depthwise": lambda g: g.Relu(conv(g, g.input(8, 144, 56, 56), 144, 144, 3, group=144)),
    "attn_d32": lambda g: attention(g, *(g.input(32, 12, 128, 32) for _ in "qkv")),
    "attn_d64": lambda g: attention(g, *(g.input(8, 12, 197, 64) for _ in "qkv")),
    "attn_d128": lambda g: attention(g, *(g.input(1, 16, 1024, 128) for _ in "qkv")),
    "decode_d8": lambda g: attention(g, *(g.input(1, 4, length, 8) for length in (2, 500, 500))),
    "decode_d16": lambda g: attention(g, *(g.input(1, 4, length, 16) for length in (2, 500, 500))),
    "decode_d32": lambda g: attention(g, *(g.input(1, 4, length, 32) for length in (2, 500, 500))),
    "softmax": lambda g: g.Softmax(g.input(4096, 1000)),
    "softmax_vocab": lambda g: g.Softmax(g.input(8, 50257)),
    "layernorm": lambda g: norm(g, g.input(1576, 768), 768),
    "topk": lambda g: g.TopK(g.input(8, 8400), [300], outputs=2),
    "gridsample": lambda g: g.GridSample(g.input(2, 64, 256, 256), g.input(2, 256, 256, 2), align_corners=1),
    "int8": lambda g: g.MatMulInteger(g.input(512, 768, dtype=np.uint8), values(768, 768, dtype=np.int8)),
    "int8_conv3x3": lambda g: qdq_conv(g, 32, 128, 28, 128, 3),
    "int8_residual": lambda g: qdq_conv(g, 32, 256, 14, 256, 1, is_residual=True),
    "int8_conv7x7": lambda g: qdq_conv(g, 8, 3, 224, 64, 7, 2),
    "int8_unsigned": lambda g: qdq_conv(g, 1, 64, 56, 64, 3, dtype=np.uint8),
    "int8_depthwise": lambda g: qdq_conv(g, 8, 144, 56, 144, 3, group=144),
    "int8_dynamic": dynamic_perceptron,
    "nbits_m1": lambda g: quantized(g, 1),
    "nbits_m8": lambda g: quantized(g, 8),
    "nbits_m8_integers": lambda g: quantized(g, 8, accuracy_level=4),
    "nbits_m256": lambda g: quantized(g, 256),
    "lstm": lambda g: g.LSTM(g.input(50, 1, 128), values(1, 1024, 128), values(1, 1024, 256), hidden_size=256),
    "gru_of_one": lambda g: g.GRU(g.input(3, 2, 8), values(1, 3, 8), values(1, 3, 1), hidden_size=1),
    "div": lambda g: g.Div(g.input(4096), g.input(4096)),
}
MODELS = {
    f"{write.__name__}_{batch}": built(functools.partial(write, batch=batch))
    for write, large in ((resnet50, 32), (minilm, 32), (vit, 8))
    for batch in (1, large)
} | {
    f"{name}_{step}": functools.partial(decoder, name, tokens, past)
    for name in ("llama_1b", "llama_7b")
    for step, tokens, past in (("prompt", 512, 0), ("token", 1, 1024))
}
CASES = {name: built(write) for name, write in OPERATORS.items()} | MODELS
