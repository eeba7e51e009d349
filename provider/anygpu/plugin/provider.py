"""The provider of one onnxruntime session: it claims groups of nodes, and makes a program of each."""

from __future__ import annotations

import dataclasses
import functools
import logging
import threading
import warnings
import weakref
from typing import Any

from anygpu.device.discovery import NoDevice, is_automatic, open_device
from anygpu.execute.engine import Engine
from anygpu.execute.fallbacks import CpuNode, FallbackWarning
from anygpu.execute.leftovers import leave_to_collector
from anygpu.execute.source import Source
from anygpu.opening import open_model
from anygpu_graph.errors import Error
from anygpu_graph.importing.weights import weight_bytes
from anygpu_graph.nodes import name_of
from anygpu_graph.weights.buffers import Buffers

from . import NAME, abi
from .abi import api, check, get, get_all
from .allocators import Allocators, SessionAllocator, by_device, is_on_device, take_session_allocator
from .claiming import groups_of, refusals
from .options import read_options
from .partition import Partition
from .reading import HANDLE, TAKEN, Reader
from .shared_initializers import SharedInitializers

# By the address of their struct, which they keep alive.
_providers: dict[int, Provider] = abi.immortal({})
_partitions: dict[int, Partition] = abi.immortal({})
_newest = threading.local()


def newest() -> Provider | None:
    """The provider of the session that this thread has just made."""
    return _newest.provider() if hasattr(_newest, "provider") else None


class Provider:
    """onnxruntime answers an error in creating a provider, or in claiming nodes, by running on the CPU.

    So such an error waits in `problem` until onnxruntime compiles, where it reaches the user.
    """

    def __init__(self, session_options: int, selected: str | None, allocators: Allocators | None) -> None:
        self.problem: BaseException | None = None
        self.allocators = allocators
        self.is_idle = True  # Until it has a device. It then takes no nodes, and onnxruntime's own memory serves.
        self._shared: SharedInitializers | None = SharedInitializers(session_options)
        self._session_allocator: SessionAllocator | None = None
        self._notice = ""
        self.left: list[CpuNode] = []
        self._names: set[str] = set()
        self.partitions: list[Partition] = []
        self.weight_bytes = 0
        self._struct = _provider_struct().copy()
        self.address = abi.address_of(self._struct)
        _providers[self.address] = self
        _newest.provider = weakref.ref(self)
        try:
            self._open(abi.session_config(session_options), selected)
        except BaseException as problem:
            self.problem = problem

    def _open(self, config: dict[str, str], selected: str | None) -> None:
        device, options = read_options(config)
        self.options = options
        if (device := device or selected) is None:
            return
        try:
            self.engine = Engine(open_device(device))
        except NoDevice as problem:
            if not options.fallback or not is_automatic(device):
                raise
            self._notice = f"running on the CPU, because {problem}"
            return
        info = self.engine.device.info
        self.allocators, self.is_idle = by_device[info], False
        if device == "auto" and not info.is_gpu:
            logging.getLogger("anygpu").warning("anygpu is using a software driver, not a GPU: %s", info.name)

    def claim(self, graph: int, support: int) -> None:
        try:
            groups = [] if self.problem or self.is_idle else self._groups(graph)
        except BaseException as problem:
            self.problem = problem
        if self.problem:
            free = [node for node in get_all("Graph", "Nodes", graph) if not abi.text(get(api.Node_GetEpName, node))]
            groups = [free[:1]] if free else []
        for group in groups:
            check(api.EpGraphSupportInfo_AddNodesToFuse(support, group, len(group), abi.DROP_CONSTANTS))

    def _groups(self, graph: int) -> list[list[int]]:
        assert self._shared
        reader, capabilities = Reader(graph, self._shared), self.engine.device.capabilities
        parent = get(api.Graph_GetParentNode, graph)
        if parent and not _is_control_flow(parent):
            return []
        # Bodies are offered before their node. If it can run whole, it is claimed with its neighbours instead.
        if parent and not any(refusals(Reader(graph, self._shared).node(parent), reader.opsets, capabilities)):
            return []
        nodes = reader.nodes()
        refused = {node: list(refusals(node, reader.opsets, capabilities)) for node in nodes if not node.meta[TAKEN]}
        if not parent:  # The graph is offered again whenever functions have been inlined: the last offer counts.
            self.left = [each for found in refused.values() for each in found if not each.op_type.startswith(NAME)]
        ours = {node for node, found in refused.items() if not found}
        # For a .ort file, onnxruntime inserts no copies between providers. Its one mark is a graph with no name.
        if self._session_allocator and len(ours) < len(nodes) and not abi.text(get(api.Graph_GetName, graph)):
            self._session_allocator.is_on_host = True
        return [[node.meta[HANDLE] for node in group] for group in groups_of(nodes, ours)]

    def compile(self, graphs: Any, fused_nodes: Any, count: int, infos: Any, context_nodes: Any) -> None:
        if self.problem:
            raise self.problem
        assert self._shared
        for number in range(count):
            model = Reader(graphs[number], self._shared).model(fused_nodes[number])
            names = {name_of(node) for node in model.graph.all_nodes()}
            self._names |= names
            self.weight_bytes += weight_bytes(model)
            options = dataclasses.replace(self.options, keep_fp32=self.options.keep_fp32 & names)
            program = open_model(Source(None, Buffers(), lambda: model), self.engine, options)  # noqa: B023
            self.partitions.append(partition := Partition(program, _compute_struct().copy()))
            _partitions[partition.address] = partition
            infos[number] = partition.address

    def finish(self) -> None:
        self._close_shared()
        if self.problem:
            raise self.problem
        if self._notice:
            warnings.warn(self._notice, FallbackWarning, stacklevel=1)
        if self.is_idle:
            return
        if left := self.left:
            first = f"{left[0].op_type} node {left[0].name!r}"
            if not self.options.fallback:
                raise Error(f"{first} would run on the CPU, and fallback is off: {left[0].reason}")
            kinds = ", ".join(sorted({node.op_type for node in left}))
            message = f"{len(left)} of the model's nodes are left to onnxruntime ({kinds}); {first}: {left[0].reason}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        if unknown := self.options.keep_fp32 - self._names - {node.name for node in left}:
            raise Error(
                f"keep_fp32 names no node that the model runs: {', '.join(map(repr, sorted(unknown)))} "
                "(onnxruntime renames the nodes that it fuses, unless its graph optimizations are off)"
            )

    def create_allocator(self, info: int, out: Any) -> None:
        """onnxruntime asks by the device that it selected, but the `device` option may have named another."""
        assert self.allocators
        if not is_on_device(info):
            out[0] = 0 if self.is_idle else self.allocators.for_results
            return
        self._session_allocator = take_session_allocator(self.allocators)
        out[0] = self._session_allocator.address

    def default_memory(self, out: Any) -> None:
        out[0] = api.MemoryInfo_GetMemoryDevice(self.allocators.device_info) if self.allocators else 0

    def synchronize(self) -> None:
        if not self.is_idle:
            self.engine.device.wait()

    def _close_shared(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            shared.close()

    def release(self) -> None:
        self._close_shared()
        for partition in self.partitions:
            _partitions.pop(partition.address, None)
        if self.partitions:
            self.engine.release()


def _is_control_flow(node: int) -> bool:
    """Other operators' bodies must stay as they are: onnxruntime inlines SequenceMap's, and feeds BeamSearch's."""
    domain, op_type = abi.text(get(api.Node_GetDomain, node)), abi.text(get(api.Node_GetOperatorType, node))
    return not domain and op_type in ("If", "Loop", "Scan")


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
