"""The syntax of Einsum's equations."""

from __future__ import annotations

import re

TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def split_equation(equation: str) -> tuple[list[str], str | None]:
    """Each operand's term, and the result's if the equation gives one."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    return left.split(","), right if arrow else None
