"""The scheduler: it orders the steps that outputs need, and joins them into fusion groups.

A step joins the kernel that produces its input when each of its elements needs only the value that
the same thread has just computed: an epilogue after a template kernel, or the passes of a normalisation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anygpu_graph.symbolic.sizes import same, same_shape
from anygpu_kernels.context import capabilities
from anygpu_kernels.tensor.layout import Indices
from anygpu_kernels.tensor.lazy import Fill, LazyTensor, Step
from anygpu_kernels.tensor.limits import refuse_large_targets
from anygpu_kernels.tensor.steps import Extremes, Reduction, TemplateKernel, steps_writing
from anygpu_kernels.tensor.storage import Storage

from . import donation
from .bundling import bundle
from .footprints import Footprint, footprint
from .groups import FusionGroup, Stage

MOST_STAGES = 16
DEEPEST_KERNEL = 72  # Lazy tensors in one chain through a kernel's stages. Each costs several Python frames.


def schedule(outputs: Sequence[Storage]) -> list[FusionGroup]:
    """The fusion groups, in an order in which they can run. Steps that no output needs are left out."""
    scheduler = _Scheduler(outputs)
    dropped = donation.drop_copies(outputs, scheduler.readers)
    scheduler.steps = [step for step in scheduler.steps if step not in dropped]
    for step in scheduler.steps:
        refuse_large_targets(step)
    groups = scheduler.groups()
    positions = {step: group.position for step, group in scheduler.group_of.items()}
    donation.reuse_spent(outputs, scheduler.readers, positions)
    return groups


def _excess(bound: set[Storage], checks: bool) -> int:
    """By how many bindings a kernel is over the device's limit."""
    device = capabilities()
    status_words = 1 if checks or device.loop_limit else 0
    return sum(storage.windows for storage in bound) + status_words - device.bindings


