"""The session: onnxruntime's interface, on any GPU."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from anygpu.compile.fallback import blamed_on_onnxruntime, cpu_session
from anygpu.compile.partitioner import CpuNode, FallbackWarning, Partitioner, should_expand, unsupported_reason
from anygpu.device.discovery import NoDevice, open_device
from anygpu.device.interface import DeviceInfo
from anygpu.device.transfers import DeferredError, Tensor
from anygpu.execute.engine import Engine, Options
from anygpu.execute.frames import Frame
from anygpu.execute.leftovers import leave_to_collector
from anygpu.execute.program import Program
from anygpu.execute.signature import Argument, Input, Signature, check_count, names_in, native
from anygpu_graph.errors import Error, reported_as
from anygpu_graph.importing.loading import ModelSource, load
from anygpu_graph.importing.validation import check_node
from anygpu_graph.importing.weights import weight_bytes
from anygpu_graph.nodes import name_of, opset_of
from anygpu_graph.passes.simplify import simplify
from anygpu_graph.weights.model_file import ModelFile
from anygpu_kernels.tensor.constants import scalar_type

NO_NUMBERS = "only an array of numbers can be uploaded"


def build_program(model: ir.Model, engine: Engine) -> Program:
    """Simplify a model in place, and decide where each of its nodes runs."""
    capabilities = engine.device.capabilities
    with reported_as(lambda: "the model is malformed"):
        simplify(
            model,
            lambda node: should_expand(node, capabilities),
            lambda node: bool(unsupported_reason(node, capabilities)),
        )
        for node in model.graph.all_nodes():  # Again, now that functions are written out and types are known.
            check_node(node, opset_of(node))
        partitioner = Partitioner(model.graph, capabilities, engine.options)
        return Program(model.graph, dict(model.opset_imports), engine, partitioner)


class InferenceSession:
    """Runs one model. Kernels are compiled on the first run, and again only for sizes of a new class."""

    def __init__(
        self,
        model: ModelSource,
        device: str = "auto",
        precision: str = "fp32",
        fallback: bool = True,
        *,
        tune: bool = False,
        keep_fp32: Iterable[str] = (),
    ) -> None:
        self._device_name = device
        self._options = Options(precision, fallback, tune, frozenset(names_in(keep_fp32, "keep_fp32")))
        loaded = load(file := ModelFile(model))
        self._signature = Signature(loaded.graph)
        self._source = _Source(model, bool(self._signature.defaults))
        self._weight_bytes = weight_bytes(loaded)
        self._overriding: dict[frozenset[str], tuple[Program, dict[str, Input]]] = {}
        self._unchecked: dict[DeferredError, None] = {}  # Oldest first.
        try:
            self._engine: Engine | None = Engine(open_device(device), self._options, file.buffers)
        except NoDevice as problem:
            if not fallback or device != "auto" or os.environ.get("ANYGPU_DEVICE", "auto") not in ("", "auto"):
                raise
            warnings.warn(f"running on the CPU, because {problem}", FallbackWarning, stacklevel=2)
            self._engine, self._graph = None, loaded.graph
            with blamed_on_onnxruntime("load the model"):
                self._on_cpu = cpu_session(model)
            return
        if device == "auto" and not self._engine.device.info.is_gpu:
            logging.getLogger("anygpu").warning(
                "anygpu is using a software driver, not a GPU: %s", self._engine.device.info.name
            )
        self._program = self._prepare(loaded, frozenset())[0]

    def _prepare(self, model: ir.Model, overridden: frozenset[str]) -> tuple[Program, dict[str, Input]]:
        """An input with a default is a constant, until a run feeds it."""
        assert self._engine
        for value in list(model.graph.inputs):
            if value.name in overridden:
                del model.graph.initializers[value.name]
                value.const_value = None
            elif value.const_value is not None:
                model.graph.inputs.remove(value)
        inputs = {str(value.name): Input(value) for value in model.graph.inputs}
        prepared = self._overriding[overridden] = build_program(model, self._engine), inputs
        return prepared

    @property
    def device(self) -> DeviceInfo | None:
        """The device in use, or None if there is none and the model runs on the CPU."""
        return self._engine.device.info if self._engine else None

    @property
    def cpu_nodes(self) -> list[CpuNode]:
        if self._engine is None:
            return [CpuNode(name_of(node), node.op_type, "there is no device") for node in self._graph]
        return self._program.partitioner.cpu_nodes

    def get_inputs(self) -> list[Argument]:
        return [each.argument for each in self._signature.inputs.values()]

    def get_outputs(self) -> list[Argument]:
        return list(self._signature.outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the named outputs, or all of them, as arrays that belong to the caller."""
        if self._engine is None:
            return self._run_on_cpu(output_names, input_feed)
        program, frame, wanted = self._start(output_names, input_feed)
        program.run(frame, wanted)
        frame.check()
        results: list[Any] = []
        for value in wanted:
            result = frame.on_host(value)
            is_shared = value not in frame.copies or any(result is other for other in results)
            results.append(np.array(result, order="C") if is_shared and isinstance(result, np.ndarray) else result)
        return results

    def run_on_device(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Tensor]:
        """Like `run`, but the outputs stay on the device, and it may return before they are ready."""
        program, frame, wanted = self._start(output_names, input_feed)
        program.run(frame)
        if frame.deferred_errors:
            with program.engine.lock:
                self._watch(frame.deferred_errors)
        return [each if type(each := frame[value]) is Tensor else self.upload(frame.on_host(value)) for value in wanted]

    def _watch(self, deferred_errors: list[DeferredError]) -> None:
        """Keep what `synchronize` needs: the runs under way, or else the first that failed."""
        unchecked = self._unchecked
        while unchecked and not next(iter(unchecked)).may_have_failed():
            del unchecked[next(iter(unchecked))]
        if not (unchecked and next(iter(unchecked)).has_failed):
            unchecked |= dict.fromkeys(deferred_errors)

    def upload(self, array: np.ndarray) -> Tensor:
        with reported_as(lambda: NO_NUMBERS):
            given, array = array, np.asarray(array)
        if array.dtype.kind in "OSUT":
            raise Error(f"{NO_NUMBERS}, not this {type(given).__name__}")
        check_count("the array", array.shape)
        dtype = scalar_type(native(array.dtype)).numpy
        return self._on_device().memory.upload(array.astype(dtype, copy=False))

    def synchronize(self) -> None:
        """Wait for every run so far, and raise the first fault that one of them met."""
        if self._engine:
            self._engine.device.check()
            with self._engine.lock:
                deferred_errors = list(self._unchecked)
            self._engine.device.wait()
            fault = next(filter(None, map(DeferredError.fault, deferred_errors)), None)
            with self._engine.lock:  # Only now, so that Ctrl-C during the wait loses no fault.
                for deferred in deferred_errors:
                    self._unchecked.pop(deferred, None)
            if fault:
                raise Error(fault)

    def _on_device(self) -> Engine:
        return self._engine or Engine(open_device(self._device_name), self._options)

    def _start(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> tuple[Program, Frame, list[ir.Value]]:
        memory = self._on_device().memory
        overridden = self._signature.overridden_by(feeds)
        program, inputs = self._overriding.get(overridden) or self._prepare(self._source.load_again(), overridden)
        frame = Frame({each.value: each.check(feeds.get(name), memory) for name, each in inputs.items()})
        outputs = program.graph.outputs
        if output_names is None:
            return program, frame, list(outputs)
        return program, frame, [outputs[n] for n in self._signature.positions_of(output_names)]

    def _run_on_cpu(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        signature, inputs = self._signature, self._signature.inputs
        signature.overridden_by(feeds)
        names = [signature.outputs[n].name for n in signature.positions_of(output_names)]
        checked = {name: inputs[name].check(x, None) if name in inputs else x for name, x in feeds.items()}
        with blamed_on_onnxruntime("run the model"):
            return self._on_cpu.run(names, checked)

    def __del__(self) -> None:
        engine, weight = vars(self).get("_engine"), vars(self).get("_weight_bytes", 0)
        if engine and sys is not None and not sys.is_finalizing():
            engine.release()
            del engine
            vars(self).clear()
            leave_to_collector(weight)

    def __reduce__(self) -> tuple[Any, ...]:
        """A session pickles as its model and options, and opens its device again where it is unpickled."""
        return _unpickle, (self._source.model, self._device_name, vars(self._options))


def _unpickle(model: ModelSource, device: str, options: dict[str, Any]) -> InferenceSession:
    return InferenceSession(model, device, **options)


class _Source:
    """Where a session's model came from. It is read again to override a default, and must then be the same model."""

    def __init__(self, model: ModelSource, has_defaults: bool) -> None:
        if isinstance(model, (str, os.PathLike)):
            model = Path(model).absolute()
        elif has_defaults and isinstance(model, onnx.ModelProto):
            model = copy.deepcopy(model)
        self.model = model
        self._stamp = self._stamp_now()

    def _stamp_now(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            if isinstance(self.model, Path):
                return (status := self.model.stat()).st_size, status.st_mtime_ns
        return None

    def load_again(self) -> ir.Model:
        if self._stamp_now() != self._stamp:
            raise Error(f"{str(self.model)!r} has changed since the session was made, so no default can be overridden")
        return load(self.model)
