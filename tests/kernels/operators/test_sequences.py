"""Recurrent networks and Fourier transforms."""

import numpy as np
import pytest
from claims import claim
from spatial_support import check_one_plan_serves, with_constants
from support import build, check, i64, kernels_of, node, normal, on_reference

import anygpu
from anygpu_kernels.operators import recurrence, recurrent

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def network(op_type, steps, units, dynamic=None, **attributes):
    """A model with every optional input, and feeds for three sequences of different lengths."""
    directions, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op_type] * units
    feeds = {
        "x": normal(steps, 3, 5),
        "lengths": np.array([steps, 1, (steps + 1) // 2], np.int32),
        "h": normal(directions, 3, units, seed=1),
    }
    weights = {
        "w": normal(directions, width, 5, seed=2) / 2,
        "r": normal(directions, width, units, seed=3) / np.float32(2 * units**0.5),
        "b": normal(directions, 2 * width, seed=4) / 2,
    }
    inputs, outputs = "x w r b lengths h", "y last"
    if op_type == "LSTM":
        feeds["c"], weights["p"] = normal(directions, 3, units, seed=5), normal(directions, 3 * units, seed=6) / 2
        inputs, outputs = f"{inputs} c p", f"{outputs} memory"
    nodes = [node(op_type, inputs, outputs, hidden_size=units, **attributes)]
    return build(nodes, feeds, weights, dynamic=dynamic), feeds


NETWORKS = {
    "lstm": ("LSTM", {"direction": "bidirectional"}),
    "coupled": ("LSTM", {"input_forget": 1, "activations": ["Sigmoid", "Softsign", "Relu"]}),
    "gru": ("GRU", {"direction": "reverse", "clip": 0.8}),
    "linear gru": ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
    "rnn": (
        "RNN",
        {
            "direction": "bidirectional",
            "activations": ["ScaledTanh", "HardSigmoid"],
            "activation_alpha": [0.7, 0.3],
            "activation_beta": [1.2, 0.4],
        },
    ),
}


@pytest.mark.parametrize(("name", "units"), list(zip(NETWORKS, [20, 7, 36, 9, 131])))
def test_recurrent_networks(device, name, units):
    op_type, attributes = NETWORKS[name]
    assert "recur" in kernels_of(check(device, *network(op_type, 6, units, **attributes)))


@pytest.mark.parametrize(("name", "units"), [("lstm", 20), ("coupled", 7), ("linear gru", 9), ("rnn", 300)])
def test_a_kernel_for_each_step(device, monkeypatch, name, units):
    monkeypatch.setattr(recurrent, "pays_to_launch", lambda _: True)
    op_type, attributes = NETWORKS[name]
    cases = [network(op_type, steps, units, {"x": {0: "steps"}}, **attributes) for steps in (6, 16, 3)]
    session = check_one_plan_serves(device, cases[0][0], *(feeds for _, feeds in cases))
    assert kernels_of(session).count("recur_step") == 16


def test_wide_layers_of_few_sequences_launch_each_step(device, monkeypatch):
    claim(monkeypatch, device, is_gpu=True, compute_units=132, launch_cycles=4000)
    assert "recur_step" in kernels_of(check(device, *network("LSTM", 3, 256)))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_single_step_is_a_matrix_product(device, name):
    op_type, attributes = NETWORKS[name]
    assert "recur" not in kernels_of(check(device, *network(op_type, 1, 8, **attributes)))


def test_a_state_beyond_shared_memory(device, monkeypatch):
    monkeypatch.setattr(recurrence.Recurrence, "fits_shared_memory", False)
    assert "recur" not in kernels_of(check(device, *network("LSTM", 3, 4, direction="bidirectional")))


def test_a_long_sequence_takes_several_launches_and_serves_other_lengths(device, monkeypatch):
    monkeypatch.setattr(recurrence, "MOST_ITERATIONS", 200)
    cases = [network("GRU", steps, 8, {"x": {0: "steps"}}, direction="bidirectional") for steps in (40, 17, 64)]
    session = check_one_plan_serves(device, cases[0][0], *(feeds for _, feeds in cases))
    assert kernels_of(session).count("recur") > 1


def test_a_length_beyond_the_sequence_is_an_error(device):
    model, feeds = network("RNN", 2, 4)
    with pytest.raises(anygpu.Error, match="length is out of range"):
        anygpu.InferenceSession(model, device, fallback=False).run(None, feeds | {"lengths": np.int32([1, 3, 1])})


def spectrum(_, feeds):
    result = np.fft.fft(feeds["x"].astype(np.float64) @ np.array([1, 1j])[: feeds["x"].shape[-1]])
    return [np.stack([result.real, result.imag], -1).astype(feeds["x"].dtype)]


@pytest.mark.parametrize(("length", "parts"), [(400, 1), (3000, 2)])
def test_transforms_are_accurate(device, length, parts):
    x = normal(2, length, parts) / np.float32(length**0.5)
    check(device, *with_constants("DFT", x), tolerance=5e-6, reference=spectrum)


def test_a_new_signal_length_compiles_nothing(device):
    feeds = [{"x": normal(1, length, 1) / 32} for length in (1021, 600)]
    model, _ = with_constants("DFT", feeds[0]["x"], dynamic={1: "length"})
    check_one_plan_serves(device, model, *feeds, tolerance=1e-5, reference=spectrum)


@pytest.mark.parametrize(("length", "inverse", "onesided"), [(9, 1, 1), (4, 1, 0), (11, 0, 1)])
def test_cut_padded_and_inverse_transforms(device, length, inverse, onesided):
    x, attributes = normal(6, 3, 1 + inverse), {"inverse": inverse, "onesided": onesided}
    check(device, *with_constants("DFT", x, np.int64(length), np.int64(0), **attributes), reference=on_reference)


def test_short_time_transform_of_a_new_length_compiles_nothing(device):
    feeds = [{"x": normal(2, length, 1)} for length in (600, 977)]
    model, _ = with_constants("STFT", feeds[0]["x"], np.int64(16), np.hanning(48).astype("f4"), dynamic={1: "length"})
    check_one_plan_serves(device, model, *feeds, tolerance=1e-4)


def test_mel_weight_matrix(device):
    sizes = (np.int64(400), np.int64(16_000), np.float32(20), np.float32(7600))
    check(device, *with_constants("MelWeightMatrix", i64(80).reshape(()), *sizes))
