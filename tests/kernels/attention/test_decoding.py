"""Attention over a cache: split keys, skipped blocks, and all of GroupQueryAttention's inputs and attributes."""

import numpy as np
import pytest
from quick_drivers import on_quick_drivers, sampled
from support import IS_SHRUNK, assert_same, build, check, kernels_of, node, normal, on_onnxruntime, on_reference

import anygpu
from anygpu_kernels.attention import split_kv

pytestmark = on_quick_drivers

MICROSOFT = {"domain": "com.microsoft"}
INPUTS = ["q", "k", "v", "pk", "pv", "last", "total", "cos", "sin", "positions", "bias", "sinks"]
INPUTS += ["ks", "vs", "qw", "kw", "counts"]


def grouped(tokens, lengths, held, more=None, outputs="y key value", width=16, dtype=np.float32, **attributes):
    """GroupQueryAttention with four heads on two. `more` adds or replaces inputs."""
    batch = len(lengths)
    shapes = {"q": (batch, tokens, 4 * width), "k": (batch, tokens, 2 * width), "v": (batch, tokens, 2 * width)}
    shapes |= dict.fromkeys(["pk", "pv"], (batch, 2, held, width))
    feeds = {name: normal(*shape, seed=n, dtype=dtype) for n, (name, shape) in enumerate(shapes.items())}
    feeds |= {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}
    if attributes.get("do_rotary"):
        angles = np.arange(max(lengths) + tokens)[:, None] * 0.7 ** np.arange(width // 2)
        feeds |= {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    feeds |= more or {}
    inputs = [name if name in feeds else "" for name in INPUTS[: max(map(INPUTS.index, feeds)) + 1]]
    attention = node("GroupQueryAttention", inputs, outputs, num_heads=4, kv_num_heads=2, **MICROSOFT, **attributes)
    return build([attention], feeds), feeds


def run(device, model, feeds):
    return anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)


def test_a_step_is_two_kernels_after_those_that_all_layers_share(device):
    session = check(device, *grouped(1, [37, 20], 50, do_rotary=1, dtype=np.float16))
    assert kernels_of(session)[-2:] == ["decode_attention", "join_splits"]
    assert "append" not in kernels_of(session)


@pytest.mark.parametrize(
    ("width", "geometry"), sampled([(24, split_kv.Geometry(8, 4, 2, 4, 4)), (272, split_kv.Geometry(2, 32, 1, 1, 2))])
)
def test_a_gpus_geometry_with_heads_that_leave_lanes_idle(device, monkeypatch, width, geometry):
    monkeypatch.setattr(split_kv, "candidates", lambda *_: [geometry])
    check(device, *grouped(3, [150], 160, width=width, local_window_size=100))


@pytest.mark.parametrize("tokens", [1, 20], ids=["step", "chunk"])
def test_rows_beyond_the_length_are_never_read(device, tokens):
    """The total is only an upper bound here, and the window leaves whole blocks behind."""
    model, feeds = grouped(tokens, [200], 220, {"sinks": normal(4)}, local_window_size=25)
    expected = on_onnxruntime(model, feeds)
    feeds["pk"][:, :, 200 - tokens :] = feeds["pv"][:, :, 200 - tokens :] = np.nan
    if not IS_SHRUNK:  # A device with few bindings does not fuse a chunk's attention.
        feeds["pk"][:, :, :128] = feeds["pv"][:, :, :128] = np.nan
    assert_same(run(device, model, feeds | {"total": np.array(220, np.int32)})[:1], expected[:1])


@pytest.mark.parametrize(
    ("tokens", "more", "attributes"),
    [
        (3, {}, {"smooth_softmax": 1, "causal": 0}),
        (2, {"k": normal(1, 0, 32), "v": normal(1, 0, 32)}, {"do_rotary": 1}),
        (2, {"bias": np.float32([[[[-np.inf] * 6, [0, 1, -np.inf, 2, 0, 1]]]])}, {}),
    ],
    ids=["smooth and bidirectional", "another layer's cache", "a wholly masked row"],
)
def test_options(device, tokens, more, attributes):
    check(device, *grouped(tokens, [6], 8, more, **attributes))


@pytest.mark.parametrize("stage", sampled([1, 2]))
def test_scores_as_an_output(device, stage):
    more = {"bias": normal(1, 1, 3, 5), "sinks": normal(4)}
    check(device, *grouped(3, [5], 8, more, "y key value scores", qk_output=stage, local_window_size=2, softcap=0.5))


def test_queries_and_keys_are_normalised_before_they_turn(device):
    weights = {"qw": normal(16, seed=5), "kw": normal(16, seed=6)}

    def normalised(x, weight, epsilon):
        heads = x.reshape(-1, 16)
        return np.float32(heads / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon) * weight).reshape(x.shape)

    plain, feeds = grouped(1, [4], 8, do_rotary=1)
    normed = {"q": normalised(feeds["q"], weights["qw"], 0.5), "k": normalised(feeds["k"], weights["kw"], 2)}
    expected = on_onnxruntime(plain, feeds | normed)  # Its CPU provider refuses the weights.
    model, feeds = grouped(1, [4], 8, weights, do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=2.0)
    assert_same(run(device, model, feeds), expected)


