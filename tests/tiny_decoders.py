"""One-layer decoders with each kind of cache, and a tokenizer for them."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from support import i64, node, normal, on_onnxruntime, scaled

MS = "com.microsoft"
VOCABULARY, WIDTH, POSITIONS = 260, 32, 64
END = 257
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"


def _fixed():
    """As onnxruntime-genai's builder writes it."""
    angles = np.arange(POSITIONS, dtype=np.float32)[:, None] / np.arange(1, 9, dtype=np.float32)
    attention = "q k v past_key_values.0.key past_key_values.0.value last total cos sin"
    heads = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1}
    nodes = [
        node("ReduceSum", "attention_mask one", "count"),
        node("Sub", "count one", "last64"),
        node("Cast", "last64", "last", to=TensorProto.INT32),
        node("Shape", "attention_mask", "shape"),
        node("Gather", "shape second", "total64"),
        node("Cast", "total64", "total", to=TensorProto.INT32),
        node("GroupQueryAttention", attention, "mixed present.0.key present.0.value", domain=MS, **heads),
    ]
    states = {f"past_key_values.0.{part}": ["batch", 2, "past", "kv_cache_dim"] for part in ("key", "value")}
    return nodes, {"second": np.array(1), "cos": np.cos(angles), "sin": np.sin(angles)}, states


def _growing():
    """As torch and optimum export it."""
    nodes = [
        node("Concat", "past_key_values.0.key k", "present.0.key", axis=1),
        node("Concat", "past_key_values.0.value v", "present.0.value", axis=1),
        node("Transpose", "present.0.key", "keys", perm=[0, 2, 1]),
        node("MatMul", "q keys", "scores"),
        node("CumSum", "attention_mask second", "counts"),
        node("Unsqueeze", "position_ids two", "positions"),
        node("Sub", "counts one", "places"),
        node("Greater", "places positions", "is_later"),
        node("Where", "is_later lowest scores", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights present.0.value", "mixed"),
    ]
    states = {f"past_key_values.0.{part}": ["batch", "past", WIDTH] for part in ("key", "value")}
    return nodes, {"second": np.array(1), "two": i64(2), "lowest": np.float32(-1e30)}, states


def _recurrent():
    """Attention, and beside it a running sum, which cannot be rewound."""
    nodes, constants, states = _fixed()
    nodes[-1].output[0] = "attended"
    nodes += [
        node("CumSum", "v second", "sums"),
        node("Add", "sums past.0.sum", "running"),
        node("Slice", "running minus end one", "present.0.sum"),
        node("Sin", "running", "bounded"),
        node("Add", "attended bounded", "mixed"),
    ]
    return nodes, constants | {"minus": i64(-1), "end": i64(2**31)}, states | {"past.0.sum": ["batch", 1, WIDTH]}


KINDS = {"fixed": _fixed, "growing": _growing, "recurrent": _recurrent}


def tiny_decoder(kind):
    middle, constants, states = KINDS[kind]()
    nodes = [
        node("Gather", "table input_ids", "x"),
        *(node("MatMul", f"x w{name}", name) for name in "qkv"),
        *middle,
        node("Add", "x mixed", "stream"),
        node("LayerNormalization", "stream gain", "normed"),
        node("MatMul", "normed head", "logits"),
    ]
    constants |= {f"w{name}": scaled(WIDTH, WIDTH, depth=WIDTH, seed=seed) for seed, name in enumerate("qkv")}
    constants |= {"table": normal(VOCABULARY, WIDTH), "gain": normal(WIDTH), "one": i64(1)}
    constants["head"] = scaled(WIDTH, VOCABULARY, depth=WIDTH, seed=4)
    integers = {"input_ids": "tokens", "attention_mask": "total"}
    if kind == "growing":
        integers["position_ids"] = "tokens"
    inputs = [helper.make_tensor_value_info(n, TensorProto.INT64, ["batch", size]) for n, size in integers.items()]
    inputs += [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in states.items()]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "tokens", VOCABULARY])]
    outputs += [helper.make_tensor_value_info(f"present.{n.split('.', 1)[1]}", TensorProto.FLOAT, None) for n in states]
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MS, 1)]
    graph = helper.make_graph(nodes, kind, inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def expected_logits(model, tokens):
    """onnxruntime's logits for the last of these tokens, from one run with no cache."""
    sizes = {"batch": 1, "past": 0, "kv_cache_dim": WIDTH // 2}
    known = {"input_ids": tokens, "attention_mask": [1] * len(tokens), "position_ids": range(len(tokens))}
    feeds = {}
    for value in model.graph.input:
        if value.name in known:
            feeds[value.name] = i64(*known[value.name])[None]
        else:
            shape = [sizes.get(size.dim_param, size.dim_value) for size in value.type.tensor_type.shape.dim]
            feeds[value.name] = np.zeros(shape, np.float32)
    return on_onnxruntime(model, feeds)[0][0, -1]


def expected_tokens(model, prompt, count, ends=()):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and (token := int(expected_logits(model, tokens).argmax())) not in ends:
        tokens.append(token)
    return tokens[len(prompt) :]


def byte_tokenizer():
    """A token for each byte, then <s> and </s>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def write_folder(folder, kind="fixed", graph="model.onnx", template=TEMPLATE):
    (folder / graph).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model := tiny_decoder(kind), folder / graph)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "</s>"}))
    return model
