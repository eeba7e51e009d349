"""Which of a graph's nodes we take. The decision needs the whole compiler, so it is kept in the disk cache."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from anygpu.device.interface import Device
from anygpu.executable import cache, codec
from anygpu.executable.keys import digest_of, module_key
from anygpu.executable.options import Options
from anygpu.execute.fallbacks import CpuNode
from anygpu_graph.errors import Error
from anygpu_graph.weights.recipe import Extent

from .graphs import Model


@dataclass(frozen=True)
class Claim:
    groups: tuple[tuple[int, ...], ...]  # Positions among the graph's nodes.
    left: tuple[CpuNode, ...]
    has_all_kernels: bool  # Nodes may be left even so, if their values cannot pass between providers.


@dataclass(frozen=True)
class _Entry:
    claim: Claim
    inspected: tuple[Extent, ...]  # The weights whose values went into the decision.
    digest: str


def claim_for(model: Model, device: Device, has_copies: bool) -> Claim:
    """`has_copies` says whether onnxruntime will insert copies between its nodes and ours."""
    key = module_key(f"claim {model.digest()} {has_copies}", Options(), device)
    with contextlib.suppress(ValueError, LookupError, Error):
        entry = codec.decode(_Entry, cache.read(key) or b"")
        if _is_sound(entry.claim, model) and entry.digest == _digest(entry.inspected, model):
            return entry.claim
    from .claiming import decide

    buffers = model.buffers()
    claim = Claim(*decide(model, buffers, device.capabilities, has_copies))
    inspected = tuple(sorted(buffers.inspected))
    cache.write(key, codec.encode(_Entry(claim, inspected, _digest(inspected, model))))
    return claim


def _is_sound(claim: Claim, model: Model) -> bool:
    """Each position is a free node's, and no node is left without a word."""
    positions = [position for group in claim.groups for position in group]
    free = {position for position, node in enumerate(model.graph.nodes) if not node.is_taken}
    is_whole = len(positions) == len(free) or bool(claim.left)
    return all(claim.groups) and len(positions) == len(free.intersection(positions)) and is_whole


def _digest(extents: tuple[Extent, ...], model: Model) -> str:
    return cache.key_of(*(digest_of(model.arrays[extent.buffer]) for extent in extents))
