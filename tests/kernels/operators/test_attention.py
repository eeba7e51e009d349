"""Attention in ONNX's form and in onnxruntime's, and rotary embeddings."""

import numpy as np
import pytest
from support import assert_same, build, check, kernels_of, node, normal, on_onnxruntime, on_reference

import anygpu


def i32(*values):
    return np.array(values, np.int32)


def model_of(op_type, inputs, feeds, outputs="y", dynamic=None, domain="com.microsoft", **attributes):
    nodes = [node(op_type, inputs, outputs, domain=domain, **attributes)]
    return build(nodes, feeds, opset=21 if domain else 25, dynamic=dynamic)


def tables(length, pairs):
    angles = np.arange(length, dtype=np.float32)[:, None] * 0.7 ** np.arange(pairs, dtype=np.float32)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def cached_feeds(tokens, past):
    shapes = {"q": (2, tokens, 64), "k": (2, tokens, 32), "v": (2, tokens, 16), "pk": (2, 2, past, 16)}
    feeds = {name: normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    mask = normal(2, 1, tokens, past + tokens, seed=7) > -0.5
    mask[1, :, 2] = False
    return feeds | {"pv": normal(2, 2, past, 8, seed=6), "mask": mask}


def test_grouped_heads_with_a_cache_are_one_attention_kernel_at_any_length(device):
    dynamic = {name: {1: "new"} for name in "qkv"} | {"pk": {2: "past"}, "pv": {2: "past"}}
    dynamic["mask"] = {2: "new", 3: "total"}
    options = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "softcap": 3.0, "left_window_size": 20}
    feeds = cached_feeds(20, 18)
    model = model_of("Attention", "q k v mask pk pv", feeds, "y key value", dynamic, "", **options)
    session = check(device, model, feeds, reference=on_reference)
    compiled = session._engine.pipelines.compiled
    assert_same(session.run(None, cached_feeds(23, 31)), on_reference(model, cached_feeds(23, 31)))
    assert session._engine.pipelines.compiled == compiled
    assert kernels_of(session).count("attention") == 1


def test_a_masked_row_is_zero_but_a_nan_is_not_hidden(device):
    feeds = {name: normal(1, 1, 3, 4, seed=n) for n, name in enumerate("qkv")}
    feeds["q"][0, 0, 1, 0] = np.nan
    feeds["mask"] = np.float32([[-np.inf] * 2, [0, 1], [0, -np.inf]])  # Shorter than the keys.
    model = model_of("Attention", "q k v mask", feeds, "y _ _ weights", domain="", qk_matmul_output_mode=3)
    y, weights = anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)
    assert_same([y[0, 0]], [np.stack([np.zeros(4), np.full(4, np.nan), feeds["v"][0, 0, 0]], dtype=np.float32)])
    assert weights[0, 0, ::2].tolist() == [[0, 0, 0], [1, 0, 0]]


def test_half_scores_are_scaled_before_they_can_overflow(device):
    q = np.full((1, 1, 2, 64), 40, np.float16)
    feeds = {"q": q, "k": q, "v": normal(1, 1, 2, 8, dtype=np.float16)}
    check(device, model_of("Attention", "q k v", feeds, domain=""), feeds, reference=on_reference)


MASKS = {
    "ends": i32(5, 3),
    "ends and starts": i32(7, 5, 1, 0),
    "keys": i32([1, 1, 0, 1, 1, 1, 1], [1, 0, 0, 1, 1, 0, 0]),
    "pairs": np.maximum(normal(2, 4, 7) > 0, np.arange(7) == 0).astype(np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_its_projection(device, mask):
    feeds = {"x": normal(2, 4, 6), "w": normal(6, 24, seed=1) / 2, "b": normal(24, seed=2), "mask": MASKS[mask]}
    feeds["past"] = normal(2, 2, 2, 3, 4, seed=3)
    check(device, model_of("Attention", "x w b mask past", feeds, "y now", num_heads=2, unidirectional=1), feeds)


def test_attention_with_narrower_values_and_a_bias_on_its_scores(device):
    feeds = {"x": normal(2, 9, 6), "w": normal(6, 20, seed=1), "b": normal(20, seed=2), "added": normal(1, 2, 9, 9)}
    options = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4], "scale": 0.1}
    check(device, model_of("Attention", "x w b _ _ added", feeds, **options), feeds)


def test_multi_head_attention(device):
    feeds = {name: normal(2, 4, 8, seed=n) for n, name in enumerate("qkv")}
    feeds |= {"b": normal(24, seed=4), "mask": MASKS["keys"], "added": normal(2, 1, 4, 7, seed=5)}
    feeds |= {"pk": normal(2, 2, 3, 4, seed=6), "pv": normal(2, 2, 3, 4, seed=7)}
    inputs, options = "q k v b mask added pk pv", {"num_heads": 2, "unidirectional": 1, "mask_filter_value": -3.0}
    check(device, model_of("MultiHeadAttention", inputs, feeds, "y key value", **options), feeds)


