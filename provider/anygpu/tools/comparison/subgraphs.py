"""Extracting small models from a large one."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir.passes import common

from anygpu.compile.fallback import NEWEST_IR_VERSION
from anygpu_graph.errors import Error
from anygpu_graph.nodes import all_nodes, name_of, values_read
from anygpu_graph.passes.precision import node_names

from .references import Values


@dataclass(frozen=True)
class Subgraph:
    model: onnx.ModelProto
    feeds: Values
    names: frozenset[str]  # Of its nodes, with those in their subgraphs and in functions.

    def save(self, folder: str | os.PathLike[str], expected: Values) -> None:
        """Write model.onnx and test_data_set_0/, as ONNX lays out its own tests."""
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        for output in model.graph.output:
            output.CopyFrom(_declaration(output.name, expected[output.name], None))
        files = {"model.onnx": model}
        for kind, values in (("input", self.feeds), ("output", expected)):
            for number, (name, value) in enumerate(values.items()):
                write: Any = numpy_helper.from_list if isinstance(value, list) else numpy_helper.from_array
                files[f"test_data_set_0/{kind}_{number}.pb"] = write(value, name)
        try:
            check_vacant(folder)
            Path(folder, "test_data_set_0").mkdir(parents=True)
            for name, proto in files.items():
                Path(folder, name).write_bytes(proto.SerializeToString())
        except OSError as error:
            raise Error(f"cannot write to {os.fspath(folder)!r}: {error.strerror}") from None


def check_vacant(folder: str | os.PathLike[str]) -> None:
    """A subgraph is called model.onnx, as the user's own model may well be."""
    if os.path.isfile(folder) or any(Path(folder, name).exists() for name in ("model.onnx", "test_data_set_0")):
        raise Error(f"{os.fspath(folder)!r} is a file or already holds a model: name a new folder")


def outputs_of(nodes: Iterable[ir.Node]) -> list[str]:
    return [value.name for node in nodes for value in node.outputs if value.name]


class Extractor:
    def __init__(self, model: ir.Model, fed: Iterable[str]) -> None:
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        self.model, self._fed = model, set(fed)
        self.position = {node: number for number, node in enumerate(model.graph)}
        self._varying = set(self._fed)
        for node in all_nodes(model.graph):
            node.name = name_of(node)
        for node in model.graph:
            if any(value.name in self._varying for value in values_read(node)):
                self._varying.update(outputs_of([node]))
        self._is_static = all(v.shape is not None and v.shape.is_static() for v in model.graph.inputs)
        self._serialized = functools.cache(ir.serde.serialize_node)

    def ancestors(self, last: Iterable[ir.Node | None]) -> list[ir.Node]:
        """These nodes and all that they depend on, in order."""
        found: set[ir.Node] = set()
        pending = list(last)
        while pending:
            if (node := pending.pop()) is not None and node not in found:
                found.add(node)
                pending += [value.producer() for value in values_read(node)]
        return sorted(found, key=self.position.__getitem__)

    def extract(self, nodes: Sequence[ir.Node], outputs: Iterable[str], values: Mapping[str, Any]) -> Subgraph:
        """A model of these nodes. What they read from others comes from `values`, and constants stay constant."""
        graph = onnx.GraphProto(name="subgraph", node=map(self._serialized, nodes))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        made, feeds = set(outputs_of(nodes)), {}
        for value in dict.fromkeys(value for node in nodes for value in values_read(node) if value.name not in made):
            name = str(value.name)
            given = values.get(name) if value.const_value is None or name in self._fed else value.const_value.numpy()
            if name not in self._varying and isinstance(given, (np.ndarray, np.generic)):
                graph.initializer.append(numpy_helper.from_array(np.asarray(given), name))
                continue
            feeds[name] = np.asarray(given) if isinstance(given, np.generic) else given
            graph.input.append(_declaration(name, feeds[name], value, self._is_static))
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.model.opset_imports.items()]
        functions = list(map(ir.serde.serialize_function, self.model.functions.values()))
        model = helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=NEWEST_IR_VERSION)
        return Subgraph(model, feeds, node_names(nodes, self.model))


def _declaration(name: str, given: Any, value: ir.Value | None, is_static: bool = True) -> onnx.ValueInfoProto:
    """Sizes that change in the whole model change in the subgraph too, so that it gets the same kernels."""
    if value is not None and value.type is not None and not isinstance(value.type, ir.TensorType):
        return ir.serde.serialize_value(value)
    if isinstance(given, list):
        element = helper.np_dtype_to_tensor_dtype(given[0].dtype) if given else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    array = np.asarray(given)
    shape: list[Any] = list(array.shape)
    if not is_static and value is not None and value.shape is not None and len(value.shape) == array.ndim:
        shape = [size if isinstance(declared, int) else declared.value for size, declared in zip(shape, value.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
