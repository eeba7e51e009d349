"""The provider of one onnxruntime session: it claims groups of nodes, and makes a program of each."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import warnings
from typing import Any

from anygpu.compile.partitioner import CpuNode, FallbackWarning
from anygpu.device.discovery import open_device
from anygpu.execute.engine import Engine
from anygpu.execute.leftovers import leave_to_collector
from anygpu.session import build_program
from anygpu_graph.errors import Error
from anygpu_graph.importing.weights import weight_bytes
from anygpu_graph.nodes import name_of

from . import NAME, abi
from .abi import api, check, get, get_all
from .allocators import Allocators, by_device, is_on_device
from .claiming import groups_of, refusals
from .options import read_options
from .partition import Partition
from .reading import HANDLE, TAKEN, Reader

# By the address of their struct, which they keep alive.
_providers: dict[int, Provider] = abi.immortal({})
_partitions: dict[int, Partition] = abi.immortal({})


class Provider:
    """onnxruntime answers an error in creating a provider, or in claiming nodes, by running on the CPU.

    So such an error waits in `problem` until onnxruntime compiles, where it reaches the user.
    """

    def __init__(self, config: dict[str, str], selected: str, allocators: Allocators | None) -> None:
        self.problem: BaseException | None = None
        self.allocators = allocators
        self._left: list[CpuNode] = []
        self._names: set[str] = set()
        self.partitions: list[Partition] = []
        self.weight_bytes = 0
        self._struct = _provider_struct().copy()
        self.address = abi.address_of(self._struct)
        _providers[self.address] = self
        try:
            device, options = read_options(config)
            self.engine = Engine(open_device(device or selected), options)
            info = self.engine.device.info
            self.allocators = by_device[info]
            if (device or selected) == "auto" and not info.is_gpu:
                logging.getLogger("anygpu").warning("anygpu is using a software driver, not a GPU: %s", info.name)
        except BaseException as problem:
            self.problem = problem

    def claim(self, graph: int, support: int) -> None:
        try:
            groups = [] if self.problem else self._groups(graph)
        except BaseException as problem:
            self.problem = problem
        if self.problem:
            free = [node for node in get_all("Graph", "Nodes", graph) if not abi.text(get(api.Node_GetEpName, node))]
            groups = [free[:1]] if free else []
        for group in groups:
            check(api.EpGraphSupportInfo_AddNodesToFuse(support, group, len(group), abi.DROP_CONSTANTS))

    def _groups(self, graph: int) -> list[list[int]]:
        reader, capabilities = Reader(graph), self.engine.device.capabilities
        parent = get(api.Graph_GetParentNode, graph)
        # Bodies are offered before their node. If it can run whole, it is claimed with its neighbours instead.
        if parent and not any(refusals(Reader(graph).node(parent), reader.opsets, capabilities)):
            return []
        nodes = reader.nodes()
        refused = {node: list(refusals(node, reader.opsets, capabilities)) for node in nodes if not node.meta[TAKEN]}
        if not parent:  # The graph is offered again whenever functions have been inlined: the last offer counts.
            self._left = [each for found in refused.values() for each in found if not each.op_type.startswith(NAME)]
        ours = {node for node, found in refused.items() if not found}
        return [[node.meta[HANDLE] for node in group] for group in groups_of(nodes, ours)]

    def compile(self, graphs: Any, fused_nodes: Any, count: int, infos: Any, context_nodes: Any) -> None:
        if self.problem:
            raise self.problem
        for number in range(count):
            model = Reader(graphs[number]).model(fused_nodes[number])
            names = {name_of(node) for node in model.graph.all_nodes()}
            self._names |= names
            self.weight_bytes += weight_bytes(model)
            engine, options = copy.copy(self.engine), self.engine.options  # The copies share scratch and weights.
            engine.options = dataclasses.replace(options, keep_fp32=options.keep_fp32 & names)
            program = build_program(model, engine)
            self.partitions.append(partition := Partition(program, _compute_struct().copy()))
            _partitions[partition.address] = partition
            infos[number] = partition.address

    def finish(self) -> None:
        if self.problem:
            raise self.problem
        if left := self._left:
            first = f"{left[0].op_type} node {left[0].name!r}"
            if not self.engine.options.fallback:
                raise Error(f"{first} would run on the CPU, and fallback is off: {left[0].reason}")
            kinds = ", ".join(sorted({node.op_type for node in left}))
            message = f"{len(left)} of the model's nodes are left to onnxruntime ({kinds}); {first}: {left[0].reason}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        if unknown := self.engine.options.keep_fp32 - self._names - {node.name for node in left}:
            raise Error(
                f"keep_fp32 names no node that the model runs: {', '.join(map(repr, sorted(unknown)))} "
                "(onnxruntime renames the nodes that it fuses, unless its graph optimizations are off)"
            )

    def create_allocator(self, info: int, out: Any) -> None:
        """onnxruntime asks by the device that it selected, but the `device` option may have named another."""
        assert self.allocators
        out[0] = self.allocators.for_sessions if is_on_device(info) else self.allocators.for_results

    def default_memory(self, out: Any) -> None:
        out[0] = api.MemoryInfo_GetMemoryDevice(self.allocators.device_info) if self.allocators else 0

    def synchronize(self) -> None:
        self.engine.device.wait()

    def release(self) -> None:
        for partition in self.partitions:
            _partitions.pop(partition.address, None)
        if self.partitions:
            self.engine.release()


def release(factory: int, address: int) -> None:
    if provider := _providers.get(address):
        provider.release()
        size = provider.weight_bytes
        del provider, _providers[address]  # Last, so that after Ctrl-C a second call does the rest.
        leave_to_collector(size)


@functools.cache
def _provider_struct() -> abi.Struct:
    def method(function: Any) -> Any:
        return lambda address, *arguments: function(_providers[address], *arguments)

    return abi.Struct(
        abi.PROVIDER,
        GetName=abi.constant_text(NAME),
        GetCapability=method(Provider.claim),
        Compile=method(Provider.compile),
        ReleaseNodeComputeInfos=None,
        CreateAllocator=method(Provider.create_allocator),
        Sync=method(Provider.synchronize),
        OnSessionInitializationEnd=method(Provider.finish),
        GetDefaultMemoryDevice=method(Provider.default_memory),
    )


@functools.cache
def _compute_struct() -> abi.Struct:
    return abi.Struct(
        abi.COMPUTE_INFO,
        CreateState=None,
        Compute=lambda address, state, context: _partitions[address].compute(context),
        ReleaseState=None,
    )
