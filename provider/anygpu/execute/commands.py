"""An executable's dispatches as a device's commands, once every tensor has a place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anygpu.device.interface import Buffer, Command, Range
from anygpu.executable.executable import PARAMETERS, STATUS, STATUS_BYTES, Executable
from anygpu_graph.errors import Error

COUNTS_BYTES = 16  # Of an indirect dispatch, padded.


class Places(NamedTuple):
    tensors: Sequence[Range]  # By the numbers in the bindings.
    parameters: Buffer
    status: Buffer
    window_bytes: int


def commands_of(
    executable: Executable, pipelines: Sequence[Any], barriers: Sequence[bool], places: Places
) -> list[Command]:
    tensors, parameters, status, window_bytes = places
    commands = []
    for dispatch, barrier in zip(executable.dispatches, barriers):
        bound = []
        for tensor, window, _ in dispatch.bindings:
            if tensor == PARAMETERS:
                bound.append(Range(parameters, *dispatch.parameters))
            elif tensor == STATUS:
                bound.append(Range(status, dispatch.status, STATUS_BYTES))
            elif window or tensors[tensor].size > window_bytes:
                bound.append(_window(tensors[tensor], window * window_bytes, window_bytes))
            else:
                bound.append(tensors[tensor])
        counts = dispatch.workgroups
        workgroups = Range(parameters, counts, COUNTS_BYTES) if isinstance(counts, int) else counts
        commands.append(Command(pipelines[dispatch.kernel], bound, workgroups, barrier))
    return commands


def _window(whole: Range, start: int, size: int) -> Range:
    if start >= whole.size:
        raise Error("a kernel's binding lies outside its tensor")
    return Range(whole.buffer, whole.offset + start, min(whole.size - start, size))
