"""A kernel that the driver says spills gives way to the next candidate."""

import pytest
from conftest import DEVICES
from support import build, check, node, normal, plans_of, scaled

from anygpu.device.discovery import open_device
from anygpu.execute.pipelines import pipelines_of
from anygpu_kernels.gemm import main_loop
from anygpu_kernels.gemm.blocking import Blocking

BLOCKINGS = [Blocking(16, 16, 4, 4, 4), Blocking(16, 16, 4, 4, 8), Blocking(16, 16, 4, 8, 8)]


@pytest.mark.parametrize("device", DEVICES[:1])
@pytest.mark.parametrize(
    ("spills", "kept"), [((16, 0, 0), 0), ((17, 9, 0), 1), ((900, 80, 0), 2), ((900, 80, 200), 1), ((50, 50, 70), 0)]
)
def test_the_first_that_does_not_spill_is_kept_or_else_the_best(device, monkeypatch, spills, kept):
    opened, threads = open_device(device), [each.down * each.across for each in BLOCKINGS]
    monkeypatch.setattr(main_loop, "candidates", lambda *_: BLOCKINGS)
    monkeypatch.setattr(opened, "reports_spills", True)
    pipelines = pipelines_of(opened)

    def spills_of(pipeline):
        (kernel,) = [
            kernel
            for kernel, job in pipelines._jobs.items()
            if job.is_done and not job.error and job.result() is pipeline
        ]
        return spills[threads.index(kernel.workgroup_size)]

    monkeypatch.setattr(opened, "spills", spills_of)
    feeds = {"a": normal(20, 24)}
    (plan,) = plans_of(check(device, build([node("MatMul", "a b")], feeds, {"b": scaled(24, 20, depth=24)}), feeds))
    assert [kernel.workgroup_size for kernel in plan.executable.kernels] == [threads[kept]]
