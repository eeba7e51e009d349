"""Seeded random graphs, aimed at views, fusion and sizes that change. scripts/soak_graphs.py runs many."""

import contextlib
import math
import random

import numpy as np
import pytest
from draft_graph import MOST_ELEMENTS, Draft, Rejected, extent, mismatch
from graph_moves import MATRIX_MOVES, MOVES, TYPES, is_fixed, replaced, require
from matrix_emulation import choose_like
from onnx import helper
from plain_gpu import plain_gpu

import anygpu
from anygpu.device.discovery import find_device

SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 32, 64, 100]
SIZE_RANGES = [(2, 6), (2, 16), (2, 16), (17, 64), (65, 200)]


class RandomGraph(Draft):
    def __init__(self, seed, matrices=True, family=None):
        """With the name of a `family` of GPUs, the graph is rich in products, and gets that family's kernels."""
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.family, self.compute_units = family, [1, 8, 48][seed % 3]
        self.on_plain_gpu = seed % 4 == 3  # Or else software drivers would never meet Winograd or packed halves.
        precisions = ["fp32", "fp16"] if self.on_plain_gpu or family else ["fp32"] * 4 + ["fp16"]
        super().__init__(np.random.default_rng(seed), self.pick([1, 4, 4]), self.pick(precisions))
        self.symbols = [self._symbol() for _ in range(self.pick([1, 2]))]
        self.pool = [self._first_input()]
        moves = [each for each in MOVES if matrices or each not in MATRIX_MOVES]
        # Each graph favours a few moves, so that rare combinations occur.
        weights = [MOVES[each] * self.pick([0.3, 1, 1, 4]) for each in moves]
        weights = [weight * (8 if family and each in MATRIX_MOVES else 1) for each, weight in zip(moves, weights)]
        wanted = self.pick([3, 6, 10, 16, 24])
        for _ in range(10 * wanted):
            count = len(self.nodes)
            try:
                made = self.random.choices(moves, weights)[0](self, self.recent())
                self.pool += made if isinstance(made, list) else [made]
            except Rejected:
                del self.nodes[count:]
            if len(self.pool) > wanted:
                break
        if not self.nodes:  # Every move was rejected.
            self.pool.append(self.add("Identity", self.pool[0]))
        read, made = self.names_read(), {name for node in self.nodes for name in node.output}
        self.outputs = [
            each
            for each in dict.fromkeys(self.pool)
            if each.name in made and (each.name not in read or self.chance(0.1))
        ]

    def chance(self, probability):
        return self.random.random() < probability

    def recent(self):
        return self.pick(self.pool[-self.pick([1, 1, 1, 3, len(self.pool)]) :])

    def axis(self, x):
        require(x.rank)
        return self.random.randrange(x.rank)

    def fixed(self, size):
        return (size,) * self.runs

    def _symbol(self):
        """Most runs stay in one range of sizes, so that they reuse a plan if its guards let them."""
        low, high = self.pick(SIZE_RANGES)
        sizes = [self.random.randint(low, high) for _ in range(self.runs)]
        if self.chance(0.4):
            sizes[0] = self.pick([size for size in SIZES if low <= size <= high])
        if self.chance(0.25):
            sizes[self.random.randrange(self.runs)] = self.pick([0, 0, 1, 1, 20])
        return tuple(sizes)

    def dim(self):
        return self.pick(self.symbols) if self.chance(0.35) else self.fixed(self.pick(SIZES))

    def _first_input(self):
        while True:
            dims = [self.dim() for _ in range(self.pick([1, 2, 2, 3, 3, 4, 4, 5]))]
            if self.chance(0.06):
                dims[self.random.randrange(len(dims))] = self.fixed(self.pick([0, 1100, 4096, 9001]))
            with contextlib.suppress(Rejected):
                return self.fresh(dims, self.pick(TYPES), may_be_constant=False)

    def fresh(self, dims, dtype, may_be_constant=True):
        """A new input or constant. Its numbers are so round that sums and products of them are exact."""
        shapes, dtype = [[dim[run] for dim in dims] for run in range(self.runs)], np.dtype(dtype)
        require(max(map(math.prod, shapes)) <= MOST_ELEMENTS // 3)
        require(max(map(extent, shapes)) <= MOST_ELEMENTS)
        low, high = {"b": (0, 2), "u": (0, 12)}.get(dtype.kind, (-8, 9))
        step = 0.25 if dtype.kind == "f" else 1
        arrays = [np.asarray(self.rng.integers(low, high, shape) * step).astype(dtype) for shape in shapes]
        if may_be_constant and all(map(is_fixed, dims)) and self.chance(0.5):
            return self.constant(arrays[0], dtype)
        return self.input(arrays, named_dims=self.chance(0.8))

    def typed(self, x, dtype):
        return x if x.dtype == dtype else self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def real(self, x):
        return x if x.dtype.kind == "f" else self.typed(x, "float32")

    def partner(self, x, dtype=None):
        """A value that broadcasts with x: an old one if possible, so that values are shared."""
        dtype = dtype or x.dtype
        old = [each for each in self.pool if each is not x and broadcasts(x, each)]
        if old and self.chance(0.7):
            return self.typed(self.pick(old), dtype)
        dims = x.dims[self.pick([0, 0, self.random.randint(0, x.rank)]) :]
        return self.fresh([self.fixed(1) if self.chance(0.25) else dim for dim in dims], dtype)

    def numbers(self, dims):
        """A vector of sizes: a constant, parts of other values' shapes, or an input."""
        if all(map(is_fixed, dims)):
            return self.constant([dim[0] for dim in dims])
        sources = {dim: (each, axis) for each in self.pool for axis, dim in enumerate(each.dims)}
        if not all(is_fixed(dim) or dim in sources for dim in dims):
            return self.input([np.array(sizes, np.int64) for sizes in zip(*dims)])
        parts = [
            self.constant(dim[:1])
            if is_fixed(dim)
            else self.add("Shape", sources[dim][0], start=sources[dim][1], end=sources[dim][1] + 1)
            for dim in dims
        ]
        return self.add("Concat", *parts, axis=0)

    def reshaped(self, x, dims):
        if dims and self.chance(0.5):
            dims = replaced(dims, self.random.randrange(len(dims)), self.fixed(-1))
        return self.add("Reshape", x, self.numbers(dims), allowzero=int(self.fixed(-1) not in dims))

    def problems(self, device):
        """Run every set of sizes on one session, with fallback off, and list what is wrong."""
        if self.family:
            with pytest.MonkeyPatch.context() as patch:
                choose_like(patch, device, self.family, self.compute_units)
                return self._problems(device)
        with plain_gpu(device) if self.on_plain_gpu else contextlib.nullcontext():
            return self._problems(device)

    def _problems(self, device):
        model = self.model(self.outputs)
        session = anygpu.InferenceSession(model, device, self.precision, fallback=False)
        found = []
        for run in range(self.runs):
            results = session.run(None, self.feeds(run))
            differences = [(value, mismatch(result, value, run)) for value, result in zip(self.outputs, results)]
            found += [f"run {run}: {value.name} is {text}" for value, text in differences if text]
        return found


def compiles_slowly(device):
    return device.startswith("opencl") and not find_device(device).is_gpu


def broadcasts(x, y):
    pairs = [list(zip(a, b)) for a, b in zip(x.dims[::-1], y.dims[::-1])]
    small = max(a.size for a in x.arrays) * max(b.size for b in y.arrays) < 1e7 or x.dims == y.dims
    return small and all(a == b or 1 in (a, b) for pair in pairs for a, b in pair)
