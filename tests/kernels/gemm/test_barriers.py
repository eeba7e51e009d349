"""The barriers in the kernels of matrix units, which are written for a GPU and then followed, not run."""

from dataclasses import replace

import pytest
from claims import claim
from conftest import DEVICES
from matrix_emulation import claim_family
from races import Race, check_for_races
from support import build, node, normal

import anygpu
from anygpu.compile import segments
from anygpu.device.limits import shrink
from anygpu_kernels.gemm import fragment_blocking, fragment_loop, main_loop
from anygpu_kernels.gemm.blocking import Blocking
from anygpu_shaders.language import barrier
from anygpu_shaders.targets import opencl

DEVICE = DEVICES[0]


class Written(BaseException):
    """Ends a run at its first kernel that has matrices."""


def be_like(monkeypatch, family, limits="", **changes):
    claim_family(monkeypatch, DEVICE, family)
    sizes = {"compute_units": 32, "workgroup_size": 1024, "shared_bytes": 48 << 10}
    shrink(claim(monkeypatch, DEVICE, is_gpu=True, **sizes, **changes), limits)


def kernel_of(monkeypatch, nodes, feeds, weights=None):
    emit = segments.emit

    def stop_at_matrices(kernel, api):
        if kernel.uses_matrices:
            raise Written(kernel)
        return emit(kernel, api)

    with monkeypatch.context() as patch, pytest.raises(Written) as written:
        patch.setattr(segments, "emit", stop_at_matrices)
        anygpu.InferenceSession(build(nodes, feeds, weights), DEVICE, "fp16", fallback=False).run(None, feeds)
    return written.value.args[0]


def kernel_with(monkeypatch, blocking, iterations):
    """Its epilogue finds the result's range, in the shared memory that the main loop used."""
    monkeypatch.setattr(main_loop, "candidates", lambda *_: [blocking])
    k, quantizing = blocking.k * iterations, node("DynamicQuantizeLinear", "t", "y scale zero")
    if blocking.has_halo:
        product, x, w = node("Conv", "x w", "t", pads=[1] * 4), (1, k, 9, 18), (blocking.columns, k, 3, 3)
    else:
        product, x, w = node("MatMul", "x w", "t"), (blocking.rows, k), (k, blocking.columns)
    return kernel_of(monkeypatch, [product, quantizing], {"x": normal(*x)}, {"w": normal(*w)})


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("blocking", fragment_blocking.BLOCKS)
def test_every_blocking_over_fragments(monkeypatch, blocking, loads_first):
    be_like(monkeypatch, "NVIDIA")
    assert check_for_races(kernel_with(monkeypatch, replace(blocking, loads_first=loads_first), iterations=5))


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_workgroups_with_unequal_parts_of_k(monkeypatch, depth, loads_first):
    be_like(monkeypatch, "NVIDIA")
    blocking = Blocking(32, 64, 64, 1, 2, split_k=3, slices=2, depth=depth, steps=1, loads_first=loads_first)
    kernel = kernel_with(monkeypatch, blocking, iterations=10)
    whole, _, short = (check_for_races(kernel, workgroup) for workgroup in range(3))
    assert whole > short > 0


@pytest.mark.parametrize("limits", ["", "tile_layout_known"])
@pytest.mark.parametrize("family", ["NVIDIA", "RDNA3", "RDNA4", "XE2"])
def test_operands_in_shared_tiles(monkeypatch, family, limits):
    be_like(monkeypatch, family, limits)
    feeds = {"q": normal(2, 300, 64), "k": normal(2, 64, 300), "v": normal(2, 300, 64)}
    product = kernel_of(monkeypatch, [node("MatMul", "q k")], {name: feeds[name] for name in "qk"})
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v")]
    attention = kernel_of(monkeypatch, nodes, feeds)
    assert attention.name == "attention" and check_for_races(attention) and check_for_races(product)


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_barrier_that_is_too_narrow_is_found(monkeypatch, loads_first):
    be_like(monkeypatch, "NVIDIA")
    monkeypatch.setattr(fragment_loop, "barrier", lambda subgroup=False: barrier(subgroup=True))
    with pytest.raises(Race):
        check_for_races(kernel_with(monkeypatch, Blocking(64, 128, 64, 1, 4, loads_first=loads_first), iterations=3))


@pytest.mark.parametrize("limits", ["", "tile_layout_known"])
def test_ptx_keeps_its_lane_maps_and_has_subgroup_barriers(monkeypatch, limits):
    be_like(monkeypatch, "NVIDIA", limits, ptx=9)
    kernel = kernel_with(monkeypatch, Blocking(64, 128, 64, 1, 4, steps=4, loads_first=True), iterations=3)
    assert opencl.emit(kernel).count("bar.warp.sync") == 3