@pytest.mark.parametrize(("tokens", "lengths", "kept"), sampled([(1, [24, 9], [4, 4]), (11, [17], [7])]))
def test_a_sliding_window_cache(device, tokens, lengths, kept):
    more = {"bias": normal(1, 4, tokens, max(lengths))}
    model, feeds = grouped(tokens, lengths, 8, more, local_window_size=4, sliding_window_cache=1, do_rotary=1)
    (y, *caches), (expected, *expected_caches) = run(device, model, feeds), on_onnxruntime(model, feeds)
    assert_same([y], [expected])
    for sequence, rows in enumerate(kept):
        assert_same([x[sequence, :, :rows] for x in caches], [x[sequence, :, :rows] for x in expected_caches])


def test_chunks_that_are_padded_on_the_right(device):
    counts, lengths = [3, 1, 0], [7, 3, 5]
    model, feeds = grouped(3, lengths, 12, {"counts": np.int32(counts)}, do_rotary=1)
    y, key, value = run(device, model, feeds)
    for n, (count, length) in enumerate(zip(counts[:2], lengths)):
        own = {name: feeds[name][n : n + 1, :count] for name in "qkv"}
        own |= {name: feeds[name][n : n + 1] for name in ("pk", "pv")}
        wanted, *caches = on_onnxruntime(*grouped(count, [length], 12, own, do_rotary=1))
        assert_same(
            [y[n, :count], key[n, :, :length], value[n, :, :length]], [wanted[0], *(x[0, :, :length] for x in caches)]
        )
    assert_same([key[2, :, :5]], [feeds["pk"][2, :, :5]])  # An idle sequence.


def test_a_step_with_one_head(device):
    _, feeds = grouped(1, [5], 8)
    feeds |= {name: feeds[name][..., :16] for name in "qkv"} | {name: feeds[name][:, :1] for name in ("pk", "pv")}
    attention = node("GroupQueryAttention", list(feeds), "y key value", num_heads=1, kv_num_heads=1, **MICROSOFT)
    check(device, build([attention], feeds), feeds)


@pytest.mark.parametrize(("bits", "kind", "tokens"), sampled([(8, "PER_CHANNEL", 1), (4, "PER_TENSOR", 9)]))
def test_a_quantised_cache(device, bits, kind, tokens):
    scale = 0.02 + abs(normal(1, 2, 1, 16)) / 50 if kind == "PER_CHANNEL" else np.float32([0.3])
    past = np.random.default_rng(0).integers(0, 256, (1, 2, 14, 2 * bits)).astype(np.int8 if bits == 8 else np.uint8)
    more = {"ks": scale, "vs": scale, "pk": past, "pv": past[:, ::-1].copy()}
    model, feeds = grouped(tokens, [12], 14, more, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits)
    check(device, model, feeds, 1e-4)


@pytest.mark.parametrize("op_type", ["MultiHeadAttention", "Attention"])
@pytest.mark.parametrize("tokens", sampled([5, 12]))
def test_left_padding_masked_by_minus_infinity(device, op_type, tokens):
    """A padded row sees no key. It must stay finite, or the next layer turns every row into NaN."""
    bias = np.broadcast_to(np.float32([-np.inf] * 2 + [0] * (tokens - 2)), (1, 1, tokens, tokens)).copy()
    feeds, weights = {"x": normal(1, tokens, 16), "bias": bias}, {"w": normal(16, 48) / 4, "b": normal(48)}
    inputs = "x x x _ _ bias" if op_type == "MultiHeadAttention" else "x w b _ _ bias"
    model = build([node(op_type, inputs, num_heads=2, unidirectional=1, **MICROSOFT)], feeds, weights)
    session = check(device, model, feeds)
    assert not session.run(None, feeds | {"bias": np.full_like(bias, -np.inf)})[0].any()


def test_spelled_out_attention_for_one_query_splits_its_keys(device):
    feeds = {"q": normal(1, 2, 1, 8), "k": normal(1, 2, 70, 8, seed=1), "v": normal(1, 2, 70, 8, seed=2)}
    feeds["mask"] = normal(1, 1, 1, 70)
    nodes = [node("Transpose", "k", "kt", perm=[0, 1, 3, 2]), node("MatMul", "q kt", "s"), node("Add", "s mask", "m")]
    nodes += [node("Softmax", "m", "p"), node("MatMul", "p v")]
    assert kernels_of(check(device, build(nodes, feeds), feeds)) == ["decode_attention", "join_splits"]


def test_a_cache_that_the_model_keeps(device):
    feeds = {"q": normal(2, 4, 2, 8), "k": normal(2, 2, 30, 8, seed=1), "v": normal(2, 2, 30, 8, seed=2)}
    feeds["lengths"] = np.int64([17, 1])
    model = build([node("Attention", "q k v _ _ _ lengths", is_causal=1)], feeds, opset=24)
    assert kernels_of(check(device, model, feeds, reference=on_reference))[0] == "decode_attention"
