"""Compiling one segment: trace it, schedule and write its kernels, and link them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from anygpu.device.interface import KernelCode, WorkgroupTooLarge
from anygpu.executable.executable import Deferral, Executable, Guards
from anygpu.executable.printer import executable_text, guards_text
from anygpu.execute.engine import Engine
from anygpu.guest import as_a_guest
from anygpu.progress import track
from anygpu_graph.errors import Error, TooLarge, reported_as
from anygpu_graph.nodes import describe
from anygpu_kernels.codegen.generate import generate
from anygpu_kernels.codegen.writer import KernelCall
from anygpu_kernels.context import planning
from anygpu_shaders.ir.text import format_kernel
from anygpu_shaders.ir.types import Capabilities

from .emit import emit
from .linking import link
from .matrix_probe import probe, probe_integers
from .partitioner import fallback_of
from .tracing import Segment, Trace, Tracer

Dump = Callable[[str, str], object]  # Takes a stage's name, and its result as text.


@dataclass
class Compiled:
    guards: Guards
    target: Executable | Deferral
    trace: Trace
    failure: str | None = None  # Why the kernels of the traced nodes could not be written.


def compile_segment(segment: Segment, engine: Engine, choose: Callable[[str], int], dump: Dump | None) -> Compiled:
    """If a driver cannot run one of the kernels with so many threads, the segment is compiled again with fewer."""
    capabilities = engine.device.capabilities
    while True:
        compiled = _compile(segment, engine, capabilities, choose, dump)
        limit = _workgroup_limit(compiled, engine)
        if not 0 < limit < capabilities.workgroup_size:
            return compiled
        capabilities = replace(capabilities, workgroup_size=1 << limit.bit_length() - 1)


def _workgroup_limit(compiled: Compiled, engine: Engine) -> int:
    """The most threads that the driver allows the kernels that it refused for having too many, or 0."""
    limits = []
    if engine.device.limits_each_kernel and isinstance(compiled.target, Executable):
        for job in list(map(engine.pipelines.start, compiled.target.kernels)):
            with contextlib.suppress(Error):  # Loading the executable reports any other.
                job.result()
            if isinstance(job.error, WorkgroupTooLarge):
                limits.append(job.error.limit)
    return min(limits, default=0)


def _compile(
    segment: Segment, engine: Engine, capabilities: Capabilities, choose: Callable[[str], int], dump: Dump | None
) -> Compiled:
    tracer = Tracer(segment, capabilities, choose)
    tracer.context.probe = functools.partial(probe, engine.device)
    tracer.context.probe_integers = functools.partial(probe_integers, engine.device)
    first = segment.ordered.nodes[segment.start]
    failure = f"the kernels from {describe(first)} on cannot be made"
    with as_a_guest(), planning(tracer.context), reported_as(lambda: failure):
        trace = tracer.run()
        if trace.end == segment.start:
            reason = None if first.op_type == "If" else fallback_of(first, "its sizes depend on data")
            return Compiled(tracer.prober.guards(), trace.obstacle or Deferral(reason, None), trace)
        try:
            with reported_as(lambda: failure):
                dispatches = _write_kernels(trace, engine, dump)
        except TooLarge:
            raise
        except Error as error:
            deferral = Deferral(None if first.op_type == "If" else fallback_of(first, str(error)), str(error))
            return Compiled(tracer.prober.guards(), deferral, trace, str(error))
        executable = link(trace, dispatches, segment.numbers, engine.device.alignment)
    guards = tracer.prober.guards()
    if dump:
        dump("executable", f"{guards_text(guards)}\n{executable_text(executable)}")
    return Compiled(guards, executable, trace)


def _write_kernels(trace: Trace, engine: Engine, dump: Dump | None) -> list[tuple[KernelCall, KernelCode]]:
    """The driver compiles each kernel while the next is written."""
    codes: dict[int, KernelCode] = {}  # By the kernel's identity, since layers share kernels.
    dispatches = []
    written: Any = generate(list(trace.outputs), (lambda text: dump("schedule", text)) if dump else None)
    with contextlib.closing(written):
        for dispatch in track(written, "Writing kernels"):
            if (key := id(dispatch.kernel)) not in codes:
                codes[key] = emit(dispatch.kernel, engine.device.info.api)
                engine.pipelines.start(codes[key])
                if dump:
                    dump("kernels", format_kernel(dispatch.kernel))
            dispatches.append((dispatch, codes[key]))
            trace.chosen_for.append(dispatch.choice)
    return dispatches
