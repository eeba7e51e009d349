import numpy as np
import pytest
from support import assert_same, build, check, node, normal, on_onnxruntime, scaled

import anygpu

pytestmark = pytest.mark.usefixtures("guarded_memory")

EXPERTS, WIDTH, INNER = 5, 64, 32
SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "swiglu_limit": 1.0,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
}
SHAPES = {1: (EXPERTS, 2 * INNER, WIDTH), 2: (EXPERTS, WIDTH, INNER)}


def mixture(op_type, inputs, constants, tokens, dtype=np.float32, **attributes):
    feeds = {"x": normal(1, tokens, WIDTH, dtype=dtype), "logits": normal(tokens, EXPERTS, seed=1, dtype=dtype)}
    if "router" in inputs:
        feeds["router"] = abs(normal(tokens, EXPERTS, seed=2, dtype=dtype))
    nodes = [node(op_type, f"x logits {inputs}", domain="com.microsoft", k=2, **attributes)]
    constants = {name: array for name, array in constants.items() if name in inputs.split()}
    return build(nodes, feeds, constants, dynamic={"x": {1: "t"}, "logits": {0: "t"}, "router": {0: "t"}}), feeds


def floats(shapes=SHAPES):
    constants = {f"w{n}": scaled(*shape, depth=shape[2], seed=n) for n, shape in shapes.items()}
    return constants | {f"b{n}": normal(*shape[:2], seed=n) for n, shape in shapes.items()}


def codes(bits, block_size, dtype=np.float32):
    random, constants = np.random.default_rng(0), {}
    for n, (experts, rows, k) in SHAPES.items():
        blocks = [k // block_size] if block_size else []
        zeros = [rows, -(-blocks[0] * bits // 8)] if block_size else [rows * bits // 8]
        constants[f"w{n}"] = random.integers(0, 256, (experts, rows, k * bits // 8), np.uint8)
        constants[f"s{n}"] = (random.uniform(0.1, 0.4, (experts, rows, *blocks)) / 2**bits).astype(dtype)
        constants[f"b{n}"] = normal(experts, rows, seed=n, dtype=dtype)
        constants[f"z{n}"] = random.integers(0, 256, (experts, *zeros), np.uint8)
    return constants


@pytest.mark.parametrize(
    ("inputs", "bits", "block_size", "tokens", "attributes"),
    [
        ("w1 s1 b1 w2 s2 b2", 4, 32, 1, {"normalize_routing_weights": 1}),
        ("w1 s1 b1 w2 s2 b2 _ _ _ z1 z2", 4, 16, 40, {"normalize_routing_weights": 1}),
        ("w1 s1 _ w2 s2 _ _ _ _ z1 z2", 4, 0, 1, {}),
        ("w1 s1 _ w2 s2 _ _ _ _ _ _ _ router", 8, 0, 1, {"normalize_routing_weights": 1}),
    ],
)
def test_quantized_experts(device, inputs, bits, block_size, tokens, attributes):
    attributes = attributes | SWIGLU | ({"block_size": block_size} if block_size else {})
    check(device, *mixture("QMoE", inputs, codes(bits, block_size), tokens, expert_weight_bits=bits, **attributes))


def test_experts_with_uneven_loads_and_ties(device):
    model, feeds = mixture("MoE", "w1 b1 w2 b2", floats(), 40, normalize_routing_weights=1, **SWIGLU)
    session = check(device, model, feeds)
    for logits in (np.zeros((40, EXPERTS), np.float32), feeds["logits"] + np.float32([9, -9, 0, -9, 0])):
        changed = feeds | {"logits": logits}
        assert_same(session.run(None, changed), on_onnxruntime(model, changed))


def test_experts_that_are_not_chosen_are_not_used(device):
    constants = floats({1: (EXPERTS, INNER, WIDTH), 2: SHAPES[2]})
    for array in constants.values():
        array[3] = np.nan
    model, feeds = mixture("MoE", "w1 b1 w2", constants, 1, activation_type="gelu")
    feeds["logits"][:, 3] = -2
    assert np.isfinite(check(device, model, feeds).run(None, feeds)[0]).all()


def test_a_third_projection_is_the_linear_term(device):
    """onnxruntime's CPU provider has only the interleaved form, so that is the reference."""
    fused = floats()
    apart = fused | {f"{kind}{n}": fused[f"{kind}1"][:, start::2] for kind in "wb" for n, start in [(1, 0), (3, 1)]}
    reference, _ = mixture("MoE", "w1 b1 w2 b2", fused, 1, activation_type="swiglu", swiglu_fusion=1)
    model, feeds = mixture("MoE", "w1 b1 w2 b2 w3 b3", apart, 1, activation_type="silu")
    check(device, model, feeds, reference=lambda _, feeds: on_onnxruntime(reference, feeds))


def test_scales_of_the_wrong_shape_are_refused(device):
    model, feeds = mixture("QMoE", "w1 s1 _ w2 s2", codes(4, 16), 1, block_size=32, **SWIGLU)
    with pytest.raises(anygpu.Error, match=r"needs scales of shape \[5, 64, 2\], but has \[5, 64, 4\]"):
        anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)
