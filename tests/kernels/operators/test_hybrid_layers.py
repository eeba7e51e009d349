"""The operators of LFM2 and Qwen3.5."""

import numpy as np
import pytest
from support import assert_same, build, check, i64, node, normal, on_onnxruntime

import anygpu
from anygpu_graph.importing.schemas import onnxruntime_schema
from anygpu_kernels.operators import linear_attention

pytestmark = pytest.mark.usefixtures("guarded_memory")


def vendor(op_type, inputs, outputs, feeds, dynamic=None, **attributes):
    feeds = {name: array for name, array in feeds.items() if name in inputs.split()}
    nodes = [node(op_type, inputs, outputs, domain="com.microsoft", **attributes)]
    return build(nodes, feeds, dynamic=dynamic), feeds


def recurrence(rule, tokens=5, heads=(2, 2, 2), height=8, width=8, per_row=False, past="past", **attributes):
    queries, keys, values = heads
    feeds = {
        "q": normal(2, tokens, queries * height),
        "k": normal(2, tokens, keys * height, seed=1) / np.float32(height**0.5),
        "v": normal(2, tokens, values * width, seed=2),
        "past": normal(2, values, height, width, seed=3),
        "decay": -abs(normal(2, tokens, values * height if per_row else values, seed=4)),
        "beta": abs(normal(2, tokens, 1 if per_row else values, seed=5)) * np.float32(0.3),
    }
    inputs = f"q k v {past} {'decay' if 'gated' in rule else '_'} {'beta' if 'delta' in rule else '_'}"
    dynamic = {name: {1: "tokens"} for name in feeds if name != "past"}
    attributes |= {"q_num_heads": queries, "kv_num_heads": values, "update_rule": rule}
    return vendor("LinearAttention", inputs, "y state", feeds, dynamic, **attributes)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("gated_delta", {"heads": (2, 2, 4), "height": 40, "width": 20, "scale": 1.0}),
        ("gated_delta", {"tokens": 1, "heads": (4, 1, 2), "per_row": True}),
        ("delta", {"height": 5, "width": 3, "past": "_"}),
        ("gated", {"per_row": True}),
        ("linear", {}),
    ],
)
def test_linear_attention(device, rule, options):
    check(device, *recurrence(rule, **options))


def test_an_expanded_decay_keeps_its_factors_in_float32(device):
    """The logarithms are exact in float16, but their exponentials would round to 1."""
    feeds = {name: normal(2, 64, 16, seed=seed) for seed, name in enumerate("qkv")} | {"a": np.ones((64, 8), "f")}
    constants = {"w": np.full((8, 2), -(2.0**-15), "f"), "shape": i64(2, 64, 2)}
    options = {"domain": "com.microsoft", "q_num_heads": 2, "kv_num_heads": 2, "update_rule": "gated"}
    nodes = [node("MatMul", "a w", "logs"), node("Expand", "logs shape", "decay")]
    nodes.append(node("LinearAttention", "q k v _ decay", "y state", **options))
    check(device, build(nodes, feeds, constants), feeds, 1e-3, precision="fp16")


def test_linear_attention_carries_its_state_between_launches(device, monkeypatch):
    monkeypatch.setattr(linear_attention, "TOKENS_PER_LAUNCH", 8)
    session = check(device, *recurrence("gated_delta", tokens=11, scale=0.25))
    model, feeds = recurrence("gated_delta", tokens=3, scale=0.25)
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("inputs", "shape", "state", "attributes"),
    [
        ("x w b past", (2, 6, 5), (2, 6, 3), {"activation": "silu"}),
        ("x w _ past", (1, 6, 1), (1, 6, 6), {"dilation": 2}),
        ("x w", (1, 6, 2), (), {}),
        ("x w b past", (2, 4, 2, 3), (2, 3, 2, 3), {"channels_last": 1}),
    ],
)
def test_causal_conv_with_state(device, inputs, shape, state, attributes):
    feeds = {"x": normal(*shape), "w": normal(6, 1, 4, seed=1), "b": normal(6, seed=2), "past": normal(*state, seed=3)}
    check(device, *vendor("CausalConvWithState", inputs, "y state", feeds, **attributes))


def test_linear_attention_gate(device):
    feeds = {"a": normal(1, 3, 4) * 40, "bias": normal(4, seed=1), "scale": normal(4, seed=2), "b": normal(1, 3, 4)}
    check(device, *vendor("LinearAttentionGate", "a bias scale b", "decay beta", feeds))


@pytest.mark.parametrize(("activation", "dtype"), [(None, np.float32), ("silu", np.float32), ("sigmoid", np.float16)])
def test_gated_rms_norm(device, activation, dtype):
    shapes = {"x": (2, 3, 24), "scale": (8,), "gate": (2, 3, 24)}
    feeds = {name: normal(*shape, seed=seed, dtype=dtype) for seed, (name, shape) in enumerate(shapes.items())}
    if activation and "activation" not in onnxruntime_schema("com.microsoft", "GatedRMSNorm", 1).attributes:
        pytest.skip("this onnxruntime has only the default activation")
    check(device, *vendor("GatedRMSNorm", "x scale gate", "y", feeds, activation=activation, epsilon=0.1))


def test_gated_add(device):
    feeds = {"x": normal(2, 3, 8), "other": normal(2, 3, 8, seed=1), "gate": normal(2, 3, 1, seed=2)}
    check(device, *vendor("GatedAdd", "x other gate", "y", feeds))


def rotation(shape, **attributes):
    positions = np.random.default_rng(0).integers(0, 9, (3, 2, 3))
    feeds = {"x": normal(*shape), "at": positions, "cos": normal(9, 8, seed=1), "sin": normal(9, 8, seed=2)}
    return vendor("MRotaryEmbedding", "x at cos sin", "y", feeds, mrope_section=[5, 2, 1], **attributes)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 48), {"num_heads": 2, "rotary_embedding_dim": 16, "mrope_layout": 1}),
        ((2, 2, 3, 16), {"interleaved": 1}),
    ],
)
def test_rotary_embedding_in_three_streams(device, shape, attributes):
    model, feeds = rotation(shape, **attributes)
    session = check(device, model, feeds)
    with pytest.raises(anygpu.Error, match="a position is out of range"):
        session.run(None, feeds | {"at": feeds["at"] + 9})


def test_a_state_of_the_wrong_shape_is_refused(device):
    feeds = {"x": normal(1, 6, 2), "w": normal(6, 1, 4), "past": normal(1, 6, 2)}
    model, feeds = vendor("CausalConvWithState", "x w _ past", "y state", feeds)
    with pytest.raises(anygpu.Error, match=r"does not fit a state of shape \[1, 6, 3\]"):
        anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)
