#!/usr/bin/env python3
"""Compile kernels with AMD's and Intel's own compilers, and fail if one spills too many registers.

Nothing is run: the figures are compiler statistics. It needs Debian on x86-64, and leaves the system's drivers alone.
"""

import argparse
import sys

import targets
from cases import CASES

SAMPLE_TARGETS = ["a770-stable", "rdna3-stable"]
SAMPLE_CASES = ["matmul2048", "linear_vit", "conv3x3", "attn_d64", "attn_d128", "nbits_m1", "minilm_32"]


def passes(name, precisions, cases):
    print(f"\n== {name}", flush=True)
    return targets.succeeds(name, targets.HERE / "measure.py", name, precisions, *cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"a random graph's seed, a model of the zoo, or one of: {', '.join(CASES)}"
    )
    parser.add_argument("--target", action="append", choices=targets.TARGETS, help="by default, all")
    parser.add_argument("--precision", default="fp32,fp16", choices=["fp32", "fp16", "fp32,fp16"])
    parser.add_argument("--sample", action="store_true", help="a few cases, on Debian stable's Mesa")
    given = parser.parse_args()
    names = given.target or (SAMPLE_TARGETS if given.sample else targets.TARGETS)
    cases = given.cases or (SAMPLE_CASES if given.sample else CASES)
    if failed := [name for name in names if not passes(name, given.precision, cases)]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