class _Scheduler:
    """A greedy list scheduler: each step, in order, joins a group that feeds it, or else starts one."""

    def __init__(self, outputs: Sequence[Storage]) -> None:
        self.known: dict[LazyTensor, Footprint] = {}
        self.footprints: dict[Step, Footprint] = {}
        self.readers: dict[Storage, set[Step]] = {}
        self.group_of: dict[Step, FusionGroup] = {}
        self.awaited: dict[Storage, list[Step]] = {}  # The writers that still matter after a storage's first reader.
        self.steps = self._order([writer for storage in outputs for writer in steps_writing(storage)])

    def _needs(self, step: Step) -> Iterator[Step]:
        """The steps that must run first: those that write what it reads, or fill what it amends."""
        amended = [view.storage for view in step.targets] if isinstance(step, TemplateKernel) else []
        if isinstance(step, Extremes):  # Clearing comes first, so that it does not part the step from its input.
            yield steps_writing(step.targets[0].storage)[0]
        for storage in sorted(self.footprints[step].reads, key=lambda storage: storage.age):
            yield from self.awaited.get(storage, steps_writing(storage))
        for storage in amended:
            yield from steps_writing(storage)[: storage.writers.index(step)]

    def _order(self, last: list[Step]) -> list[Step]:
        """The steps that `last` needs, each after its own needs. It keeps a stack, as models are deep."""
        ordered: list[Step] = []
        stack: list[tuple[Step | None, Iterator[Step]]] = [(None, iter(last))]
        while stack:
            step, needs = stack[-1]
            following = next((each for each in needs if each not in self.footprints), None)
            if following:
                total = self.footprints[following] = self._footprint(following)
                for storage in total.reads:
                    self.readers.setdefault(storage, set()).add(following)
                stack.append((following, self._needs(following)))
            else:
                stack.pop()
                if step:
                    ordered.append(step)
                    self.awaited |= {storage: [] for storage in self.footprints[step].reads}
        self.awaited.clear()
        return ordered

    def _footprint(self, step: Step) -> Footprint:
        """What the step reads. If a kernel could not bind all that, some of it is bundled."""
        total, is_template = Footprint(), isinstance(step, TemplateKernel)
        supplies = step.supplies if isinstance(step, TemplateKernel) else {}
        for tensor in step.reads:
            part = footprint(tensor, self.known).without(supplies.get(tensor, ()))
            total.add(part, None if is_template else lambda layout: layout)
        total.origins[step.origin] = None
        total.checks |= isinstance(step, TemplateKernel) and step.checks
        excess = _excess({*total.reads, *(view.storage for view in step.targets)}, total.checks)
        if excess > 0:
            total.bundled = bundle(total.reads, excess, step.origin)
            total.reads = {storage: layout for storage, layout in total.reads.items() if storage not in total.bundled}
            total.reads |= {whole: None for whole, _ in total.bundled.values()}
        return total

    def groups(self) -> list[FusionGroup]:
        groups: list[FusionGroup] = []
        for position, step in enumerate(self.steps):
            sources = sorted({self.group_of[each] for each in self._needs(step)}, key=lambda group: -group.position)
            # A kernel that nothing has read yet can wait for the step's other inputs.
            candidates = [group for group in sources if group is sources[0] or not group.has_readers]
            if groups and groups[-1] not in sources and not groups[-1].has_readers:
                candidates.append(groups[-1])
            home = next((group for group in candidates if self._join(group, step)), None)
            if home is None:
                home = self._new_group(step, position)
                groups.append(home)
            elif sources and home.position < sources[0].position:
                home.position = position
            self.group_of[step] = home
            for source in sources:
                source.has_readers |= source is not home
            for storage in self.footprints[step].reads:
                if len(storage.writers) > 1 and storage not in self.awaited:
                    self.awaited[storage] = [max(steps_writing(storage), key=lambda each: self.group_of[each].position)]
        for group in groups:
            group.kept = self._kept(group.stages)
        return sorted(groups, key=lambda group: group.position)

    def _new_group(self, step: Step, position: int) -> FusionGroup:
        total = self.footprints[step]
        if isinstance(step, Reduction):
            return FusionGroup(step.reads[0].shape, position, step.axes, [Stage(step, total, per_row=True)])
        depth = step.reads[0].depth if isinstance(step, Fill) else 0
        return FusionGroup(step.targets[0].layout.shape, position, (), [Stage(step, total, depth=depth)])

    def _kept(self, stages: Sequence[Stage]) -> set[Storage]:
        """The results of these stages that must reach memory."""
        steps = {stage.step for stage in stages}
        targets = [view.storage for step in steps for view in step.targets]
        return {
            storage
            for storage in targets
            if storage.is_output or len(storage.writers) > 1 or not self.readers.get(storage, set()) <= steps
        }

    def _join(self, group: FusionGroup, step: Step) -> bool:
        """Add the step to the group, if one kernel can compute both."""
        template = group.template
        if isinstance(step, TemplateKernel) or len(group.stages) >= MOST_STAGES or step.reads[0].tilings:
            return False
        if template and (not template.takes_epilogue or isinstance(step, Reduction)):
            return False
        if self.footprints[step].bundled or group.stages[0].footprint.bundled:
            return False
        tilings = () if template else group.stages[0].step.reads[0].tilings
        if tilings and isinstance(step, Reduction) and (len(step.axes) > 1 or not tilings[0].workgroup):
            return False  # Only a sampler's channels keep sharing their work when a thread reduces them.
        stage = self._place(group, step)
        if stage is None:
            return False
        sources = [source for storage in stage.footprint.reads if (source := group.producer(storage))]
        depth = step.reads[0].depth + max((source.depth + 1 for source in sources), default=0)
        stage.depth = depth if isinstance(step, Fill) else 0
        stages = [*group.stages, stage]
        made = {view.storage for each in stages for view in each.step.targets}
        bound = {storage for each in stages for storage in each.footprint.reads} - made | self._kept(stages)
        if depth > DEEPEST_KERNEL or _excess(bound, any(each.footprint.checks for each in stages)) > 0:
            return False
        group.stages = stages
        group.axes = step.axes if isinstance(step, Reduction) else group.axes
        return True

    def _place(self, group: FusionGroup, step: Step) -> Stage | None:
        """Work out which element of the step goes with each of the kernel's, if there is just one."""
        total, shape = self.footprints[step], step.reads[0].shape
        made = {view.storage for stage in group.stages for view in stage.step.targets}
        inputs = [(group.producer(storage), layout) for storage, layout in total.reads.items() if storage in made]
        if not inputs:
            return Stage(step, total) if self._is_sibling(group, step) else None
        if isinstance(step, Reduction) and group.axes and set(step.axes) != set(group.axes):
            return None
        sources = [(stage, layout) for stage, layout in inputs if stage and layout]
        if len(sources) < len(inputs):
            return None
        per_row = all(stage.per_row for stage, _ in sources) and same_shape(shape, group.row_shape)
        aligned = (per_row or same_shape(shape, group.shape)) and all(
            not stage.remap and layout.same_as(stage.step.targets[0].layout.broadcast(shape))
            for stage, layout in sources
        )
        if aligned and not (per_row and isinstance(step, Reduction)):
            return Stage(step, total, per_row or isinstance(step, Reduction))
        (source, layout), *others = sources
        target = source.step.targets[0]
        if others or not isinstance(step, Fill) or not layout.covers(target.storage.count):
            return None

        def remap(indices: Indices) -> Indices:
            return layout.locate(target.layout.address(source.remap(indices) if source.remap else indices))

        return Stage(step, total, source.per_row, remap)

    def _is_sibling(self, group: FusionGroup, step: Step) -> bool:
        """Whether the step is like the kernel's first and reads the same data, as the parts of a Split do."""
        first = group.stages[0]
        return (
            isinstance(step, Fill)
            and isinstance(first.step, Fill)
            and not (group.axes or first.step.reads[0].tilings)
            and same_shape(step.reads[0].shape, group.shape)
            and all(map(same, step.targets[0].layout.strides, first.step.targets[0].layout.strides))
            and any(not each.weight for each in self.footprints[step].reads.keys() & first.footprint.reads.keys())
        )
