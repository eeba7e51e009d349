#!/usr/bin/env python
"""Check many random graphs against onnxruntime. Prints each failing seed, and a total."""

import argparse
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from matrix_emulation import FAMILIES

BATCH = 40  # Seeds for one process. A driver that crashes costs only the seed that it was on.


def check_here(options: argparse.Namespace) -> None:
    import onnx
    from random_graphs import RandomGraph

    for seed in range(options.first, options.first + options.count):
        if time.time() > options.until:
            break
        graph = RandomGraph(seed, matrices=not options.no_matrices, family=options.like)
        if options.show:
            print(graph.precision, onnx.printer.to_text(graph.model(graph.outputs)), file=sys.stderr)
        try:
            problems = graph.problems(options.device)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            problems = [f"{error!r} at {Path(place.filename).name}:{place.lineno}"]
            if options.show:
                traceback.print_exc()
        print(f"seed {seed}: {'; '.join(problems[:3]) or 'ok'}", flush=True)


def check_in_processes(seeds: range, until: float) -> list[str]:
    lines: list[str] = []
    while (rest := seeds[len(lines) :]) and time.time() < until:
        own = ["--workers=0", f"--first={rest[0]}", f"--count={len(rest)}", f"--until={until}"]
        child = subprocess.run([sys.executable, *sys.argv, *own], capture_output=True, text=True)
        lines += [line for line in child.stdout.splitlines() if line.startswith("seed ")]
        if child.returncode and len(lines) < len(seeds):
            lines.append(f"seed {seeds[len(lines)]}: exit status {child.returncode}, {child.stderr[-300:]!r}")
    for line in lines:
        if not line.endswith(": ok"):
            print(line, flush=True)
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=1, help="0 runs in this process, and prints every seed")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no graph after this long")
    parser.add_argument("--no-matrices", action="store_true", help="leave out products, which compile slowly")
    parser.add_argument("--like", choices=FAMILIES, help="take the kernels that such a GPU would")
    parser.add_argument("--show", action="store_true", help="with --workers 0, print each model and traceback")
    parser.add_argument("--until", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.until = options.until or time.time() + options.seconds
    if not options.workers:
        check_here(options)
        return 0
    seeds = range(options.first, options.first + options.count)
    with ThreadPoolExecutor(options.workers) as pool:
        batches = pool.map(
            lambda start: check_in_processes(seeds[start:][:BATCH], options.until), range(len(seeds))[::BATCH]
        )
        passed = [line.endswith(": ok") for lines in batches for line in lines]
    print(f"{len(passed)} graphs on {options.device}: {passed.count(False)} failed")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