def test_multi_head_attention_takes_its_inputs_packed_or_split_into_heads(device):
    q, k, v = (normal(2, 5, 2, 4, seed=n) for n in range(3))
    apart = {name: x.reshape(2, 5, 8) for name, x in zip("qkv", (q, k, v))}
    expected = on_onnxruntime(model_of("MultiHeadAttention", "q k v", apart, num_heads=2), apart)
    for feeds in (
        {"q": np.stack([q, k, v], 3)},
        {"q": apart["q"], "k": np.stack([k, v], 3)},
        {"q": apart["q"], "k": k.transpose(0, 2, 1, 3), "v": v.transpose(0, 2, 1, 3)},
    ):
        model = model_of("MultiHeadAttention", list(feeds), feeds, num_heads=2)
        check(device, model, feeds, reference=lambda *_: expected)


GROUPS = {"num_heads": 4, "kv_num_heads": 2}


def group_feeds(tokens, held, lengths):
    feeds = {
        name: normal(len(lengths), tokens, size, seed=n) for n, (name, size) in enumerate(zip("qkv", (64, 32, 32)))
    }
    feeds |= {name: normal(len(lengths), 2, held, 16, seed=4 + n) for n, name in enumerate(["pk", "pv"])}
    return feeds | {"last": i32(*lengths) - 1, "total": np.array(max(lengths), np.int32), **tables(40, 8)}


@pytest.mark.parametrize(
    "tokens, held, lengths, options",
    [
        (9, 0, [9, 9], {"do_rotary": 1, "local_window_size": 3}),
        (1, 6, [7, 4], {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}),
        (3, 12, [8], {"do_rotary": 1, "scale": 0.5, "local_window_size": 5}),
    ],
    ids=["prompt", "uneven step", "roomy cache"],
)
def test_group_query_attention(device, tokens, held, lengths, options):
    feeds = group_feeds(tokens, held, lengths)
    check(device, model_of("GroupQueryAttention", list(feeds), feeds, "y key value", **GROUPS, **options), feeds)


def test_group_query_attention_packed_with_positions_and_a_bias(device):
    feeds = group_feeds(1, 6, [7, 7])
    feeds["q"] = np.concatenate([feeds["q"], feeds.pop("k"), feeds.pop("v")], 2)
    feeds |= {"positions": np.int64([[11], [3]]), "added": normal(2, 1, 1, 7)}
    inputs = "q _ _ pk pv last total cos sin positions added"
    check(device, model_of("GroupQueryAttention", inputs, feeds, "y key value", do_rotary=1, **GROUPS), feeds)


def test_a_padded_prompt_and_a_length_beyond_the_cache(device):
    feeds = group_feeds(5, 0, [5, 3])
    model = model_of("GroupQueryAttention", list(feeds)[:7], feeds, "y key value", **GROUPS)
    found, expected = (
        anygpu.InferenceSession(model, device, fallback=False).run(None, feeds),
        on_onnxruntime(model, feeds),
    )
    assert_same([found[0][:, :3], *found[1:]], [expected[0][:, :3], *expected[1:]])
    assert np.isfinite(found[0]).all()
    feeds = group_feeds(1, 6, [7, 7]) | {"last": i32(6, 30)}
    model = model_of("GroupQueryAttention", list(feeds)[:7], feeds, "y key value", **GROUPS)
    with pytest.raises(anygpu.Error, match="seqlens_k does not fit the cache"):
        anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)


def test_generating_with_a_growing_cache_compiles_once(device):
    feeds, dynamic = group_feeds(1, 17, [18]), {"pk": {2: "past"}, "pv": {2: "past"}}
    model = model_of("GroupQueryAttention", list(feeds), feeds, "y key value", dynamic, do_rotary=1, **GROUPS)
    session = check(device, model, feeds)
    compiled = session._engine.pipelines.compiled
    for held in (18, 19, 30):
        assert_same(session.run(None, feeds := group_feeds(1, held, [held + 1])), on_onnxruntime(model, feeds))
    assert session._engine.pipelines.compiled == compiled


@pytest.mark.parametrize(
    "shape, positions, options",
    [
        ((2, 3, 16), [5], {}),
        ((2, 2, 3, 8), [[0, 9, 4], [2, 2, 1]], {"interleaved": 1}),
        ((2, 3, 24), [[0, 9, 4], [2, 2, 1]], {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_onnxruntimes_rotary_embedding(device, shape, positions, options):
    feeds = {"x": normal(*shape), "positions": np.int64(positions), **tables(10, 4)}
    check(device, model_of("RotaryEmbedding", list(feeds), feeds, **options), feeds)
