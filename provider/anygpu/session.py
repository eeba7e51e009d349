"""The session: onnxruntime's interface, on any GPU."""

from __future__ import annotations

import dataclasses
import logging
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.device.discovery import NoDevice, is_automatic, open_device
from anygpu.device.interface import DeviceInfo
from anygpu.device.transfers import Tensor
from anygpu.executable import keys
from anygpu.executable.options import Options
from anygpu.execute.donation import check_donations, give_up, tensors_in
from anygpu.execute.engine import Engine
from anygpu.execute.fallbacks import CpuNode, FallbackWarning
from anygpu.execute.frames import Frame
from anygpu.execute.leftovers import leave_to_collector
from anygpu.execute.model import LoadedModel
from anygpu.execute.pending import PendingErrors
from anygpu.execute.signature import Argument, ModelMetadata, Signature, names_in, uploadable
from anygpu.execute.source import Source
from anygpu_graph.errors import Error
from anygpu_graph.symbolic.known import Known
from anygpu_graph.weights.model_file import ModelFile, ModelSource
from anygpu_graph.weights.skeleton import EMBEDDED

from .opening import open_model, source_of


class InferenceSession:
    """Runs one model. Its kernels come from the disk cache, or are compiled when sizes of a new bucket first arrive."""

    def __init__(
        self,
        model: ModelSource,
        device: str = "auto",
        precision: str = "fp32",
        fallback: bool = True,
        *,
        tune: bool = False,
        keep_fp32: Iterable[str] = (),
        memory_limit: int | None = None,
    ) -> None:
        self._device_name = device
        self._options = Options(precision, fallback, tune, frozenset(names_in(keep_fp32, "keep_fp32")), memory_limit)
        keys.start_code_digest()
        self._file = ModelFile(model)
        self._pending = PendingErrors()
        try:
            self._engine: Engine | None = Engine(open_device(device), memory_limit)
        except NoDevice as problem:
            if not (fallback and is_automatic(device)):
                raise
            from anygpu.compile.cpu_only import CpuOnly

            self._engine, self._on_cpu = None, CpuOnly(self._file)
            self._signature = self._on_cpu.signature
            warnings.warn(f"running on the CPU, because {problem}", FallbackWarning, stacklevel=2)
            return
        if device == "auto" and not (info := self._engine.device.info).is_gpu:
            logging.getLogger("anygpu").warning("anygpu is using a software driver, not a GPU: %s", info.name)
        self._source = self._adapted(source_of(self._file))
        self._model = open_model(self._source, self._engine, self._options)
        self._signature = Signature(self._model.module.interface)
        self._overriding = {frozenset[str](): (self._model, self._signature)}
        self._opening = threading.Lock()

    def _adapted(self, source: Source) -> Source:
        """A subclass may change the model before it is compiled, if it changes the digest too."""
        return source

    @property
    def device(self) -> DeviceInfo | None:
        """The device in use, or None if there is none and the model runs on the CPU."""
        return self._engine.device.info if self._engine else None

    @property
    def cpu_nodes(self) -> list[CpuNode]:
        if self._engine is None:
            return list(self._on_cpu.cpu_nodes)
        found = [model.loader.fallbacks.cpu_nodes for model, _ in list(self._overriding.values())]
        return found[0] + list(dict.fromkeys(node for nodes in found[1:] for node in nodes if node not in found[0]))

    def get_inputs(self) -> list[Argument]:
        return [each.argument for each in self._signature.inputs.values()]

    def get_outputs(self) -> list[Argument]:
        return list(self._signature.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._signature.metadata

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the named outputs, or all of them, as arrays that belong to the caller."""
        if self._engine is None:
            return self._on_cpu.run(output_names, input_feed)
        model, frame, wanted = self._start(output_names, input_feed)
        model.main.run(frame, wanted)
        frame.check()
        results: list[Any] = []
        for value in wanted:
            result = frame.on_host(value)
            is_shared = value not in frame.copies or any(result is other for other in results)
            results.append(np.array(result, order="C") if is_shared and isinstance(result, np.ndarray) else result)
        return results

    def run_on_device(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], *, donate: Iterable[str] = ()
    ) -> list[Tensor]:
        """Like `run`, but the outputs stay on the device, and it may return before they are ready.

        The run may reuse the memory of the tensors that `donate` names. Using those afterwards is an error.
        """
        return self._run_on_device(output_names, input_feed, donate)

    def _run_on_device(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], donate: Iterable[str], prefetch: int = 0
    ) -> list[Tensor]:
        """The first `prefetch` outputs set off for the host with the run, so their `numpy` costs no second submit."""
        model, frame, wanted = self._start(output_names, feeds)
        donated = []
        if donate:
            ports = dict(zip([port.name for port in model.module.interface.inputs], model.main.inputs))
            values = check_donations(names_in(donate, "donate"), ports, frame.values)
            donated = [frame.values[value] for value in values]
            frame.donated = tuple(value for value in values if value not in model.passed_through)
        may_alias = model.has_steps or model.passed_through
        given = list(tensors_in(frame.values.values())) if may_alias else ()
        model.main.run(frame, wanted[:prefetch])
        # Those that were updated in place have given up their memory.
        taken = {each._allocation for each in given if type(each) is Tensor}
        if frame.deferred_errors:
            self._pending.watch(frame.deferred_errors)
        results: list[Any] = []
        for value in wanted:
            result = frame.values.get(value)
            is_own = type(result) is Tensor and not may_alias
            results.append(result if is_own else self._handed_over(frame[value], taken))
        for tensor in donated:
            give_up(tensor)
        return results

    def _handed_over(self, result: Any, taken: set[Any]) -> Any:
        """An output in device memory of its own, so that it can be donated.

        The graph may hand on the memory of an input, or of another output. `taken` gathers those.
        """
        if type(result) is Tensor:
            if result._allocation in taken:
                return self.upload(result.numpy())
            taken.add(result._allocation)
            return result
        if isinstance(result, list):
            return [self._handed_over(item, taken) for item in result]
        return self.upload(result.array if isinstance(result, Known) else result)

    def upload(self, array: np.ndarray) -> Tensor:
        engine = self._on_device()
        return engine.within_budget(engine.memory.upload, uploadable(array))

    def synchronize(self) -> None:
        """Wait for every run so far, and raise the first fault that one of them met."""
        if self._engine:
            self._pending.wait(self._engine.device)

    def _prepare(self, feeds: Mapping[str, Any]) -> bool:
        """Load the first plan for such inputs, and run nothing. Return whether a run would need no other."""
        model, frame, _ = self._start(None, feeds)
        return model.main.prepare(frame)

    def _on_device(self) -> Engine:
        return self._engine or Engine(open_device(self._device_name))

    def _start(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> tuple[LoadedModel, Frame, Sequence[int]]:
        memory = self._on_device().memory
        overridden = self._signature.overridden_by(feeds)
        model, signature = self._overriding.get(overridden) or self._override(overridden)
        frame = model.frame([each.check(feeds.get(name), memory) for name, each in signature.inputs.items()])
        outputs = model.main.outputs
        if output_names is None:
            return model, frame, outputs
        return model, frame, [outputs[n] for n in self._signature.positions_of(output_names)]

    def _override(self, names: frozenset[str]) -> tuple[LoadedModel, Signature]:
        """A default is a constant, so feeding it makes another module. The two share their weights."""
        engine = self._on_device()
        engine.device.check()
        with self._opening:
            if names not in self._overriding:
                model = open_model(dataclasses.replace(self._source, overridden=names), engine, self._options)
                self._overriding[names] = model, Signature(model.module.interface)
        return self._overriding[names]

    def __del__(self) -> None:
        engine, models = vars(self).get("_engine"), vars(self).get("_overriding", {})
        if engine and sys is not None and not sys.is_finalizing():
            has_compiled = any(model.loader.compiler for model, _ in models.values())
            held = sum(extent.size for extent in self._file.buffers.extents) if has_compiled else 0
            engine.release()
            del engine, models
            vars(self).clear()
            leave_to_collector(held)

    def __reduce__(self) -> tuple[Any, ...]:
        """A session pickles as its model, or that file's path and digest, and its options."""
        file, options = self._file, vars(self._options)
        if file.path is None:
            return _unpickle, (file.oversized or file.data.tobytes(), self._device_name, options)
        return _unpickle, (str(file.path), self._device_name, options, _digest_with_external_data(file))


def _digest_with_external_data(file: ModelFile) -> str:
    names = sorted(extent.buffer for extent in file.buffers.extents if extent.buffer != EMBEDDED)
    return " ".join(keys.digest_of(file.buffers[name]) for name in [EMBEDDED, *names])


def _unpickle(model: ModelSource, device: str, options: dict[str, Any], digest: str | None = None) -> InferenceSession:
    """Pickles name this function, so it stays here. Those of the first release have no digest."""
    session = InferenceSession(model, device, **options)
    if digest and digest != _digest_with_external_data(session._file):
        raise Error(f"{model!r} has changed since the pickled session was made from it")
    return session
