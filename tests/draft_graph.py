"""A graph that grows node by node, and knows the right value of everything in it on each of several runs.

A node is kept only if onnxruntime and onnx's reference both accept it and agree, so the graph is valid. Each value
carries a bound on its rounding error. It is zero where every implementation must give the same number, and only such
values may be compared or rounded.
"""

import itertools
import math
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 21
MOST_ELEMENTS, LARGEST = 100_000, 1000
BROADCASTING = {"Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Where"}
STEPWISE = {"DynamicQuantizeLinear", "Floor", "Ceil", "Round", "Sign", "TopK"}
APPROXIMATE = {
    "AveragePool", "Div", "Erf", "Exp", "GRU", "InstanceNormalization", "LayerNormalization", "LogSoftmax", "LSTM",
    "ReduceL2", "ReduceMean", "Sigmoid", "Softmax", "Tanh",
}  # fmt: skip


class Rejected(Exception):
    """The node is invalid, too large, or too sensitive to rounding to be checked."""


@dataclass(eq=False)
class Value:
    name: str
    arrays: list  # One for each run.
    error: float = 0.0

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dims(self):
        """For each axis, its size on each run."""
        return list(zip(*(array.shape for array in self.arrays)))

    @property
    def extent(self):
        return max(extent(array.shape) for array in self.arrays)

    @property
    def scale(self):
        return max(_largest(array) for array in self.arrays)

    @property
    def is_round(self):
        """Whether even float16 holds it exactly."""
        return self.dtype.kind != "f" or (self.scale < 64 and not any((array * 16 % 1).any() for array in self.arrays))


class Draft:
    def __init__(self, rng, runs, precision):
        self.rng, self.runs, self.precision = rng, runs, precision
        self.nodes, self.inputs, self.constants, self.declared = [], [], [], {}
        self.names = (f"v{number}" for number in itertools.count())

    def input(self, arrays, named_dims=True):
        value = Value(next(self.names), arrays)
        shape = [
            d[0] if len(set(d)) == 1 else "_".join(map(str, ["n", *d])) if named_dims else None for d in value.dims
        ]
        self.declared[value] = _declare(value, shape)
        self.inputs.append(value)
        return value

    def constant(self, array, dtype=np.int64):
        self.constants.append(value := Value(next(self.names), [np.asarray(array, dtype)] * self.runs))
        return value

    def add(self, op_type, *inputs, outputs=1, **attributes):
        layer = Layer(self)
        layer.add(op_type, *inputs, outputs=outputs, **attributes)
        results = layer.finish()
        return results[0] if outputs == 1 else results

    def add_nodes(self, nodes, inputs):
        """Return the results that none of the nodes reads."""
        read = {name for node in nodes for name in node.input}
        names = [name for node in nodes for name in node.output if name not in read]
        model = _model(nodes, [_declare(each, [None] * each.rank) for each in inputs], names)
        try:
            with warnings.catch_warnings(action="ignore"):
                results = self._evaluate(model, inputs, names)
        except Exception as reason:
            raise Rejected from reason
        self.nodes += nodes
        return results

    def _evaluate(self, model, inputs, names):
        op_types = {node.op_type for node in model.graph.node}
        session, reference = _session(model), ReferenceEvaluator(model)
        feeds = [{each.name: each.arrays[run] for each in inputs} for run in range(self.runs)]
        if op_types <= BROADCASTING and any(extent(*map(np.shape, feed.values())) > MOST_ELEMENTS for feed in feeds):
            raise Rejected  # Before it is computed, since two values may broadcast to gigabytes.
        # onnxruntime may take all memory over a node that is invalid, such as a reduction that names an axis twice.
        second_opinions = [reference.run(None, feed) for feed in feeds]
        results = [Value(name, list(each)) for name, *each in zip(names, *(session.run(None, f) for f in feeds))]
        if any(each.scale > LARGEST or each.extent > MOST_ELEMENTS for each in results):
            raise Rejected
        inherited = max(each.error for each in inputs)
        if inherited and (op_types & STEPWISE or any(each.dtype.kind != "f" for each in results)):
            raise Rejected
        if inherited or op_types & APPROXIMATE or not all(each.is_round for each in inputs + results):
            self._bound_errors(session, inputs, results)
        for run, opinion in enumerate(second_opinions):
            for result, second in zip(results, opinion, strict=True):
                if mismatch(np.asarray(second), result, run):
                    raise Rejected
        return results

    def _bound_errors(self, session, inputs, results):
        """Shake the inputs by their own errors, and see how far the results move."""
        floats = [each for each in inputs + results if each.dtype.kind == "f"]
        is_half = self.precision == "fp16" or any(each.dtype == np.float16 for each in floats)
        rounding = (5e-4 if is_half else 1e-6) * max([1, *(each.scale for each in floats)])
        spread = max(each.error for each in inputs)
        for run in [*range(self.runs)] * 2:
            feed = {each.name: self._shaken(each.arrays[run], each.error) for each in inputs}
            for result, moved in zip(results, session.run(None, feed)):
                spread = max(spread, _largest(moved.astype(float) - result.arrays[run]))
        for result in results:
            result.error = spread + rounding if result.dtype.kind == "f" else 0
            if result.error > max(result.scale, 1) / 100:
                raise Rejected

    def _shaken(self, array, error):
        return np.asarray(array + error * self.rng.choice([-1, 1], array.shape), array.dtype) if error else array

    def names_read(self):
        return {name for node in self.nodes for name in node.input}

    def model(self, outputs):
        read = self.names_read()
        inputs = [self.declared[each] for each in self.inputs if each.name in read]
        weights = [numpy_helper.from_array(each.arrays[0], each.name) for each in self.constants if each.name in read]
        return _model(self.nodes, inputs, [each.name for each in outputs], weights)

    def feeds(self, run):
        """The model's inputs on that run."""
        read = self.names_read()
        return {each.name: each.arrays[run] for each in self.inputs if each.name in read}


class Layer:
    """Nodes that join a draft together. The values between them are only names, and add nothing to the error bound."""

    def __init__(self, draft):
        self.draft, self.nodes, self.inputs = draft, [], {}

    def add(self, op_type, *sources, outputs=1, **attributes):
        self.inputs |= {each.name: each for each in sources if isinstance(each, Value)}
        sources = [each.name if isinstance(each, Value) else each for each in sources]
        names = [next(self.draft.names) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, sources, names, name=names[0], **attributes))
        return names[0] if outputs == 1 else names

    def finish(self):
        return self.draft.add_nodes(self.nodes, list(self.inputs.values()))


def mismatch(found, value, run):
    """How an array differs from the value's on that run, or None."""
    expected = value.arrays[run]
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype}{list(found.shape)} instead of {expected.dtype}{list(expected.shape)}"
    distance = _largest(found.astype(float) - expected)
    return f"off by {distance:.3g}, where {4 * value.error:.3g} is allowed" if distance > 4 * value.error else None


def extent(*shapes):
    """The elements of their broadcast. An empty axis counts as one, since padding or reducing it makes it so."""
    return math.prod(np.broadcast_shapes(*([max(size, 1) for size in shape] for shape in shapes)))


def _largest(array):
    return float(np.nan_to_num(np.abs(np.asarray(array, float)).max(initial=0), nan=np.inf, posinf=np.inf))


def _declare(value, shape):
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _model(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "random", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


def _session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)
