"""Writing a kernel once, however many layers of a model repeat it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

from anygpu_kernels.schedule.fusion import FusionGroup

from .fingerprint import Fingerprint, fingerprint
from .writer import Fault, KernelCall


class KernelCache:
    """The kernels of one plan. Sizes in keys belong to its scope, which also holds the guards that writing recorded."""

    def __init__(self, write: Callable[[FusionGroup], KernelCall]) -> None:
        self.write = write
        self._written: dict[Hashable, tuple[Fingerprint, KernelCall]] = {}

    def dispatch_for(self, group: FusionGroup) -> KernelCall:
        own = fingerprint(group)
        if own is None:
            return self.write(group)
        if found := self._written.get(own.key):
            return self.rebind(*found, own, group)
        dispatch = self.write(group)
        self._written[own.key] = own, dispatch
        return dispatch

    def rebind(self, first: Fingerprint, dispatch: KernelCall, own: Fingerprint, group: FusionGroup) -> KernelCall:
        """The first group's dispatch, with this group's storages and nodes."""
        storages = dict(zip(first.storages, own.storages, strict=True))
        origins = dict(zip(first.origins, own.origins, strict=True))
        bindings = [(storages[each[0]], each[1]) if isinstance(each, tuple) else each for each in dispatch.bindings]
        reports = [Fault(origins[origin], problem) for origin, problem in dispatch.reports]
        choice = group.template.choice if group.template else dispatch.choice
        return dataclasses.replace(dispatch, bindings=bindings, reports=reports, origins=group.origins, choice=choice)
