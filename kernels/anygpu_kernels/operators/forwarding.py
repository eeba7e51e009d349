"""Defining an operator in terms of another, without repeating the other's attributes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import move_axis

from .images import spatial_sizes
from .registry import Function


def with_attributes_of(base: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function's `**attributes` are those of `base`, so that the registry refuses any others."""

    def declare(function: Function) -> Function:
        signature = inspect.signature(function)
        own = {name: each for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}
        inherited = [
            each
            for name, each in inspect.signature(base).parameters.items()
            if each.kind is each.KEYWORD_ONLY and name not in own
        ]
        function.__signature__ = signature.replace(parameters=[*own.values(), *inherited])  # type: ignore[attr-defined]
        return function

    return declare


def as_channels_first(x: LazyTensor) -> LazyTensor:
    """A view of (N, ..., C) as (N, C, ...). Layouts are only strides, so nothing is copied."""
    spatial_sizes(x)
    return move_axis(x, -1, 1)


def as_channels_last(x: LazyTensor) -> LazyTensor:
    return move_axis(x, 1, -1)


def in_either_layout(base: Callable[..., LazyTensor]) -> Callable[..., LazyTensor]:
    """An operator on an image, with the attribute `channels_last` added."""

    @functools.wraps(base)
    def apply(x: LazyTensor, *inputs: LazyTensor | None, channels_last: int = 0, **attributes: Any) -> LazyTensor:
        if channels_last:
            return as_channels_last(base(as_channels_first(x), *inputs, **attributes))
        return base(x, *inputs, **attributes)

    signature = inspect.signature(base)
    added = inspect.Parameter("channels_last", inspect.Parameter.KEYWORD_ONLY, default=0)
    apply.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])  # type: ignore[attr-defined]
    return apply
