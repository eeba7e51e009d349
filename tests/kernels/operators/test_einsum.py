import numpy as np
import pytest
from support import assert_same, build, check, kernels_of, node, normal, single

import anygpu


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bij, bjk -> bki", [(2, 5, 6), (2, 6, 7)]),
        ("ba,Ac", [(2, 3), (4, 2)]),
        ("...ij,...jk", [(3, 1, 2, 4), (5, 4, 2)]),
        ("i...i,j->j...", [(3, 2, 3), (4,)]),
        ("ij,jk,kl,m->li", [(2, 3), (3, 4), (4, 5), (3,)]),
        ("ij,ij->i", [(3, 1), (1, 4)]),
        ("ii", [(4, 4)]),
        (",i->i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_equations(device, equation, shapes):
    arrays = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    expected = [np.asarray(np.einsum(equation, *arrays))]
    check(device, *single("Einsum", *arrays, equation=equation), reference=lambda *_: expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_integers_wrap_in_their_own_type(device, dtype):
    a = (np.arange(30).reshape(5, 6) * 3_000_000_019).astype(dtype)
    check(device, *single("Einsum", a, a, equation="ij,kj->ik"), reference=lambda *_: [a @ a.T])


def test_attention_spelled_with_einsum_is_one_kernel_at_any_length(device):
    nodes = [
        node("Einsum", "q k", "scores", equation="bqhd,bkhd->bhqk"),
        node("Softmax", "scores", "weights"),
        node("Einsum", "weights v", equation="bhqk,bkhd->bqhd"),
    ]
    feeds = {name: normal(2, 20, 3, 16, seed=n) for n, name in enumerate("qkv")}
    model = build(nodes, feeds, dynamic={name: {1: "length"} for name in feeds})
    session = check(device, model, feeds)
    feeds = {name: normal(2, 27, 3, 16, seed=n) for n, name in enumerate("qkv")}
    assert_same(session.run(None, feeds), check(device, model, feeds).run(None, feeds))
    assert kernels_of(session) == ["attention"]


@pytest.mark.parametrize(
    "equation",
    ["ij,jk->iz", "ij->i", "ijk,jk", "ij,jk->ii", "i.j,jk", "ii,jk", "ij,ij", "...i...,jk", "ij,j_k", "i\tj,jk"],
)
def test_bad_equations_name_the_node(device, equation):
    model, feeds = single("Einsum", normal(2, 3), normal(3, 4), equation=equation)
    with pytest.raises(anygpu.Error, match="Einsum node"):
        anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)
