"""The kernel writer: it gives a kernel's body its buffers, its sizes, its fault reports and its fused stages."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import Dim, Size, ceil_div, derive
from anygpu_kernels.context import Origin, capabilities
from anygpu_kernels.schedule.groups import FusionGroup, Stage
from anygpu_kernels.tensor.access import Uniform, current_kernel, writing
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.lazy import Fill
from anygpu_kernels.tensor.steps import Extremes
from anygpu_kernels.tensor.storage import Storage
from anygpu_shaders.ir.tree import Builder, Kernel, Region, building
from anygpu_shaders.language import (
    I32,
    Index,
    Memory,
    Scalar,
    Value,
    Variable,
    active,
    constant,
    masked,
    paced,
    when,
    where,
    workgroup_id,
)
from anygpu_shaders.language.control import loops_still_run, most_iterations, unmasked
from anygpu_shaders.language.conversions import wrap
from anygpu_shaders.language.index import LIMIT
from anygpu_shaders.targets.word_pairs import split_wide_integers

from .extremes import RunningExtremes

WORKGROUP_ROW = 1 << 15  # More workgroups than an axis allows are folded into rows of this many.

Argument = tuple[Storage, int] | Literal["parameters", "status"]  # A storage comes with its window's number.


class Fault(NamedTuple):
    """A problem that a kernel may report, and the node to blame."""

    origin: Origin
    problem: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.problem}"


@dataclass
class KernelCall:
    """A kernel, and all that is needed to run it and to report on it."""

    kernel: Kernel
    workgroups: tuple[Dim, Dim]
    bindings: list[Argument]
    parameters: list[Size | Uniform]
    reports: list[Fault]  # The kernel writes n + 1 to its status word to report the nth.
    origins: list[Origin]
    flops: Dim
    choice: str | None

    @property
    def faults(self) -> list[str]:
        return list(map(str, self.reports))


def check(condition: Value, origin: Origin, problem: str) -> None:
    """Make the run fail, naming the node, if the condition is false in any thread. The kernel goes on.

    A lazy tensor that calls this must be made with `checks=True`.
    """
    current_kernel().check(condition, origin, problem)


class KernelWriter:
    """The state of one fusion group's kernel while it is written. Bodies see it as a KernelAccess."""

    def __init__(self, group: FusionGroup, name: str, workgroup_size: int) -> None:
        self.group = group
        self.builder = Builder(name, workgroup_size, capabilities(), self._size)
        self.results: dict[Hashable, Value] = {}  # The values that a template kernel and reductions have produced.
        self.supplied: dict[Storage, Value] = {}  # What a template kernel has put in place of a storage.
        self._focus: Indices = ()
        self._bundled = group.stages[0].footprint.bundled
        self._in_memory = set(self._bundled).union(*(stage.footprint.reads for stage in group.stages))
        self._memories: dict[Storage, Memory] = {}
        self._parameters: dict[Hashable, Size | Uniform] = {}
        self._extremes: dict[Stage, RunningExtremes] = {}
        self._faults: dict[Fault, int] = {}
        self._fault: Variable | None = None
        self._parameter_memory = Memory(I32, [Region("parameters")])
        self._status = Memory(I32, [Region("buffer")])

    def build(self, count: Dim, body: Callable[[Index], None], choice: str | None) -> KernelCall:
        """Write the kernel. `body` is given the number of its workgroup, out of `count`."""
        limit = capabilities().workgroup_count
        folded = limit < LIMIT and (isinstance(count, Size) or count > limit)
        row = min(WORKGROUP_ROW, limit)
        with writing(self), building(self.builder):
            if any(stage.footprint.checks for stage in self.group.stages):
                self._fault = Variable(constant(0, I32))
            if folded:
                number = workgroup_id(1, LIMIT // row) * row + workgroup_id(0, row)
                with when(number < count):
                    self._run(body, number)
            else:
                self._run(body, workgroup_id(0, LIMIT if isinstance(count, Size) else count))
            if not capabilities().int64:
                split_wide_integers(self.builder)
            self._report_faults()
        workgroups = (derive(min, count, row), ceil_div(count, row)) if folded else (count, 1)
        return self._call(workgroups, choice)

    def _run(self, body: Callable[[Index], None], workgroup: Index) -> None:
        self._extremes = {stage: RunningExtremes() for stage in self.group.stages if isinstance(stage.step, Extremes)}
        body(workgroup)
        for stage, running in self._extremes.items():
            running.publish(self.memory(stage.step.targets[0].storage))

    def _report_faults(self) -> None:
        """End the kernel by writing the thread's fault, if it met one, to the status word."""
        most = capabilities().loop_limit
        if most and most_iterations(self.builder.block) >= most:
            self._fault = self._fault or Variable(constant(0, I32))
            problem = f"it is too large for this driver, which ends a thread's loops after {most:,} iterations"
            self.check(loops_still_run(), self.group.stages[0].step.origin, problem)
        if self._fault and self._faults:
            with when((fault := self._fault.value) != 0):
                self._status.exchange(0, fault, if_larger=True)

    def _require_fit(self, kernel: Kernel) -> None:
        """Refuse a kernel that is beyond the device's limits, since a driver may do anything with one."""
        device = capabilities()
        buffers = sum(region.space == "buffer" for region in kernel.regions)
        shared = sum(16 * region.length for region in kernel.regions if region.space == "shared")
        for needed, most, things in (
            (buffers, device.bindings, f"bindings of at most {device.binding_bytes:,} bytes"),
            (shared, device.shared_bytes, "bytes of shared memory"),
            (kernel.workgroup_size, device.workgroup_size, "threads in a workgroup"),
        ):
            if needed > most:
                problem = f"its kernel needs {needed:,} {things}, but the device has {most:,}"
                raise Error(str(Fault(self.group.stages[0].step.origin, problem)))

    def _call(self, workgroups: tuple[Dim, Dim], choice: str | None) -> KernelCall:
        self._parameter_memory.regions[0].length = -(-len(self._parameters) // 4)
        kernel, template = self.builder.finish(), self.group.template
        self._require_fit(kernel)
        roles: dict[Region, Argument] = {
            self._parameter_memory.regions[0]: "parameters",
            self._status.regions[0]: "status",
        }
        for storage, memory in self._memories.items():
            roles |= {region: (storage, window) for window, region in enumerate(memory.regions)}
        bindings = [roles[region] for region in kernel.bindings]
        parameters, reports = list(self._parameters.values()), list(self._faults)
        flops = template.flops if template else 0
        return KernelCall(kernel, workgroups, bindings, parameters, reports, self.group.origins, flops, choice)

    def _size(self, size: Any) -> Index:
        """A symbolic size as the same polynomial, over parameters."""
        if not isinstance(size, Size):
            raise TypeError(f"{size!r} is not a size")
        return self.builder.remember((Size, size.terms), lambda: self._load_size(size))

    def _load_size(self, size: Size) -> Index:
        if size.has_large_parts:  # Parameters are int32, and bounds are worked out from their signs.
            size = derive(int, size, least=size.least)
        total = Index()
        for atoms, coefficient in size.terms:
            term = Index((), coefficient)
            for atom in atoms:
                value = self._parameter(atom, Size.of_atom(size.scope, atom))
                # Only the sign is told, so that the kernel is the same in every shape bucket.
                term *= Index.of(value, 1 if size.scope.least[atom] > 0 else int(max(size.scope.least[atom], -LIMIT)))
            total += term
        return total

    def uniform(self, word: Uniform) -> Value:
        return self._parameter((Uniform, id(word)), word)

    def _parameter(self, key: Hashable, number: Size | Uniform) -> Value:
        self._parameters.setdefault(key, number)
        with unmasked():
            return self._parameter_memory[list(self._parameters).index(key)]

    def check(self, condition: Value, origin: Origin, problem: str) -> None:
        assert self._fault, "a tensor that reports faults must be made with checks=True"
        code = self._faults.setdefault(Fault(origin, problem), len(self._faults) + 1)
        self._fault.value = where(active() & ~condition, code, self._fault.value)

    def memory(self, storage: Storage) -> Memory:
        if storage not in self._memories:
            regions = [Region("buffer", written=storage in self.group.kept) for _ in range(storage.windows)]
            self._memories[storage] = Memory(storage.type, regions, capabilities().binding_bytes)
        return self._memories[storage]

    def read(self, storage: Storage, address: Callable[[], Index], type: Scalar | None = None) -> Value:
        if storage in self.supplied and storage not in self._in_memory:
            return self.supplied[storage]
        type = type or storage.type
        if storage in self._bundled:
            whole, start = self._bundled[storage]
            return self.memory(whole).as_type(type)[address() + start * (16 // type.bytes)]
        stage = self.group.producer(storage)
        return self._value(stage) if stage else self.memory(storage).as_type(type)[address()]

    def _key(self, stage: Stage, indices: Indices) -> Hashable:
        return stage, *(index.key for index in self.group.indices_of(stage, indices))

    def provide(self, stage: Stage, indices: Indices, value: Value) -> None:
        """Hand over a template kernel's or a reduction's result, for the stages after it."""
        self.results[self._key(stage, indices)] = wrap(value, stage.step.targets[0].storage.type)

    def _value(self, stage: Stage) -> Value:
        """The stage's result for the element that is being computed."""
        if isinstance(stage.step, Fill):
            return stage.step.reads[0][self.group.indices_of(stage, self._focus)]
        return self.results[self._key(stage, self._focus)]

    def operand(self, stage: Stage, indices: Indices) -> Value:
        """An element of the tensor that a reduction reduces."""
        self._focus = indices
        return stage.step.reads[0][indices]

    def preload(self, elements: Sequence[tuple[Indices, Value | bool]], only_weights: bool) -> None:
        """Start now the loads that later stages will make for these elements, so that nothing waits for them then."""
        for stage in self.group.stages[1:]:
            for storage, layout in stage.footprint.reads.items():
                is_wanted = layout and (not only_weights or (storage.weight and layout.is_broadcast))
                if layout and is_wanted and not self.group.producer(storage) and isinstance(stage.step, Fill):
                    for indices, mask in elements:
                        with paced(), masked(mask):
                            self.read(storage, partial(layout.address, self.group.indices_of(stage, indices)))

    def write(
        self, stages: Iterable[Stage], elements: Sequence[tuple[Indices, Value | bool]], in_bounds: bool = False
    ) -> None:
        """Compute and store the stages' results at each (indices, mask). All loads come before any store.

        If even the masked indices are `in_bounds`, only the stores and the checks need the masks.
        """
        masks_loads = not in_bounds or self._fault is not None
        batches: dict[Hashable, tuple[Memory, Value | bool, list[tuple[Index, Value]]]] = {}
        for stage in stages:
            target = stage.step.targets[0]
            for indices, mask in elements if target.storage in self.group.kept else ():
                self._focus = indices
                with masked(mask if masks_loads else True):
                    value = self._value(stage)
                if stage in self._extremes:
                    self._extremes[stage].include(value, mask)
                    continue
                key = (stage, mask.key if isinstance(mask, Value) else mask)
                batch = batches.setdefault(key, (self.memory(target.storage), mask, []))
                batch[2].append((target.layout.address(self.group.indices_of(stage, indices)), value))
        for memory, mask, pairs in batches.values():
            with masked(mask):
                memory.store(pairs)
