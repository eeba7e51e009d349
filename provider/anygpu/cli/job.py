"""What the commands share: the model, its inputs, the session's options, and the way they print."""

from __future__ import annotations

import functools
import json
import math
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import onnx_ir as ir
from rich.console import Console, Group, RenderableType
from typer import Argument, Option

from anygpu.compile.interface import port_of
from anygpu.device.discovery import NoDevice
from anygpu.execute.signature import Input
from anygpu.plugin.session import PluginSession
from anygpu.session import InferenceSession
from anygpu.tools.text import plain, printable, shape_text, some
from anygpu_graph.errors import Error
from anygpu_graph.importing.loading import ModelSource, load, read_skeleton
from anygpu_graph.weights.model_file import ModelFile
from anygpu_models import BUILT_IN

from . import files, generating

Many = list[str] | None
Plugin = Annotated[bool, Option("--plugin", help="Run the model in onnxruntime, on our plugin.")]


@dataclass
class Job:
    """Its fields are the command line's arguments."""

    model: Annotated[str, Argument(help=f"An .onnx file, or a built-in model: {', '.join(BUILT_IN)}.")]
    device: Annotated[str, Option(metavar="ID", help="auto, gpu, vulkan, opencl, or an id such as vulkan:1.")] = "auto"
    precision: Annotated[Literal["fp32", "fp16"], Option(help="fp16: half storage and products, sums in fp32.")] = (
        "fp32"
    )
    no_fallback: Annotated[bool, Option("--no-fallback", help="Fail if a node would run on the CPU.")] = False
    inputs: Annotated[Path | None, Option(metavar="FILE.npz", help="The inputs, or a folder of ONNX test data.")] = None
    input: Annotated[Many, Option(metavar="NAME=FILE.npy", help="One input; also NAME=16000 or NAME=[1,2].")] = None
    dim: Annotated[Many, Option(metavar="NAME=N", help="A dynamic size, for the inputs that are not given.")] = None
    tune: Annotated[bool, Option("--tune", help="Time several variants of each kernel, and keep the best.")] = False
    keep_fp32: Annotated[Many, Option(metavar="NODE", help="With fp16, keep this node in float32.")] = None
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False

    def __post_init__(self) -> None:
        self._built_in = None if Path(self.model).is_file() else BUILT_IN.get(self.model)
        if not self._built_in and self.model.isidentifier() and not Path(self.model).exists():
            raise Error(f"there is no file {self.model!r}, and the built-in models are: {', '.join(BUILT_IN)}")
        self.source: ModelSource = self._built_in.build() if self._built_in else self.model
        self.generated: list[str] = []
        self._notice = ""

    @property
    def options(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in ("device", "precision", "tune")}
        return shared | {"fallback": not self.no_fallback, "keep_fp32": self.keep_fp32 or ()}

    def session(self) -> InferenceSession:
        return InferenceSession(self.source, **self.options)

    def plugin_session(self) -> PluginSession:
        return PluginSession(self.source, **self.options)

    @functools.cached_property
    def _given_singly(self) -> dict[str, str]:
        names = [each.name for each in read_skeleton(ModelFile(self.source)).graph.input] if self.input else []
        return _pairs(self.input, "--input NAME=FILE.npy", names)

    def will_write(self, *paths: Path | None) -> None:
        read = [self.model, self.inputs, *self._given_singly.values()]
        for path in paths:
            files.check_writable(path, [Path(each) for each in read if each])

    @functools.cached_property
    def _declared(self) -> dict[str, ir.Value]:
        return {str(value.name): value for value in load(self.source).graph.inputs}

    @functools.cached_property
    def needed(self) -> list[ir.Value]:
        """The inputs that have no default."""
        return [value for value in self._declared.values() if value.const_value is None]

    @functools.cached_property
    def given(self) -> dict[str, Any]:
        """The inputs from --inputs and --input."""
        given = files.read_inputs(self.inputs, self.needed) if self.inputs else {}
        given |= {name: files.read_input(text) for name, text in self._given_singly.items()}
        for name, each in given.items():
            if name not in self._declared:
                inputs = some([repr(value.name) for value in self.needed], 20)
                raise Error(f"the model has no input {name!r}; its inputs are {inputs}")
            given[name] = Input(port_of(self._declared[name])).check(each, None)
        return given

    @property
    def dimensions(self) -> dict[str, str]:
        """What --dim says of each size."""
        return _pairs(self.dim, "--dim NAME=N", [str(s) for v in self.needed for s in generating.dimensions_of(v)])

    def sizes_for(self, wanted: dict[str, int]) -> dict[str, int]:
        return generating.choose_sizes(self.needed, self.given, wanted, getattr(self._built_in, "SIZES", {}))

    def feeds_for(self, wanted: dict[str, int]) -> dict[str, Any]:
        """The given inputs, and made-up ones of these sizes."""
        sampler = getattr(self._built_in, "sample", None)
        return self.given | generating.generate(self.needed, self.given, self.sizes_for(wanted), sampler)

    @functools.cached_property
    def feeds(self) -> dict[str, Any]:
        given, wanted = self.given, self.dimensions
        if bad := [name for name, text in wanted.items() if not text.isdecimal()]:
            raise Error(f"--dim {bad[0]} must be a whole number, not {wanted[bad[0]]!r}")
        numbers = {name: int(text) for name, text in wanted.items()}
        needed, sizes = self.needed, self.sizes_for(numbers)
        made = {name: array for name, array in self.feeds_for(numbers).items() if name not in given}
        self.generated = list(made)
        labels = {s: None for v in needed if v.name in made for s in generating.dimensions_of(v) if isinstance(s, str)}
        shapes = some([f"{name} {shape_text(array.shape)}" for name, array in made.items()], 4)
        dims = f" (--dim {some([f'{label}={sizes[label]}' for label in labels])})" if labels else ""
        self._notice = f"Inputs not given are seeded random values: {shapes}{dims}." if made else ""
        return given | made

    @contextmanager
    def running(self) -> Iterator[dict[str, Any]]:
        """Yield the inputs. If the model then fails, made-up ones may be why."""
        feeds = self.feeds
        try:
            yield feeds
        except Error as error:
            if not self.generated or self._built_in or isinstance(error, NoDevice):
                raise
            with warnings.catch_warnings(action="ignore"):
                self.session()  # Raises if the fault is in the model or the options instead.
            advice = f"give {some(list(map(repr, self.generated)))} with --inputs or --input, or set sizes with --dim"
            raise Error(f"{error} (if the made-up inputs are the cause, {advice})") from None

    def show(self, data: dict[str, Any], *parts: RenderableType) -> None:
        if self._notice:
            print(printable(self._notice), file=sys.stderr if self.as_json else sys.stdout)
        show(self.as_json, {"model": self.model, "generated_inputs": self.generated, **data}, *parts)


def _pairs(texts: Many, form: str, names: Collection[str]) -> dict[str, str]:
    """Either side may hold "=" itself, so the longest of the names that fits is taken."""
    pairs = {}
    for text in texts or ():
        if "=" not in text:
            raise Error(f"write {form}, not {text!r}")
        name = max((each for each in names if text.startswith(f"{each}=")), key=len, default=text.partition("=")[0])
        pairs[name] = text[len(name) + 1 :]
    return pairs


def show(as_json: bool, data: Any, *parts: RenderableType) -> None:
    if as_json:
        print(json.dumps(_finite(data), indent=2))
    elif sys.stdout.isatty():
        Console().print(Group(*parts))
    else:
        print(plain(*parts))


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(data, dict):
        return {key: _finite(each) for key, each in data.items()}
    if isinstance(data, (list, tuple)):
        return list(map(_finite, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data


def warn(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {printable(message).replace('session.cpu_nodes', '`anygpu inspect`')}", file=sys.stderr)
