"""The kernel cache: a kernel is written once, however many layers of a model repeat it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

from anygpu_kernels.schedule.groups import FusionGroup

from .fingerprint import Fingerprint, fingerprint
from .writer import Fault, KernelCall


class KernelCache:
    """The kernels of one plan. Sizes in keys belong to its scope, which also holds the guards that writing recorded."""

    def __init__(self, write: Callable[[FusionGroup], KernelCall]) -> None:
        self.write = write
        self._written: dict[Hashable, tuple[Fingerprint, KernelCall]] = {}

    def call_for(self, group: FusionGroup) -> KernelCall:
        own = fingerprint(group)
        if own is None:
            return self.write(group)
        if found := self._written.get(own.key):
            return self.rebind(*found, own, group)
        call = self.write(group)
        self._written[own.key] = own, call
        return call

    def rebind(self, first: Fingerprint, call: KernelCall, own: Fingerprint, group: FusionGroup) -> KernelCall:
        """The first group's call, with this group's storages, nodes and uniforms."""
        storages = dict(zip(first.storages, own.storages, strict=True))
        origins = dict(zip(first.origins, own.origins, strict=True))
        bindings = [(storages[each[0]], each[1]) if isinstance(each, tuple) else each for each in call.bindings]
        reports = [Fault(origins[origin], problem) for origin, problem in call.reports]
        uniforms = dict(zip(map(id, first.uniforms), own.uniforms, strict=True))
        parameters = [uniforms.get(id(each), each) for each in call.parameters]
        choice = group.template.choice if group.template else call.choice
        return dataclasses.replace(
            call, bindings=bindings, parameters=parameters, reports=reports, origins=group.origins, choice=choice
        )
