"""Random graphs against onnxruntime, and the faults of fusion and planning that are too rare for them to meet."""

import numpy as np
import pytest
from random_graphs import RandomGraph, compiles_slowly
from support import build, check, i64, kernels_of, node, normal

from anygpu.device.discovery import find_device
from anygpu_shaders.ir.tree import Builder, building
from anygpu_shaders.language import Capabilities, break_if, loop, thread_id

pytestmark = pytest.mark.usefixtures("guarded_memory")


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph(device, seed):
    if compiles_slowly(device) and seed % 12:
        pytest.skip("PoCL compiles slowly, so it takes a sample")
    assert not RandomGraph(seed).problems(device)


@pytest.mark.parametrize(("seed", "family"), [(0, "GCN"), (1, "GEN9"), (2, "XE"), (3, "XE2")])
def test_a_random_graph_with_another_gpus_kernels(device, seed, family):
    if compiles_slowly(device) or find_device(device).is_gpu:
        pytest.skip("it is for a software driver that compiles quickly")
    assert not RandomGraph(seed, family=family).problems(device)


def test_a_wrong_answer_is_noticed(device):
    graph = RandomGraph(2)
    wrong = max(graph.outputs, key=lambda value: value.arrays[0].size)
    wrong.arrays[0].flat[0] = not wrong.arrays[0].flat[0]
    assert [text.split(" is ")[0] for text in graph.problems(device)] == [f"run 0: {wrong.name}"]


@pytest.mark.parametrize(
    "last", [node("Add", "mixed scores"), node("MatMul", "weights scores")], ids=["added", "mixed"]
)
def test_attention_whose_scores_are_read_again(device, last):
    feeds = {name: normal(2, 32, 32, seed=seed) / 2 for seed, name in enumerate("qkv")}
    nodes = [
        node("MatMul", "q k", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights v", "mixed"),
    ]
    assert "attention" in kernels_of(check(device, build([*nodes, last], feeds, outputs=["y"]), feeds))


def test_a_long_chain_does_not_overflow_the_stack(device):
    feeds = {"v0": normal(5, 4)}
    nodes = [node(["Neg", "Abs", "Neg"][n % 3], f"v{n}", f"v{n + 1}") for n in range(450)]
    check(device, build(nodes, feeds), feeds)


def test_padding_may_read_beyond_every_part_of_a_concat(device):
    feeds = {"a": normal(3, 1), "b": normal(3, 1, seed=1)}
    nodes = [node("Concat", "a b", "c", axis=1), node("Pad", "c pads", "p"), node("Slice", "p start end axis")]
    constants = {"pads": i64(0, 0, 0, 2), "start": i64(3), "end": i64(4), "axis": i64(1)}
    check(device, build(nodes, feeds, constants), feeds)


def test_a_loop_of_one_turn_can_be_left():
    with building(Builder("test", 64, Capabilities())) as builder:
        for _ in loop(1):
            break_if(thread_id() < 3)
    assert [op.code for op in builder.finish().body] == ["loop"]


@pytest.mark.parametrize("start", [2**40, 2**31 - 50, -(2**40)])
def test_a_size_that_is_the_difference_of_large_numbers(device, start):
    feeds = {"limit": np.array(start + 300)}
    model = build([node("Range", "start limit step")], feeds, {"start": np.array(start), "step": np.array(1)})
    check(device, model, feeds, reference=lambda *_: [np.arange(start, start + 300)])


def test_a_reduction_along_a_computed_size_of_one(device):
    """The quotient of the sizes in the middle of these classes is zero, which is no length to plan for."""
    feeds = {"x": normal(10, 10), "other": normal(100)}
    nodes = [node("Shape", "other", "n"), node("Concat", "n rest", "shape", axis=0), node("Reshape", "x shape", "r")]
    nodes.append(node("ReduceSum", "r axis"))
    dynamic = {"x": {0: "a", 1: "b"}, "other": {0: "c"}}
    check(device, build(nodes, feeds, {"rest": i64(-1), "axis": i64(1)}, dynamic=dynamic), feeds)
