"""docs/operators.md is current. To mend it, run scripts/operator_table.py."""

import runpy
from pathlib import Path

import onnx
import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "operator_table.py"))
PAGE = SCRIPT["PAGE"].read_text()


def test_the_page_lists_the_registry():
    assert f"\n\n{SCRIPT['kernel_table']()}\n\n" in PAGE


def test_the_page_accounts_for_every_other_operator():
    if f"The rest of opset {onnx.defs.onnx_opset_version()}" not in PAGE:
        pytest.skip("the page was written from another release of onnx")
    assert f"\n\n{SCRIPT['remainder_table']()}\n\n" in PAGE
