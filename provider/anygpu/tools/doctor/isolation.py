"""Taking steps in a child process, and in a new one after each crash."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

CHILD = [sys.executable, "-P", "-m", "anygpu.tools.doctor.child"]
LAST_LINES = 3


class Outcome(NamedTuple):
    results: dict[str, dict[str, Any]]  # By step. Each has a "status", and a "detail" unless that is "ok".
    printed: list[str]


def take_steps(target: str, steps: Sequence[str], deadline: float, variables: Mapping[str, str] = {}) -> Outcome:
    """`deadline` is on the monotonic clock. If "open" does not succeed, the steps after it are left out."""
    outcome, remaining = Outcome({}, []), list(steps)
    while remaining and time.monotonic() < deadline:
        results, status, printed = _run_child(target, remaining, deadline, variables)
        outcome.results.update(zip(remaining, results))
        outcome.printed.extend(printed)
        remaining = remaining[len(results) :]
        if status is None and remaining:
            outcome.results[remaining.pop(0)] = {"status": "timed out", "detail": "it was stopped at the time limit"}
        elif status or remaining:  # A driver may also crash as it is unloaded.
            detail = ": ".join([_describe_exit(status or 0), *printed[-LAST_LINES:]])
            outcome.results[remaining.pop(0) if remaining else "exit"] = {"status": "crashed", "detail": detail}
        if outcome.results.get("open", {}).get("status") in ("failed", "crashed"):
            return Outcome({"open": outcome.results["open"]}, outcome.printed)
    outcome.results.update({step: {"status": "timed out", "detail": "no time was left for it"} for step in remaining})
    return outcome


def _run_child(
    target: str, steps: Sequence[str], deadline: float, variables: Mapping[str, str]
) -> tuple[list[dict[str, Any]], int | None, list[str]]:
    """The results that it got to, its exit status or None if it was stopped, and the lines that it printed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        with log.open("wb") as output:
            try:
                status: int | None = subprocess.call(
                    [*CHILD, str(results), target, *steps],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=os.environ | dict(variables),
                    timeout=deadline - time.monotonic(),
                )
            except subprocess.TimeoutExpired:
                status = None
        whole_lines = results.read_text(encoding="utf-8").split("\n")[:-1]
        printed = [" ".join(each.split()) for each in log.read_text(errors="replace").splitlines() if each.strip()]
    return list(map(json.loads, whole_lines)), status, printed


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"the process was killed ({signal.strsignal(-status)})"
    return f"the process ended with status {status:#x}" if status > 255 else f"the process ended with status {status}"
