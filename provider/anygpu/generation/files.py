"""Finding a language model's files, in a folder or on the Hugging Face hub, and reading its settings."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from anygpu_graph.errors import Error, reported_as

GENAI_CONFIG = "genai_config.json"
SETTINGS = (
    GENAI_CONFIG,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
# The names that optimum and the hub's conversions use, in order of preference.
USUAL_NAMES = [
    f"{folder}{stem}{variant}.onnx"
    for variant in ("", "_fp16", "_q4f16", "_q4")
    for stem in ("model", "decoder_model_merged")
    for folder in ("", "onnx/")
]
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")
NEEDS_EXTRA = "needs the chat extra: in anygpu's folder, pip install '.[chat]'"


@dataclass(frozen=True)
class ModelFiles:
    graph: Path

    def find(self, name: str) -> Path | None:
        """One of the files of settings. They lie beside the graph, or above it if its folder is called onnx."""
        folder = self.graph.parent
        folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
        return next((each / name for each in folders if (each / name).is_file()), None)

    def settings(self, name: str) -> dict[str, Any]:
        return _read_json(path) if (path := self.find(name)) else {}

    def end_tokens(self) -> set[int]:
        return set(self._numbers("eos_token_id"))

    def context_length(self) -> int | None:
        lengths = self._numbers("context_length", "max_position_embeddings", "n_positions")
        return next((length for length in lengths if length > 0), None)

    def _numbers(self, *keys: str) -> list[int]:
        config = self.settings("config.json")
        sections = [self.settings(GENAI_CONFIG).get("model"), self.settings("generation_config.json")]
        sections += [config, config.get("text_config")]
        values = [section.get(key) for section in sections if isinstance(section, dict) for key in keys]
        return [n for value in values for n in (value if isinstance(value, list) else [value]) if type(n) is int]


def _read_json(path: Path) -> dict[str, Any]:
    with reported_as(lambda: f"cannot read {str(path)!r}"):
        return dict(json.loads(path.read_bytes()).items())


def locate(source: str | os.PathLike[str]) -> ModelFiles:
    """`source` is an .onnx file, a folder, or a hub name that a path inside the repository may follow."""
    if not isinstance(source, (str, os.PathLike)):
        raise Error(f"a language model is a folder, a hub name or an .onnx file, not {type(source).__name__}")
    path = Path(source).absolute()
    if os.path.isfile(path):
        return ModelFiles(path)
    if os.path.isdir(path):
        return ModelFiles(path / _choose(str(source), _listing(path), lambda name: path / name))
    match = HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not match or match[1].endswith(".onnx"):
        raise Error(f"there is no file or folder {os.fspath(source)!r}, and it is no hub name such as 'owner/model'")
    with reported_as(lambda: f"there is no folder {source!r}, and it could not be fetched from the hub"):
        return ModelFiles(_download(match[1], (match[2] or "").rstrip("/")))


def _listing(folder: Path) -> list[str]:
    """Its files, and the models in the two levels below, which is as deep as publishers put them."""
    patterns = ["*", *(f"{levels}/{name}" for levels in ("*", "*/*") for name in ("*.onnx", GENAI_CONFIG))]
    return sorted(path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern))


def _choose(source: str, names: Collection[str], fetch: Callable[[str], Path]) -> str:
    """Which of a folder's files is the decoder."""
    if GENAI_CONFIG in names:
        config = _read_json(fetch(GENAI_CONFIG))
        with reported_as(lambda: f"the {GENAI_CONFIG} of {source!r} names no decoder"):
            name = PurePosixPath(config["model"]["decoder"]["filename"]).as_posix()
        if name not in names:
            raise Error(f"{source!r} lacks {name!r}, which its {GENAI_CONFIG} names")
        return name
    graphs = [name for name in names if name.endswith(".onnx")]
    if usual := [name for name in USUAL_NAMES if name in graphs]:
        return usual[0]
    if not graphs:
        builder = "python -m onnxruntime_genai.models.builder -m NAME -o FOLDER -p int4 -e cpu"
        raise Error(f"{source!r} has no .onnx file; make one with: {builder}")
    if len(graphs) > 1:
        raise Error(f"{source!r} has several models, so add one to its name: {', '.join(map(repr, graphs[:12]))}")
    return graphs[0]


def _download(repository: str, inside: str) -> Path:
    """Fetch one graph, its weights and its settings, and none of the repository's other variants."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise Error(f"there is no folder {repository!r}, and fetching from the hub {NEEDS_EXTRA}") from None
    snapshot = Path(hub.snapshot_download(repository, allow_patterns=list(SETTINGS)))
    try:
        names = hub.list_repo_files(repository)
    except Exception:  # Offline, what was fetched before still serves.
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def fetch(name: str) -> Path:
        return Path(hub.hf_hub_download(repository, name))

    graph = inside
    if graph not in names:
        prefix = f"{inside}/" if inside else ""
        below = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        graph = prefix + _choose(f"{repository}/{inside}".rstrip("/"), below, lambda name: fetch(prefix + name))
    beside = [PurePosixPath(graph).with_name(name).as_posix() for name in SETTINGS]
    weights = graph, graph.removesuffix(".onnx") + ".data"
    for name in names:
        if name in beside or name.startswith(weights):
            fetch(name)
    return fetch(graph)
