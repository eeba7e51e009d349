"""MoE and QMoE. Only the chosen experts' weights are read, and quantised ones stay packed."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.sizes import product
from anygpu_kernels.gemm.operands import swapped
from anygpu_kernels.matmul import matmul
from anygpu_kernels.quantized.selection import quantized_matmul
from anygpu_kernels.quantized.weight import QuantizedWeight, unpacked_fields
from anygpu_kernels.tensor.lazy import LazyTensor, Width, computed
from anygpu_kernels.tensor.movement import narrow, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise, widened
from anygpu_shaders import maths
from anygpu_shaders.language import U8, Index, Value
from anygpu_shaders.maths import special

from .activations import tanh_gelu
from .arguments import of_one_type
from .expert_routing import normalised, of_experts, softmax_weights, tiles_for, top_experts
from .registry import operator
from .unsupported import MICROSOFT, beyond

PLAIN: dict[str, Callable[[Value], Value]] = {
    "gelu": tanh_gelu,
    "identity": lambda x: x,
    "relu": lambda x: maths.maximum(x, 0),
    "silu": lambda x: x * special.sigmoid(x),
}
WIDTHS = [2, 4, 8]
SUPPORTED: dict[str, Any] = {
    "activation_type": [*PLAIN, "swiglu"],
    "swiglu_fusion": [0, 1, 2],
    "use_sparse_mixer": [0],
}


@dataclass(frozen=True)
class Projection:
    """One linear layer of every expert: weights of shape (experts, N, K), and a bias of (experts, N)."""

    weights: LazyTensor | QuantizedWeight
    bias: LazyTensor | None

    def __call__(self, x: LazyTensor, experts: LazyTensor) -> LazyTensor:
        """x is (tiles, rows, K), and each tile has an expert."""
        if isinstance(self.weights, QuantizedWeight):
            result = quantized_matmul(x, self.weights.take(experts))
        else:
            result = matmul(x, swapped(_taken(of_one_type(self.weights, x)[0], experts)))
        if self.bias is None:
            return result
        if self.bias.shape[1:] != result.shape[2:]:
            raise Error(f"a bias of shape {list(self.bias.shape)} does not fit {result.shape[2]} outputs")
        bias = _taken(reshape(self.bias, [self.bias.shape[0], 1, result.shape[2]]), experts)
        return pointwise(python.add, *of_one_type(result, bias))


def _taken(x: LazyTensor, experts: LazyTensor) -> LazyTensor:
    """Each tile's expert's matrix. A GEMM reads it where it lies."""

    def element(tile: Index, row: Index, column: Index) -> Value:
        return x[Index.of(experts[tile]).clamp(0, x.shape[0] - 1), row, column]

    result = computed((experts.count, *x.shape[1:]), x.dtype, element, [x, experts], width=Width.EITHER)
    result.stays_lazy = True
    return result


@dataclass(frozen=True)
class Activation:
    name: str
    fusion: int  # With 1, gates and linear terms alternate in the first projection. With 2, the gates come first.
    alpha: float
    beta: float
    limit: float

    def __call__(self, first: LazyTensor, third: LazyTensor | None) -> LazyTensor:
        if self.name != "swiglu":
            result = pointwise(PLAIN[self.name], first, cost=COSTLY)
            return pointwise(python.mul, result, third) if third else result
        if third is None:
            half = first.shape[2] // 2
            start, step = (half, 1) if self.fusion == 2 else (1, 2)
            first, third = narrow(first, 2, 0, half, step), narrow(first, 2, start, half, step)
        return pointwise(self._swiglu, first, third, cost=COSTLY)

    def _swiglu(self, gate: Value, linear: Value) -> Value:
        if self.limit < math.inf:
            gate, linear = maths.minimum(gate, self.limit), maths.clamp(linear, -self.limit, self.limit)
        return gate * special.sigmoid(gate * self.alpha) * (linear + self.beta)


def _shapes(
    x: LazyTensor, logits: LazyTensor, down_elements: int, k: int, is_fused: bool
) -> list[tuple[int, int, int]]:
    """Of the three projections. They come from counts, since early exports declare their weights transposed."""
    if x.rank not in (2, 3) or logits.rank != 2 or logits.shape[0] != product(x.shape[:-1]):
        raise Error(f"router logits of shape {list(logits.shape)} do not fit an input of shape {list(x.shape)}")
    count, width = int(logits.shape[1]), int(x.shape[-1])
    if not 1 <= k <= count or not 0 < count * width <= down_elements:
        raise Error(f"cannot choose {k} of {count} experts of width {width}, with {down_elements} weights to go down")
    inner = down_elements // (count * width)
    return [(count, 2 * inner if is_fused else inner, width), (count, width, inner), (count, inner, width)]


def _shaped(x: LazyTensor | None, shape: Sequence[int], role: str) -> LazyTensor:
    if x is None or x.shape[:1] != (shape[0],) or x.count != math.prod(shape):
        raise Error(f"it needs {role} of shape {list(shape)}, but has {list(x.shape) if x else 'none'}")
    return reshape(x.stored(), shape)


def _mixed(
    x: LazyTensor,
    experts: LazyTensor,
    weights: LazyTensor,
    count: int,
    projections: Sequence[Projection],
    activation: Activation,
) -> LazyTensor:
    up, down, *third = projections
    tiles = tiles_for(experts, count)
    rows = tiles.gather(reshape(x, [experts.shape[0], x.shape[-1]]).cheap())
    hidden = activation(up(rows, tiles.experts), third[0](rows, tiles.experts) if third else None)
    return reshape(tiles.combine(down(hidden, tiles.experts), weights), x.shape)


@operator("MoE", domain=MICROSOFT, unsupported=beyond(8, **SUPPORTED))
def mixture_of_experts(
    x: LazyTensor,
    logits: LazyTensor,
    weights1: LazyTensor,
    bias1: LazyTensor | None,
    weights2: LazyTensor,
    bias2: LazyTensor | None = None,
    weights3: LazyTensor | None = None,
    bias3: LazyTensor | None = None,
    *,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: int = 0,
) -> LazyTensor:
    shapes = _shapes(x, logits, int(weights2.count), k, activation_type == "swiglu" and not weights3)
    layers = [(weights1, bias1), (weights2, bias2), (weights3, bias3)][: 3 if weights3 else 2]
    projections = [
        Projection(_shaped(weights, shape, "weights"), bias and _shaped(bias, shape[:2], "a bias"))
        for (weights, bias), shape in zip(layers, shapes)
    ]
    if x.is_empty:
        return x
    experts = top_experts(logits := logits.cheap(), k)
    weights = softmax_weights(logits, experts, among_chosen=bool(normalize_routing_weights))
    activation = Activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    return _mixed(x, experts, weights, shapes[0][0], projections, activation)


def _quantized(
    parts: Sequence[LazyTensor | None], shape: tuple[int, int, int], bits: int, block_size: int
) -> Projection:
    """Scales with three axes are for blocks, and those with two for whole rows."""
    (codes, scales, bias, zeros), (count, n, k) = parts, shape
    per_byte = 8 // bits
    if codes is None or codes.dtype is not U8 or k % per_byte:
        raise Error(f"its weights must be bytes, with rows of {k} codes that end at a whole byte")
    if scales is None or scales.rank != 3 or scales.shape[2] <= 1:
        block_size = k
    elif block_size < 1:
        block_size = max(k // int(scales.shape[2]), 1)
    blocks = -(-k // block_size)
    if zeros and zeros.rank == 3:
        zeros = unpacked_fields(_shaped(zeros, [count, n, -(-blocks // per_byte)], "zero points"), bits, blocks)
    elif zeros:
        zeros = reshape(
            unpacked_fields(_shaped(zeros, [count, -(-n // per_byte)], "zero points"), bits, n), [count, n, 1]
        )
    codes, scales = _shaped(codes, [count, n, k // per_byte], "weights"), _shaped(scales, [count, n, blocks], "scales")
    weight = QuantizedWeight.of(codes, scales, zeros, bits=bits, block_size=block_size, k=k)
    return Projection(weight, bias and _shaped(bias, shape[:2], "a bias"))


INTEGER_WEIGHTS = beyond(
    15,
    **SUPPORTED,
    expert_weight_bits=WIDTHS,
    fc1_expert_weight_bits=WIDTHS,
    fc2_expert_weight_bits=WIDTHS,
    fc3_expert_weight_bits=WIDTHS,
    quant_type=["int"],
    weights_prepacked=[-1, 0],
)


@operator("QMoE", domain=MICROSOFT, unsupported=INTEGER_WEIGHTS)
def quantized_mixture_of_experts(
    x: LazyTensor,
    logits: LazyTensor,
    *inputs: LazyTensor | None,  # Weights, scales and bias of each projection; their zero points; router weights.
    accuracy_level: int = 0,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> LazyTensor:
    given = [*inputs, *[None] * (13 - len(inputs))]
    layers = [[*given[3 * n : 3 * n + 3], given[9 + n]] for n in range(3 if given[6] else 2)]
    bits = [
        each or expert_weight_bits for each in (fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)
    ]
    down_elements = int(given[3].count) * 8 // bits[1] if given[3] else 0
    shapes = _shapes(x, logits, down_elements, k, activation_type == "swiglu" and not given[6])
    projections = [_quantized(*each, block_size) for each in zip(layers, shapes, bits)]
    if x.is_empty:
        return x
    experts = top_experts(logits := logits.cheap(), k)
    if router_weights := given[12]:
        if router_weights.shape != logits.shape:
            raise Error(f"router weights of shape {list(router_weights.shape)} do not fit {list(logits.shape)}")
        weights = of_experts(widened(router_weights), experts)
        weights = normalised(weights, weights) if normalize_routing_weights else weights
    else:  # onnxruntime's CPU provider normalises these whatever the attribute says.
        weights = softmax_weights(logits, experts, among_chosen=True)
    activation = Activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    return _mixed(x, experts, weights, shapes[0][0], projections, activation)
