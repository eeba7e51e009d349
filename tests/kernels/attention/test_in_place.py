"""Donated caches are updated where they lie, and only where no reader can tell."""

import numpy as np
import pytest
from plugin_support import on_device, plugin_session
from quick_drivers import only_on_quick_drivers, sampled
from support import assert_same, build, node, normal, on_onnxruntime, on_reference, plans_of

import anygpu
from anygpu.device.discovery import open_device
from anygpu.plugin import contents

pytestmark = [only_on_quick_drivers, pytest.mark.usefixtures("guarded_memory")]

MICROSOFT = {"domain": "com.microsoft"}
PASTS = ["pk", "pv"]
GROWING = {name: {2: "past", 3: "width"} for name in PASTS}  # onnxruntime-genai's builder leaves the width symbolic.


def step_feeds(length, held, tokens=1):
    feeds = {name: normal(1, tokens, 16, seed=length + n) for n, name in enumerate("qkv")}
    return feeds | {name: normal(1, 2, held, 8, seed=n) for n, name in enumerate(PASTS)}


def lengths(length, total=None):
    return {"last": np.int32([length - 1]), "total": np.array(total or length, np.int32)}


def grouped(**attributes):
    inputs = "q k v pk pv last total"
    return node("GroupQueryAttention", inputs, "y key value", num_heads=2, kv_num_heads=2, **MICROSOFT, **attributes)


def spelled_out():
    """As PyTorch exports it."""
    nodes = [node("Reshape", f"{name} heads", f"{name}4") for name in "qkv"]
    nodes += [node("Concat", "pk k4", "key", axis=-2), node("Concat", "pv v4", "value", axis=-2)]
    nodes += [node("Transpose", "key", "kt", perm=[0, 1, 3, 2]), node("MatMul", "q4 kt", "s")]
    return [*nodes, node("Softmax", "s", "p"), node("MatMul", "p value")]


def generate(session, model, feeds_at, steps, reference=on_onnxruntime):
    """Take steps with the caches donated, beside the reference. Return the caches' buffers after each."""
    expected = {name: feeds_at(steps[0])[name] for name in PASTS}
    caches, buffers = {name: session.upload(array) for name, array in expected.items()}, []
    for step in steps:
        y, *wanted = reference(model, feeds_at(step) | expected)
        found, *presents = session.run_on_device(None, feeds_at(step) | caches, donate=PASTS)
        assert_same(
            [found.numpy(), *(each.numpy()[:, :, :step] for each in presents)], [y, *(x[:, :, :step] for x in wanted)]
        )
        caches, expected = dict(zip(PASTS, presents)), dict(zip(PASTS, wanted))
        buffers.append([each._allocation.buffer for each in presents])
    return buffers


@pytest.mark.parametrize(
    "attributes", [{}, {"local_window_size": 12, "sliding_window_cache": 1}], ids=["full", "window"]
)
def test_a_cache_of_fixed_size(device, attributes):
    def feeds_at(length):
        return step_feeds(length, 12) | lengths(length)

    model = build([grouped(**attributes)], feeds_at(1), dynamic=GROWING)
    session = anygpu.InferenceSession(model, device, fallback=False)
    first, *later = generate(session, model, feeds_at, range(9, 15 if attributes else 13))
    assert later == [first] * len(later)
    assert len(plans_of(session)) == 1


OPERATORS = {
    "GroupQueryAttention": [grouped()],
    "Concat": spelled_out(),
    "MultiHeadAttention": [node("MultiHeadAttention", "q k v _ _ _ pk pv", "y key value", num_heads=2, **MICROSOFT)],
    "Attention": [node("Attention", "q k v _ pk pv", "y key value", q_num_heads=2, kv_num_heads=2)],
}


@pytest.mark.parametrize("name", sampled(OPERATORS, 2))
def test_a_growing_cache_moves_only_when_it_has_no_room(device, name):
    def feeds_at(length):
        return step_feeds(length, length - 1) | (lengths(length) if name == "GroupQueryAttention" else {})

    constants, outputs = {"heads": np.int64([1, 2, 1, 8])}, ["y", "key", "value"]
    model = build(OPERATORS[name], feeds_at(3), constants, opset=23, dynamic=GROWING, outputs=outputs)
    session = anygpu.InferenceSession(model, device, fallback=False)
    first, *later = generate(session, model, feeds_at, range(3, 7))
    assert later == [first] * 3
    assert len(plans_of(session)) == 2


