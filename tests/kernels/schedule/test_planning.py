"""Fusion, kernel reuse, tuning and fp16 mode: what a plan looks like, and that it stays right."""

import numpy as np
import pytest
from support import build, check, i64, kernels_of, node, normal, plans_of

from anygpu.execute.plan import Plan
from anygpu_kernels.schedule import geometry


def f32(number):
    return np.float32(number)


def test_spelled_out_layer_norm_and_gelu_are_one_kernel(device):
    nodes = [
        node("ReduceMean", "x last", "mean"),
        node("Sub", "x mean", "centred"),
        node("Pow", "centred two", "squares"),
        node("ReduceMean", "squares last", "variance"),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "spread"),
        node("Div", "centred spread", "n"),
        node("Div", "n root", "scaled"),
        node("Erf", "scaled", "erf"),
        node("Add", "erf one", "gate"),
        node("Mul", "n gate"),
    ]
    constants = {"last": i64(-1), "two": f32(2), "epsilon": f32(1e-5), "root": f32(2**0.5), "one": f32(1)}
    feeds = {"x": normal(3, 5, 96)}
    session = check(device, build(nodes, feeds, constants), feeds)
    assert kernels_of(session) == ["reduce"]
    assert "GeluGate" in [each.op_type for each in plans_of(session)[0].executable.dispatches[0].origins]


def test_scaled_factors_give_the_scaled_product(device):
    feeds = {"a": normal(9, 12), "b": normal(12, 7, seed=1)}
    nodes = [node("Mul", "half a", "left"), node("Div", "b three", "right"), node("MatMul", "left right")]
    check(device, build(nodes, feeds, {"half": f32(0.5), "three": np.array([3], np.float32)}), feeds)


def test_only_layers_that_compute_the_same_share_a_kernel(device, written_kernels):
    """The three layers differ in their weights; the last one also in a constant inside its epilogue."""
    nodes, constants = [], {}
    for layer, slope in enumerate((0.5, 0.5, 0.25)):
        constants |= {f"w{layer}": normal(8, 8, seed=layer), f"b{layer}": normal(8, seed=9 + layer)}
        nodes += [
            node("MatMul", f"x{layer} w{layer}", f"p{layer}"),
            node("Add", f"p{layer} b{layer}", f"s{layer}"),
            node("LeakyRelu", f"s{layer}", f"x{layer + 1}", alpha=slope),
        ]
    feeds = {"x0": normal(10, 8)}
    (plan,) = plans_of(check(device, build(nodes, feeds, constants), feeds))
    first, second, third = (dispatch.kernel for dispatch in plan.executable.dispatches)
    assert first == second
    assert second != third and len(written_kernels) == 2


@pytest.fixture
def tunable(monkeypatch, tmp_path):
    """A pointwise model whose second geometry is reported as the fastest, and a list of what was timed."""
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    options, timed, time_kernels = [geometry.Geometry(threads) for threads in (128, 64, 32)], [], Plan.time_kernels
    monkeypatch.setattr(geometry.Space, "candidates", lambda _: options)

    def rigged(plan):
        assert all(seconds >= 0 for seconds in time_kernels(plan))
        timed.append(threads := plan.executable.kernels[0].workgroup_size)
        return [{128: 3.0, 64: 1.0, 32: 2.0}[threads]]

    monkeypatch.setattr(Plan, "time_kernels", rigged)
    feeds = {"x": normal(1000)}
    return build([node("Tanh", "x")], feeds), feeds, timed


def threads_of(session):
    return plans_of(session)[0].executable.kernels[0].workgroup_size


def test_tuning_keeps_the_winner_on_disk(device, tunable):
    model, feeds, timed = tunable
    assert threads_of(check(device, model, feeds, tune=True)) == 64
    assert set(timed) == {128, 64, 32}
    timed.clear()
    assert threads_of(check(device, model, feeds, tune=True)) == 64
    assert not timed
    assert threads_of(check(device, model, feeds)) == 128


def test_tuning_rejects_a_fast_candidate_that_is_wrong(device, tunable, monkeypatch):
    model, feeds, _ = tunable
    thread_rows = geometry.Space.thread_rows

    def faulty(space, chosen, group, slot):
        return thread_rows(space, chosen, group, slot // 2 if chosen.threads == 64 else slot)

    monkeypatch.setattr(geometry.Space, "thread_rows", faulty)
    assert threads_of(check(device, model, feeds, tune=True)) == 32


def test_fp16_mode_keeps_sums_and_coordinates_whole(device):
    """The product is stored as float16; a sum beyond its range, and a position on a wide image, are not."""
    width = 4096
    feeds = {
        "a": np.full((8, 8), 4, np.float32),
        "image": np.arange(width, dtype=np.float32).reshape(1, 1, 1, width) % 2,
    }
    constants = {
        "w": np.full((8, 8), 1024, np.float32),
        "tiny": f32(2.0**-30),
        "pairs": i64(1, 4, 8, 2),
        "base": np.linspace(0.5, 0.9, 64, dtype=np.float32).reshape(1, 4, 8, 2),
    }
    nodes = [
        node("MatMul", "a w", "product"),
        node("ReduceSum", "product", "total"),
        node("Mul", "product tiny", "shift"),
        node("Reshape", "shift pairs", "offsets"),
        node("Add", "offsets base", "grid"),
        node("GridSample", "image grid", "first", padding_mode="border"),
        node("GridSample", "image grid", "second", padding_mode="reflection"),
    ]
    check(device, build(nodes, feeds, constants), feeds, 1e-3, precision="fp16")


def test_a_slice_of_a_table_may_grow_to_the_whole_table_in_one_plan(device):
    nodes = [node("Shape", "x", "length"), node("Slice", "table zero length", "rows"), node("Add", "x rows")]
    model = build(nodes, {"x": normal(5)}, {"table": normal(12), "zero": i64(0)}, dynamic={"x": {0: "n"}})
    session = check(device, model, {"x": normal(5)})
    np.testing.assert_array_equal(session.run(None, {"x": normal(12)})[0], 2 * normal(12))
    assert len(plans_of(session)) == 1
