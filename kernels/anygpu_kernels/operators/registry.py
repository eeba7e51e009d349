"""The table of operators.

An operator is a function. Its positional parameters are the node's inputs, None where one is left
out, and its keyword-only parameters are the attributes. One that the node leaves out gets the default
of the node's opset, or if there is none, the function's. Two more keywords are supplied on request:
`opset`, and `outputs`, which says for each output whether the node has it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.nodes import attributes_of, defaults_of, opset_of, subgraphs_of
from anygpu_graph.passes.trimming import trim_outputs
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.limits import refuse_if_too_large
from anygpu_shaders.language import F64, SCALARS, Capabilities

Function = TypeVar("Function", bound=Callable[..., Any])
Trims = Callable[[ir.Node], Sequence[int | None]]


@dataclass(frozen=True)
class Operator:
    """An entry in the table: an operator's function, and what `operator` was told of it."""

    function: Callable[..., Any]
    signature: inspect.Signature
    unsupported: Callable[[ir.Node], str | None] | None
    trims: Trims | None
    _valid_calls: set[tuple[int, tuple[str, ...]]] = field(default_factory=set)

    def check_call(self, inputs: int, keywords: tuple[str, ...]) -> None:
        """Raise an Error unless the function takes that many inputs, and these keywords."""
        if (inputs, keywords) not in self._valid_calls:
            try:
                self.signature.bind(*range(inputs), **dict.fromkeys(keywords))
            except TypeError as error:
                raise Error(f"its inputs or attributes are wrong: {error}") from None
            self._valid_calls.add((inputs, keywords))


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(
    *op_types: str,
    domain: str = "",
    unsupported: Callable[[ir.Node], str | None] | None = None,
    trims: Trims | None = None,
) -> Callable[[Function], Function]:
    """Register a function that returns a tensor, or a sequence of them.

    `unsupported` gives the reason, if any, why a node must fall back. An operator whose output size depends on data
    gives that axis of each output through `trims`, and returns the largest possible outputs, then the true size.
    """

    def register(function: Function) -> Function:
        for op_type in op_types:
            OPERATORS[domain, op_type] = Operator(function, inspect.signature(function), unsupported, trims)
        return function

    return register


def unsupported_type(node: ir.Node, capabilities: Capabilities, takes_sequences: bool = False) -> str | None:
    """Why the device cannot take the type of one of the node's inputs or outputs, or None."""
    for value in (*node.inputs, *node.outputs):
        if value is None or value.type is None:
            continue
        type = value.type.elem_type if takes_sequences and isinstance(value.type, ir.SequenceType) else value.type
        if not isinstance(type, ir.TensorType):
            return "it has no kernel for maps, optionals or such sequences"
        dtype = type.dtype
        if dtype != ir.DataType.UNDEFINED and (dtype == ir.DataType.STRING or dtype.numpy() not in SCALARS):
            return f"tensors of type {dtype.name.lower()} have no kernels"
        if dtype == ir.DataType.DOUBLE and not capabilities.float64:
            return f"the device has no {F64}"
    return None


def unsupported_reason(node: ir.Node, capabilities: Capabilities) -> str | None:
    """Why the node cannot run on the device, or None if it can."""
    found = OPERATORS.get((node.domain, node.op_type))
    if found is None:
        return "this operator has no kernel"
    for name in node.attributes:
        parameter = found.signature.parameters.get(name)
        if parameter is None or parameter.kind is not parameter.KEYWORD_ONLY:
            return f"the attribute {name!r} is not supported"
    return unsupported_type(node, capabilities) or (found.unsupported(node) if found.unsupported else None)


def apply(node: ir.Node, inputs: Sequence[LazyTensor | None]) -> Sequence[LazyTensor | None]:
    """The node's results, as its operator computes them from these inputs."""
    found = OPERATORS[node.domain, node.op_type]
    supplied = {**defaults_of(node), "opset": opset_of(node), "outputs": [bool(value.name) for value in node.outputs]}
    parameters = found.signature.parameters
    keywords = {name: value for name, value in supplied.items() if name in parameters}
    keywords |= attributes_of(node)
    inputs = list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    found.check_call(len(inputs), tuple(keywords))
    results = found.function(*inputs, **keywords)
    results = [results] if isinstance(results, LazyTensor) else results
    for result in filter(None, results):
        refuse_if_too_large(result)
    return results


def insert_trims(graph: ir.Graph, falls_back: Callable[[ir.Node], bool]) -> None:
    """Follow each node whose output sizes depend on data by nodes that cut its outputs to size."""

    def axes_of(node: ir.Node) -> Sequence[int | None]:
        found = OPERATORS.get((node.domain, node.op_type))
        return found.trims(node) if found and found.trims and not falls_back(node) else ()

    for node in graph:
        for subgraph in () if falls_back(node) else subgraphs_of(node):  # A branch may be traced in line.
            insert_trims(subgraph, falls_back)
    trim_outputs(graph, axes_of)
