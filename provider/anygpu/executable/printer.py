"""An executable as text, for `anygpu inspect`, the tests and the docs."""

from __future__ import annotations

from anygpu_graph.weights.recipe import Part, Weight

from .executable import PARAMETERS, STATUS, Binding, Dispatch, Executable, Guards


def guards_text(guards: Guards) -> str:
    probes = [
        f"probe the {'items' if each.reads_items else 'shape'} of value {each.value}: {each.dtype}, rank {each.rank}"
        for each in guards.probes
    ]
    return "\n".join([*probes, *guards.program.lines()])


def executable_text(executable: Executable) -> str:
    names = executable.sizes.names()
    sizes = [names[register] for register in executable.sizes.results]
    lines = executable.sizes.lines()
    for number, slot in enumerate(executable.slots):
        role = (
            "input" if number < len(executable.inputs) else "output" if number < executable.first_scratch else "scratch"
        )
        lines.append(f"%{number} = {role} {slot.dtype}, {sizes[slot.bytes]} bytes, live {slot.first}..{slot.last}")
    for number, weight in enumerate(executable.weights, len(executable.slots)):
        lines.append(f"%{number} = weight {_recipe_text(weight)}")
    parameters = [sizes[word] for word in executable.parameters]
    lines += [_dispatch_text(dispatch, executable, parameters) for dispatch in executable.dispatches]
    for output in executable.outputs:
        lines.append(f"value {output.value} = %{output.slot} as [{', '.join(sizes[size] for size in output.shape)}]")
    for known in executable.host_outputs:
        lines.append(f"value {known.value} = {known.dtype} [{', '.join(sizes[item] for item in known.items)}]")
    return "\n".join(lines)


def _recipe_text(weight: Weight | Part) -> str:
    buffer, offset, size = weight.extent
    steps = [f".{operation}({dtype or ', '.join(map(str, numbers))})" for operation, numbers, dtype in weight.steps]
    parts = [f", joining {_recipe_text(part)}" for part in weight.parts] if isinstance(weight, Weight) else []
    return f"{buffer[:24]!a}[{offset}:{offset + size}]{''.join(steps + parts)}"


def _dispatch_text(dispatch: Dispatch, executable: Executable, parameters: list[str]) -> str:
    def bound(binding: Binding) -> str:
        if binding.tensor == PARAMETERS:
            offset, size = dispatch.parameters
            return f"{{{', '.join(parameters[offset // 4 : (offset + size) // 4])}}}"
        return "status" if binding.tensor == STATUS else f"{'out ' if binding.is_written else ''}%{binding.tensor}"

    kernel, counts = executable.kernels[dispatch.kernel], dispatch.workgroups
    across, down = parameters[counts // 4 : counts // 4 + 2] if isinstance(counts, int) else counts
    launch = f"{kernel.name}#{dispatch.kernel} <{across} x {down} workgroups of {kernel.workgroup_size}>"
    nodes = ", ".join(ascii(origin.name) for origin in dispatch.origins)
    return f"dispatch {launch}({', '.join(map(bound, dispatch.bindings))})  # {nodes}"
