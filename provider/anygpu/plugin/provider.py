"""The provider of one onnxruntime session: it claims groups of nodes, and loads a model for each."""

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
from anygpu.execute.model import LoadedModel
from anygpu.execute.source import Source
from anygpu.opening import open_model
from anygpu_graph.errors import Error
from anygpu_graph.weights.buffers import Buffers

from . import NAME, abi, lending
from .abi import api, check, get, get_all, get_text
from .allocators import Allocators, SessionAllocator, allocators_of, is_on_device, take_session_allocator
from .claims import claim_for
from .constants import Constants
from .decoder_partition import DecoderPartition
from .graphs import Graph, Model, Node
from .kv_caches import kv_caches_of
from .options import read_flag, read_options
from .partition import Partition
from .reading import names_of, read_graph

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
        self.is_idle = True  # Until it has a device. An idle provider takes no nodes.
        self._left: dict[tuple[str, ...], tuple[CpuNode, ...]] = {}  # For each graph. The main one's key is empty.
        self.partitions: list[Partition] = []
        self.weight_bytes = 0
        self._notice = ""
        self._names: set[str] = set()  # Those of `keep_fp32` that the model proves to have.
        self._session_allocator: SessionAllocator | None = None
        # These three last only while the session is being made.
        self._constants: Constants | None = Constants(session_options)
        self._claimed: tuple[Model, dict[int, Node]] | None = None  # The latest graph, and its nodes by id.
        self._users_model: Any = None
        self._struct = _provider_struct().copy()
        self.address = abi.address_of(self._struct)
        _providers[self.address] = self
        _newest.provider = weakref.ref(self)
        try:
            self._open(abi.session_config(session_options), selected)
        except BaseException as problem:
            self.problem = problem

    def _open(self, config: dict[str, str], selected: str | None) -> None:
        device, self.options = read_options(config)
        self._keeps_cache = read_flag(config, "keep_cache")
        if (device := device or selected) is None:
            return
        try:
            self.engine = Engine(open_device(device), self.options.memory_limit)
        except NoDevice as problem:
            if not (self.options.fallback and is_automatic(device)):
                raise
            self._notice = f"running on the CPU, because {problem}"
            return
        info = self.engine.device.info
        self.allocators = allocators_of(info)
        self.is_idle = False
        if device == "auto" and not info.is_gpu:
            logging.getLogger("anygpu").warning("anygpu is using a software driver, not a GPU: %s", info.name)

    @property
    def left(self) -> list[CpuNode]:
        """A body's nodes that have no kernel are found twice: in the body, and with the node that holds it."""
        main = self._left.get((), ())
        listed = set(main)
        return [*main, *(node for nodes in self._left.values() for node in nodes if node not in listed)]

    @property
    def cpu_nodes(self) -> list[CpuNode]:
        """Those that are left to onnxruntime, and those that have fallen back inside a group."""
        return [*self.left, *(node for each in self.partitions for node in each.model.loader.fallbacks.cpu_nodes)]

    def claim(self, graph: int, support: int) -> None:
        try:
            groups = [] if self.problem or self.is_idle else self._groups(graph)
        except BaseException as problem:
            self.problem = problem
        if self.problem:
            free = [node for node in get_all("Graph", "Nodes", graph) if not get_text(api.Node_GetEpName, node)]
            groups = [free[:1]] if free else []
        for group in groups:
            check(api.EpGraphSupportInfo_AddNodesToFuse(support, group, len(group), abi.DROP_CONSTANTS))

    def _groups(self, graph: int) -> list[list[int]]:
        assert self._constants
        parent = get(api.Graph_GetParentNode, graph)
        key = _body_key(graph, parent) if parent else ()
        earlier = self._left.pop(key, ())
        if parent and self._leaves_body_alone(graph, parent):
            return []
        # For a .ort file, onnxruntime inserts no copies between providers. Its one mark is a graph with no name.
        has_copies = bool(get_text(api.Graph_GetName, graph))
        handles = get_all("Graph", "Nodes", graph)
        model = read_graph(graph, handles, self._constants)
        claim = claim_for(model, self.engine.device, has_copies)
        self._claimed = model, {get(api.Node_GetId, each): node for each, node in zip(handles, model.graph.nodes)}
        self._left[key] = (*_still_left(earlier, model.graph), *claim.left)
        if not has_copies and self._session_allocator and sum(map(len, claim.groups)) < len(handles):
            self._session_allocator.is_on_host = True
        return [[handles[position] for position in group] for group in claim.groups]

    def _leaves_body_alone(self, body: int, parent: int) -> bool:
        """Bodies are offered before their node. If it can run whole, it is claimed with its neighbours instead.

        Only control flow can have groups in its bodies: onnxruntime inlines SequenceMap's, and feeds BeamSearch's.
        """
        assert self._constants
        if get_text(api.Node_GetDomain, parent) or get_text(api.Node_GetOperatorType, parent) not in abi.CONTROL_FLOW:
            return True
        return claim_for(read_graph(body, [parent], self._constants), self.engine.device, True).has_all_kernels

    def compile(self, graphs: Any, fused_nodes: Any, count: int, infos: Any, context_nodes: Any) -> None:
        """onnxruntime compiles a graph's groups straight after offering it, so their nodes have been read."""
        if self.problem:
            raise self.problem
        assert self._claimed
        whole, by_id = self._claimed
        kept = self._kept_in(whole.graph)
        for number in range(count):
            nodes = [by_id[get(api.Node_GetId, handle)] for handle in get_all("Graph", "Nodes", graphs[number])]
            inputs = names_of(get_all("Node", "Inputs", fused_nodes[number]))
            outputs = names_of(get_all("Node", "Outputs", fused_nodes[number]))
            group = whole._replace(graph=whole.graph.part(nodes, sorted(inputs), sorted(outputs)))
            arguments = self._load(group, kept), inputs, outputs, _compute_struct().copy()
            is_everything = len(nodes) == len(whole.graph.nodes) and not get(api.Graph_GetParentNode, graphs[number])
            if is_everything and (caches := list(kv_caches_of(group.graph))):
                partition: Partition = DecoderPartition(*arguments, caches, self._keeps_cache)
                lending.watch_runs(self._struct)
            else:
                partition = Partition(*arguments)
            self.partitions.append(partition)
            _partitions[partition.address] = partition
            infos[number] = partition.address

    def _kept_in(self, graph: Graph) -> frozenset[str]:
        """The names of the optimised nodes that stay float32."""
        kept = self.options.keep_fp32 & graph.node_names()
        self._names.update(kept)
        if missing := self.options.keep_fp32 - kept:
            from .fused_names import model_being_opened, successors

            self._users_model = self._users_model or model_being_opened()
            found = successors(missing, self._users_model, graph) if self._users_model else {}
            self._names.update(found)
            kept = kept.union(*found.values())
        return kept

    def _load(self, group: Model, kept: frozenset[str]) -> LoadedModel:
        buffers = group.buffers()
        self.weight_bytes += sum(extent.size for extent in buffers.extents)
        source = Source(group.digest(), buffers, functools.partial(_converted, group.graph, group.opsets, buffers))
        options = dataclasses.replace(self.options, keep_fp32=kept & group.graph.node_names())
        return open_model(source, self.engine, options)

    def finish(self) -> None:
        self._forget_graphs()
        if self.problem:
            raise self.problem
        if self._notice:
            warnings.warn(self._notice, FallbackWarning, stacklevel=1)
        if self.is_idle:
            return
        if left := self.left:
            first = f"{left[0].operator} node {left[0].name!r}"
            if not self.options.fallback:
                raise Error(f"{first} would run on the CPU, and fallback is off: {left[0].reason}")
            kinds = ", ".join(sorted({node.operator for node in left}))
            message = f"{len(left)} of the model's nodes are left to onnxruntime ({kinds}); {first}: {left[0].reason}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        if unknown := self.options.keep_fp32 - self._names - {node.name for node in left}:
            raise Error(f"keep_fp32 names no node that the model runs: {', '.join(map(repr, sorted(unknown)))}")

    def _forget_graphs(self) -> None:
        """Each group keeps its own weights alive. onnxruntime may free the others."""
        constants, self._constants, self._claimed = self._constants, None, None
        self._users_model = None
        if constants:
            constants.close()

    def create_allocator(self, info: int, out: Any) -> None:
        """onnxruntime asks by the device that it selected, but the `device` option may have named another."""
        assert self.allocators
        if is_on_device(info):
            self._session_allocator = take_session_allocator(self.allocators)
            if not self.is_idle and self.options.memory_limit:
                self._session_allocator.bounded = self.engine.memory
            out[0] = self._session_allocator.address
        else:  # Never null, which crashes onnxruntime 1.30. An idle provider must not replace the CPU's allocator.
            out[0] = self.allocators.for_pinned if self.is_idle else self.allocators.for_results

    def default_memory(self, out: Any) -> None:
        out[0] = api.MemoryInfo_GetMemoryDevice(self.allocators.device_info) if self.allocators else 0

    def synchronize(self) -> None:
        if not self.is_idle:
            self.engine.device.wait()

    def release(self) -> None:
        self._forget_graphs()
        for partition in self.partitions:
            _partitions.pop(partition.address, None)
        if self.partitions:
            self.engine.release()


def _body_key(body: int, parent: int) -> tuple[str, ...]:
    """Nodes and graphs often share a name, or have none, so their results tell bodies apart."""
    results = [*filter(None, get_all("Node", "Outputs", parent)), *get_all("Graph", "Outputs", body)]
    return get_text(api.Graph_GetName, body), *names_of(results)


def _still_left(left: tuple[CpuNode, ...], graph: Graph) -> list[CpuNode]:
    """A graph is offered again whenever functions have been inlined. Other providers have taken these nodes since."""
    taken = graph._replace(nodes=tuple(node for node in graph.nodes if node.is_taken))
    names = taken.node_names()
    return [node for node in left if node.name in names]


def _converted(graph: Graph, opsets: tuple[tuple[str, int], ...], buffers: Buffers) -> Any:
    from .converting import convert

    return convert(graph, dict(opsets), buffers)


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