def test_a_cache_with_room_is_an_ordinary_tensor(device):
    feeds = {"past": normal(2, 3, 4), "new": normal(2, 40, 4, seed=1)}
    model = build([node("Concat", "past new", axis=1)], feeds, dynamic={"past": {1: "length"}})
    session = anygpu.InferenceSession(model, device, fallback=False)
    tensor, expected = session.upload(feeds["past"]), feeds["past"]
    for _ in range(5):  # It outgrows its first room.
        (tensor,) = session.run_on_device(None, feeds | {"past": tensor}, donate=["past"])
        expected = np.concatenate([expected, feeds["new"]], 1)
    longer = [session.run_on_device(None, {"past": tensor, "new": feeds["new"] * n})[0] for n in (2, 3)]
    assert_same([tensor.numpy()], [expected])
    assert_same([each.numpy() for each in longer], [np.concatenate([expected, feeds["new"] * n], 1) for n in (2, 3)])


@pytest.mark.parametrize("mode", ["linear", "circular"])
@pytest.mark.parametrize("reads_the_past", [False, True])
def test_tensor_scatter(device, mode, reads_the_past):
    feeds = {"past": normal(2, 2, 6, 8), "new": normal(2, 2, 3, 8, seed=1)}
    feeds["at"] = np.int64([1, 3 if mode == "linear" else 11])
    nodes = [node("TensorScatter", "past new at", "present", mode=mode), node("Sub", "present past", "change")]
    outputs = ["present", "change"] if reads_the_past else ["present"]
    model = build(nodes, feeds, opset=24, outputs=outputs)
    session = anygpu.InferenceSession(model, device, fallback=False)
    past = session.upload(feeds["past"])
    buffer = past._allocation.buffer
    results = session.run_on_device(None, feeds | {"past": past}, donate=["past"])
    assert_same([each.numpy() for each in results], on_reference(model, feeds))
    assert (results[0]._allocation.buffer is buffer) != reads_the_past


def test_a_growing_mask_needs_no_plan_recording_or_allocation(device, monkeypatch, unguarded_memory):
    nodes = [node("ReduceSum", "mask one", "count"), node("Sub", "count one", "end"), node("Cast", "end", "last", to=6)]
    nodes += [node("Shape", "mask", "shape"), node("Gather", "shape one", "size"), node("Cast", "size", "total", to=6)]
    feeds = step_feeds(1, 700) | {"mask": np.ones((1, 5), np.int64)}
    model = build([*nodes, grouped()], feeds, {"one": np.int64([1])}, dynamic={"mask": {1: "total"}})
    session = anygpu.InferenceSession(model, device, fallback=False)
    caches = {name: session.upload(feeds[name]) for name in PASTS}

    def step(length):
        y, *presents = session.run_on_device(
            None, feeds | caches | {"mask": np.ones((1, length), np.int64)}, donate=PASTS
        )
        caches.update(zip(PASTS, presents))
        return y.numpy()

    step(5)
    for name in ("record", "allocate", "compile"):
        monkeypatch.setattr(open_device(device), name, lambda *_, name=name: pytest.fail(f"it had to {name}"))
    for length in (6, 70, 600, 700):
        given = feeds | {name: caches[name].numpy() for name in PASTS} | {"mask": np.ones((1, length), np.int64)}
        assert_same([step(length)], on_onnxruntime(model, given)[:1])
    assert len(session._model.main.variants[0]) == 1


def test_past_and_present_bound_to_one_value_in_the_plugin(device):
    feeds = step_feeds(1, 12) | lengths(1)
    model = build([grouped()], feeds)
    session, expected = plugin_session(model, device), {name: feeds[name] for name in PASTS}
    caches = {name: on_device(device, feeds[name]) for name in PASTS}

    def step(length, targets):
        given, binding = step_feeds(length, 12) | lengths(length), session.io_binding()
        for name, array in given.items():
            binding.bind_ortvalue_input(name, caches[name]) if name in PASTS else binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        for name, target in zip(["key", "value"], targets):
            binding.bind_ortvalue_output(name, target)
        session.run_with_iobinding(binding)
        y, *presents = on_onnxruntime(model, given | expected)
        assert_same([binding.get_outputs()[0].numpy()], [y])
        assert_same([each.numpy()[:, :, :length] for each in targets], [each[:, :, :length] for each in presents])
        return dict(zip(PASTS, presents))

    def allocations():
        return [contents._stored(each.data_ptr(), 0).tensor._allocation for each in caches.values()]

    expected = step(3, list(caches.values()))
    first = allocations()
    for length in (4, 5):
        expected = step(length, list(caches.values()))
        assert allocations() == first
    before = [each.numpy() for each in caches.values()]
    step(6, [on_device(device, feeds[name]) for name in PASTS])  # Bound apart again, the past must stay as it is.
    assert_same([each.numpy() for each in caches.values()], before)
