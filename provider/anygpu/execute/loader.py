"""Where a model's module and plans come from: the disk cache if they are there, and otherwise the compiler."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from anygpu.executable import store
from anygpu.executable.executable import Deferral, Executable, Guards
from anygpu.executable.module import Module
from anygpu.executable.options import Options
from anygpu_graph.errors import Error, TooLarge
from anygpu_graph.weights.buffers import Buffers

from .budget import OverBudget
from .engine import Engine
from .fallbacks import Fallbacks
from .frames import Frame
from .plan import Plan
from .sanitizer import SanitizedPlan
from .variants import Variant, arguments_of


class HostRunner(Protocol):
    """Work that the host does, or steers."""

    def run(self, frame: Frame) -> None: ...


class Compiler(Protocol):
    """All that the runtime asks of the compiler. It is made, and so imported, only when it is needed."""

    module: Module

    def compile(self, graph: int, position: int, frame: Frame) -> tuple[Guards, Executable | Deferral]:
        """The segment that starts here, for inputs like the frame's."""

    def cpu_step(self, graph: int, position: int, count: int) -> HostRunner:
        """These nodes, on onnxruntime's CPU provider."""


class Loader:
    def __init__(
        self, engine: Engine, options: Options, key: str | None, buffers: Buffers, new_compiler: Callable[[], Compiler]
    ) -> None:
        self.engine, self.options, self.buffers = engine, options, buffers
        self._store = store.Store(key, buffers, engine.device.alignment)
        self._new_compiler = new_compiler
        self.compiler: Compiler | None = None
        self._compiling = threading.RLock()
        self._plans: weakref.WeakValueDictionary[str, Plan] = weakref.WeakValueDictionary()
        self.plans_loaded = 0
        module = self._store.read_module()
        if module is None:
            self.compiler = new_compiler()
            self._store.write_module(module := self.compiler.module)
        self.module = module
        self.fallbacks = Fallbacks(module.fallbacks, options.fallback)

    def variant(self, graph: int, position: int, frame: Frame) -> Variant:
        """One whose guards hold for the frame. No lock that a run takes is held meanwhile."""
        if variant := self._stored(graph, position, frame):
            return variant
        with self._compiling:
            return self._stored(graph, position, frame) or self._compiled(graph, position, frame)

    def cpu_step(self, graph: int, position: int, count: int) -> HostRunner:
        with self._compiling:
            return self._compiler().cpu_step(graph, position, count)

    def _stored(self, graph: int, position: int, frame: Frame) -> Variant | None:
        for each in self._store.read_variants(graph, position):
            arguments = arguments_of(each.guards, frame, 0, 0)
            if arguments is None or not self._store.holds(each.dependencies):
                continue
            if isinstance(each.target, Deferral):
                return Variant(each.guards, each.target)
            if plan := self._plans.get(each.target) or self._read_plan(each.target, graph, position):
                try:
                    if plan.sizes(arguments):
                        return self._loaded(each.guards, plan, each.target)
                except (OverBudget, TooLarge):
                    raise
                except (Error, TypeError, ValueError, OverflowError):  # Compiling again shows if the entry is to blame.
                    continue
        return None

    def _read_plan(self, key: str, graph: int, position: int) -> Plan | None:
        executable = self._store.read_executable(key)
        if executable is None or not position < executable.end <= self.module.graphs[graph].length:
            return None
        return new_plan(self.engine, executable, self.buffers)

    def _compiled(self, graph: int, position: int, frame: Frame) -> Variant:
        guards, target = self._compiler().compile(graph, position, frame)
        if isinstance(target, Deferral):
            if target.error is None:  # An error's message is of these very inputs.
                self._store.write_variant(graph, position, guards, target)
            return Variant(guards, target)
        key = self._store.write_executable(target)
        plan = self._plans.get(key) or new_plan(self.engine, target, self.buffers)
        plan.sizes(arguments_of(guards, frame, 0, 0) or ())  # What is too large is refused before anything is uploaded.
        variant = self._loaded(guards, plan, key)
        self._store.write_variant(graph, position, guards, key)
        return variant

    def _loaded(self, guards: Guards, plan: Plan, key: str) -> Variant:
        if key not in self._plans:
            plan.load()
            self._plans[key] = plan
            self.plans_loaded += 1
        return Variant(guards, plan)

    def _compiler(self) -> Compiler:
        if self.compiler is None:
            compiler = self._new_compiler()
            if compiler.module != self.module:
                self._store.write_module(compiler.module)
                raise Error("the cache held a foreign entry for this model, and is now mended: make a new session")
            self.compiler = compiler
        return self.compiler


def new_plan(engine: Engine, executable: Executable, buffers: Buffers) -> Plan:
    return (Plan if engine.memory_check in ("", "0") else SanitizedPlan)(engine, executable, buffers)
