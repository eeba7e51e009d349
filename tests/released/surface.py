"""The public surface as data: names, signatures, flags and JSON keys. Run it to record a release's."""

import contextlib
import importlib
import inspect
import io
import json
import operator
import sys

import typer

NAMES = {
    "anygpu": (
        "Error InferenceSession InferenceSession.run InferenceSession.run_on_device InferenceSession.upload "
        "InferenceSession.synchronize InferenceSession.get_inputs InferenceSession.get_outputs "
        "InferenceSession.cpu_nodes InferenceSession.device Tensor.numpy Tensor.shape Tensor.dtype Tensor.nbytes "
        "compare devices get_ep_name get_library_path register backend.prepare"
    ),
    "anygpu.backend": "Backend prepare run_model run_node supports_device is_compatible",
    "anygpu.testing": "assert_matches_onnxruntime",
    "anygpu.pytest_plugin": "pytest_addoption",
    "anygpu.models": "warp.build",
    "anygpu.models.warp": "build",
    "anygpu.models.zoo": "NAMES NEED_TORCH fetch",
}
COMMANDS = ("devices", "run warp", "compare warp", "bench warp --runs 2", "inspect warp", "profile warp --runs 1")
SMALL = "--dim N=1 --dim C=2 --dim H=8 --dim W=8"


def signatures():
    """Each name's parameters, as [name, kind, default]. None for what is no function or class of ours."""
    found = {}
    for module, names in NAMES.items():
        for name in names.split():
            item = operator.attrgetter(name)(importlib.import_module(module))
            is_ours = inspect.isroutine(item) or name == "InferenceSession"
            found[f"{module}:{name}"] = _parameters(item) if is_ours else None
    return found


def _parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def flags():
    importlib.import_module("anygpu.cli")
    commands = typer.main.get_command(importlib.import_module("anygpu.cli.app").app).commands
    return {
        name: sorted(flag for each in command.params for flag in each.opts + each.secondary_opts if flag[0] == "-")
        for name, command in commands.items()
    }


def json_keys(command, device):
    """The path of every key in the command's JSON."""
    extra = "" if command == "devices" else f"{SMALL} --device {device}"
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.suppress(SystemExit):
        importlib.import_module("anygpu.cli").main(f"{command} {extra} --json".split())
    return sorted(set(_paths(json.loads(printed.getvalue()), "")))


def _paths(item, prefix):
    if isinstance(item, list):
        for each in item:
            yield from _paths(each, f"{prefix}[]")
    elif isinstance(item, dict):
        for key, each in item.items():
            yield f"{prefix}.{key}"
            yield from _paths(each, f"{prefix}.{key}")


if __name__ == "__main__":
    keys = {command: json_keys(command, "vulkan") for command in COMMANDS}
    json.dump({"signatures": signatures(), "flags": flags(), "json": keys}, sys.stdout, indent=1)
