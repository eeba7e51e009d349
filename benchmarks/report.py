"""Print the Markdown tables of docs/benchmarks.md from speed.py's results, and draw its chart.

python benchmarks/report.py speed.json no_tensor_cores.json docs/speed.svg
"""

import json
import math
import statistics
import sys
from pathlib import Path

APIS = {"vulkan": "Vulkan", "opencl": "OpenCL"}
PEERS = {"torch": "torch", "torch.compile": "torch.compile", "webgpu": "WebGPU"}
TITLES = {"torch": "eager torch", "torch.compile": "torch.compile"}
COLOURS = {"vulkan": "#c2410c", "opencl": "#2563eb"}


def figure(result, label, kind="device"):
    """A wrong result has no time."""
    entry = result.get(label, {})
    return entry.get(kind) if entry.get("right") else None


def speedup(result, ours, peer, kind):
    times = figure(result, peer, kind), figure(result, ours, kind)
    return times[0] / times[1] if all(times) else None


def cell(number, form="{:.3g}"):
    return "" if number is None else form.format(number)


def cpu_nodes(result, peer):
    """The operators that the peer ran on the CPU. Such a row measures a fallback, and counts in no mean."""
    return sorted(result[peer].get("cpu_nodes", ()))


def mean(ratios):
    return statistics.geometric_mean(ratios) if ratios and all(ratios) else None


def print_row(*cells):
    print("| " + " | ".join(cells) + " |")


def table(results, title, peer, precision, kind, extras=()):
    """`extras` are (heading, function of a result, format)."""
    rows = {name: result for name, result in results.items() if figure(result, peer, kind)}
    if not rows:
        return
    labels = [f"{api} {precision}" for api in APIS]
    headings = [text for api in APIS.values() for text in (api, "speed")] + [each[0] for each in extras]
    print_row(title, PEERS[peer.split()[0]], *headings)
    print("|---|" + "--:|" * (len(headings) + 1))
    for name, result in rows.items():
        cells = [cell(figure(result, peer, kind))]
        for label in labels:
            cells += [cell(figure(result, label, kind)), cell(speedup(result, label, peer, kind), "{:.2f}x")]
        cells += [cell(function(result), form) for _, function, form in extras]
        note = f" (peer's {', '.join(on_cpu)} on the CPU)" if (on_cpu := cpu_nodes(result, peer)) else ""
        print_row(name + note, *cells)
    if "models" in title:
        counted = [result for result in rows.values() if not cpu_nodes(result, peer)]
        means = [cell(mean([speedup(each, label, peer, kind) for each in counted]), "**{:.2f}x**") for label in labels]
        print_row(f"geometric mean of {len(counted)}", "", "", means[0], "", means[1], *[""] * len(extras))
    print()


def errors(precision):
    def ours(result):
        return max(result[f"{api} {precision}"].get("error", math.inf) for api in APIS)

    return [("error", ours, "{:.1e}"), ("torch's", lambda result: result[f"torch {precision}"]["error"], "{:.1e}")]


def chart(results):
    """A bar for each model and API, on a logarithmic axis that starts at the peer's speed."""
    parts = []
    for column, (peer, precision) in enumerate([("torch.compile", "fp16"), ("torch", "fp32")]):
        centre = 260 + 300 * column
        parts.append(f'<text x="{centre}" y="18" text-anchor="middle">{precision}: speed against {TITLES[peer]}</text>')
        for row, result in enumerate(results.values()):
            for offset, (api, colour) in enumerate(COLOURS.items()):
                if ratio := speedup(result, f"{api} {precision}", f"{peer} {precision}", "device"):
                    width, y = 62 * math.log2(ratio), 32 + 30 * row + 12 * offset
                    parts.append(f'<path d="M{centre} {y + 5}h{width:.0f}" stroke-width="11" stroke="{colour}"/>')
                    parts.append(
                        f'<text x="{centre + max(width, 0) + 4:.0f}" y="{y + 10}" font-size="11">{ratio:.2f}</text>'
                    )
        parts.append(f'<path d="M{centre} 26v{30 * len(results) + 4}" stroke="#444"/>')
    parts += [f'<text x="10" y="{48 + 30 * row}">{name}</text>' for row, name in enumerate(results)]
    height = 60 + 30 * len(results)
    parts += [
        f'<text x="{10 + 60 * n}" y="{height - 10}" fill="{COLOURS[api]}">{APIS[api]}</text>'
        for n, api in enumerate(APIS)
    ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" style="font: 13px sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def halves_table(results):
    """Our own two precisions on Vulkan, from a run with ANYGPU_LIMITS=tile."""
    print_row("models, no tensor cores", "fp32", "fp16", "gain", "fp16's error")
    print("|---|" + "--:|" * 4)
    gains = [speedup(result, "vulkan fp16", "vulkan fp32", "device") for result in results.values()]
    for (name, result), gain in zip(results.items(), gains):
        times = (cell(figure(result, f"vulkan {precision}")) for precision in ("fp32", "fp16"))
        print_row(name, *times, cell(gain, "{:.2f}x"), cell(result["vulkan fp16"].get("error"), "{:.1e}"))
    print_row(f"geometric mean of {len(gains)}", "", "", cell(mean(gains), "**{:.2f}x**"), "")


def main(source, without_tensor_cores, picture):
    results = json.loads(Path(source).read_text())
    print(results.pop("hardware"), "\n")
    groups = {}
    for name, result in results.items():
        groups.setdefault(result.pop("group"), {})[name] = result
    plugin = [
        (f"Plugin, {APIS[api]}", lambda r, api=api: figure(r, f"plugin {api} fp32", "host"), "{:.3g}") for api in APIS
    ]
    for name, members in groups.items():
        group = name.replace("_", " ")
        table(members, f"{group}, fp16, compiled", "torch.compile fp16", "fp16", "device")
        table(members, f"{group}, fp32", "torch fp32", "fp32", "device", errors("fp32"))
        table(members, f"{group}, fp16", "torch fp16", "fp16", "device", errors("fp16"))
        table(members, f"{group}, numpy to numpy", "webgpu fp32", "fp32", "host", plugin)
    limited = json.loads(Path(without_tensor_cores).read_text())
    halves_table({name: limited[name] for name in groups["models"]})
    Path(picture).write_text(chart(groups["models"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
