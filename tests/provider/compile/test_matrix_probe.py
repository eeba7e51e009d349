"""The probe of cooperative matrices, on emulated hardware that is as expected, different, or broken."""

import functools
import os

import pytest
from conftest import DEVICES
from matrix_emulation import HARDWARE, Emulator, pretend
from support import build, check, node, normal, scaled

from anygpu.compile import matrix_probe
from anygpu.device.discovery import open_device
from anygpu_graph.errors import Error

pytestmark = pytest.mark.parametrize("device", DEVICES[:1])

probed = functools.partial(pretend, is_probed=True)


def multiply(device, precision):
    feeds = {"a": normal(20, 24)}
    model = build([node("MatMul", "a b")], feeds, {"b": scaled(24, 20, depth=24)})
    check(device, model, feeds, 1e-2, precision=precision)


@pytest.mark.parametrize("family", HARDWARE if os.environ.get("ANYGPU_TEST_ALL") else ["NVIDIA"])
def test_it_confirms_each_lane_map(device, monkeypatch, family):
    opened = probed(monkeypatch, device, family)
    assert matrix_probe.probe(opened) == opened.capabilities.matrix


def test_it_counts_on_no_lane_map_of_other_hardware(device, monkeypatch):
    assert matrix_probe.probe(probed(monkeypatch, device, "RDNA3", HARDWARE["RDNA4"])).known == ()
    multiply(device, "fp16")


def test_it_keeps_the_accumulator_map_where_only_operands_differ(device, monkeypatch):
    def interleaved(lane):
        return [(e // 4 * 8 + lane // 16 * 4 + e % 4, lane % 16) for e in range(8)]

    hardware = HARDWARE["RDNA4"]._replace(b=interleaved)
    assert matrix_probe.probe(probed(monkeypatch, device, "RDNA4", hardware)).known == ("c",)


def test_a_wrong_product_turns_matrix_units_off(device, monkeypatch, caplog):
    probed(monkeypatch, device, "RDNA4")
    monkeypatch.setattr(Emulator, "mma", lambda self, type, _, a, b, c: c.attr)
    multiply(device, "fp16")
    assert "wrong product" in caplog.text


@pytest.fixture
def refused(device, monkeypatch):
    """Makes the driver fail to compile the probe, and lists the attempts."""
    attempts, kind = [], type(open_device(device))
    compile = kind.compile

    def refusing(self, kernel, cached):
        if kernel.name == "matrix_probe":
            attempts.append(kernel)
            raise Error("the compiler gave up")
        return compile(self, kernel, cached)

    monkeypatch.setattr(kind, "compile", refusing)
    return attempts


def test_only_float16_runs_it_and_a_failure_turns_matrix_units_off(device, monkeypatch, refused, caplog):
    probed(monkeypatch, device, "RDNA4")
    multiply(device, "fp32")
    assert not refused
    multiply(device, "fp16")
    assert len(refused) == 1 and "the compiler gave up" in caplog.text


def test_the_limit_skips_it(device, monkeypatch, refused):
    monkeypatch.setenv("ANYGPU_LIMITS", "tile")
    multiply(device, "fp16")
    assert open_device(device).capabilities.matrix is None and not refused
