"""The gates that onnxruntime-genai's builder writes around linear attention and shared experts."""

from __future__ import annotations

from anygpu_graph.errors import Error
from anygpu_kernels.tensor.lazy import LazyTensor
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, pointwise, widened
from anygpu_shaders.language import Value
from anygpu_shaders.language.conversions import wrap
from anygpu_shaders.maths import special

from .arguments import of_one_type
from .normalizing import rms_norm
from .registry import operator
from .unsupported import MICROSOFT, beyond


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: LazyTensor, bias: LazyTensor, scale: LazyTensor, b: LazyTensor | None = None, *, outputs: list[bool]
) -> list[LazyTensor]:
    if any(outputs[1:]) and not b:
        raise Error("its second output needs the input b")

    def log_decay(value: Value, shift: Value, factor: Value) -> Value:
        return factor * special.softplus(value + shift)

    decay = pointwise(log_decay, a, broadcast_to(bias, a.shape), broadcast_to(scale, a.shape), cost=2 * COSTLY)
    return [decay, pointwise(special.sigmoid, b, cost=4)] if b else [decay]


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: LazyTensor, scale: LazyTensor, gate: LazyTensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> LazyTensor:
    """Each run of as many channels as `scale` has is normalised by itself."""
    if activation not in ("silu", "swish", "sigmoid"):
        raise Error(f"activation must be 'silu', 'swish' or 'sigmoid', not {activation!r}")
    if x.rank == 0 or scale.rank != 1 or scale.is_empty or x.shape[-1] % scale.count != 0 or gate.shape != x.shape:
        raise Error(f"a scale of {list(scale.shape)} and a gate of {list(gate.shape)} do not fit {list(x.shape)}")
    of_one_type(x, scale, gate)
    shape = [*x.shape[:-1], x.shape[-1] // scale.count, scale.count]
    normalised, _ = rms_norm(reshape(x, shape), [x.rank], epsilon, widened(scale))

    def gated(value: Value, z: Value) -> Value:
        return value * (special.sigmoid(z) if activation == "sigmoid" else z * special.sigmoid(z))

    return reshape(pointwise(gated, normalised, reshape(gate, shape), dtype=x.dtype, cost=COSTLY), x.shape)


@operator("GatedAdd", domain=MICROSOFT, unsupported=beyond(3))
def gated_add(x: LazyTensor, y: LazyTensor, gate: LazyTensor) -> LazyTensor:
    operands = of_one_type(x, broadcast_to(y, x.shape), broadcast_to(gate, x.shape))
    return pointwise(lambda value, other, factor: value + wrap(other * factor, x.dtype), *operands, cost=2)
