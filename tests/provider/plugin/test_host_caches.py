"""Decoders whose KV caches stay in host memory, as onnxruntime-genai keeps them."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import OrtDevice, OrtValueVector
from plugin_support import on_device, plugin_session
from support import assert_same, i64, normal, on_onnxruntime
from tiny_decoders import VOCABULARY, WIDTH, tiny_decoder
from traffic import Traffic

pytestmark = pytest.mark.usefixtures("unguarded_memory")

MODEL, CAPACITY = tiny_decoder("fixed"), 48
PASTS = [f"past_key_values.0.{part}" for part in ("key", "value")]
PRESENTS = [name.replace("past_key_values", "present") for name in PASTS]
ROW = 2 * WIDTH * 4  # A token's keys and values, in bytes.
SMALL = 12 * ROW  # More than the other inputs and the kernels' parameters take.


def caches(batch=1, fill=np.nan):
    return {name: np.full((batch, 2, CAPACITY, WIDTH // 2), fill, np.float32) for name in PASTS}


def inputs(new, *lengths):
    tokens = np.random.default_rng(lengths).integers(0, 256, (len(lengths), new))
    return {"input_ids": tokens, "attention_mask": (np.arange(max(lengths)) < i64(*lengths)[:, None]).astype(np.int64)}


def run_into(session, feeds, fetches):
    """Run with outputs that the caller has allocated, as onnxruntime-genai does. Arrays are shared, not copied."""
    arguments = []
    for given in (feeds, fetches):
        arguments += [list(given), vector := OrtValueVector()]
        for each in given.values():
            value = onnxruntime.OrtValue.ortvalue_from_numpy(each) if isinstance(each, np.ndarray) else each
            vector.push_back(value._get_c_value())
    host = OrtDevice(OrtDevice.cpu(), OrtDevice.default_memory(), 0)
    session.run_with_ortvaluevector(onnxruntime.RunOptions(), *arguments, [host] * len(fetches))


def run_in_place(session, feeds, arrays):
    logits = np.empty((*feeds["input_ids"].shape, VOCABULARY), np.float32)
    run_into(session, feeds | arrays, {"logits": logits} | dict(zip(PRESENTS, arrays.values())))
    return logits


def check_step(session, arrays, new, *lengths):
    """Only the new rows may change. The dead ones are NaN, so they must not be read either."""
    feeds, before = inputs(new, *lengths), {name: array.copy() for name, array in arrays.items()}
    logits, *presents = on_onnxruntime(MODEL, feeds | before)
    found = run_in_place(session, feeds, arrays)
    for n, length in enumerate(lengths):
        assert_same([found[n, :length]], [logits[n, :length]])
        for name, present in zip(PASTS, presents):
            assert_same([arrays[name][n, :, :length]], [present[n, :, :length]])
            unwritten = np.s_[n, :, max(length, new) :]
            np.testing.assert_array_equal(arrays[name][unwritten], before[name][unwritten])


@pytest.fixture(scope="module")
def session(device):
    with pytest.MonkeyPatch.context() as patch:  # It is opened before any test's `unguarded_memory`.
        patch.delenv("ANYGPU_CHECK_MEMORY", raising=False)
        return plugin_session(MODEL, device)


def test_only_live_rows_go_up_and_new_rows_come_down(session, device, monkeypatch):
    arrays = caches()
    check_step(session, arrays, 20, 20)
    check_step(session, arrays, 1, 21)
    arrays[PASTS[1]][:, :, 3] += 5  # The host may edit a cache between runs.
    traffic = Traffic(device, monkeypatch)
    check_step(session, arrays, 1, 22)
    assert 21 * ROW <= traffic.up < 21 * ROW + SMALL
    assert ROW + 4 * VOCABULARY <= traffic.down < ROW + 4 * VOCABULARY + SMALL
    assert traffic.submits == 3


def test_a_kept_cache_does_not_go_up_again(device, monkeypatch):
    session, first, second = plugin_session(MODEL, device, keep_cache=True), caches(), caches()
    check_step(session, first, 20, 20)
    check_step(session, second, 9, 9)
    check_step(session, first, 1, 21)
    traffic = Traffic(device, monkeypatch)
    for length in (22, 18):  # The second is a rewind.
        traffic.clear()
        check_step(session, first, 1, length)
        assert traffic.up < SMALL
        assert traffic.submits == 2


def test_each_sequence_of_a_batch_has_its_own_rows(session):
    arrays = caches(batch=2)
    check_step(session, arrays, 5, 5, 2)
    check_step(session, arrays, 1, 6, 3)


@pytest.mark.parametrize("capacity", [CAPACITY, 7])
def test_a_present_in_other_memory_is_whole(session, capacity):
    feeds = inputs(1, 8) | {name: normal(1, 2, capacity, WIDTH // 2, seed=n) for n, name in enumerate(PASTS)}
    expected = on_onnxruntime(MODEL, feeds)
    assert_same(session.run(None, feeds), expected)


def test_a_present_that_stays_on_the_device_outlives_the_feeds(session, device):
    feeds = inputs(1, 8) | caches(fill=1)
    expected = on_onnxruntime(MODEL, feeds)[1]
    present = on_device(device, np.zeros_like(expected))
    run_into(session, feeds, {PRESENTS[0]: present})
    feeds[PASTS[0]][...] = 9
    assert_same([present.numpy()], [expected])


def test_a_run_that_fails_leaves_the_cache_as_it_was(session):
    arrays = caches()
    check_step(session, arrays, 4, 4)
    before = [array.copy() for array in arrays.values()]
    with pytest.raises(Exception, match="an index is out of range"):
        run_in_place(session, inputs(1, 5) | {"input_ids": i64(VOCABULARY)[None]}, arrays)
    np.testing.assert_array_equal(list(arrays.values()), before)
    check_step(session, arrays, 1, 5)
