"""Random numbers. Each is a hash of its position and of the run's key, so they are lazy like any other tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ml_dtypes
import onnx_ir as ir

from anygpu_graph.errors import Error
from anygpu_graph.symbolic.functions import hash_word
from anygpu_graph.symbolic.sizes import Dim, derive
from anygpu_kernels.codegen.writer import check
from anygpu_kernels.context import context
from anygpu_kernels.tensor.constants import from_array
from anygpu_kernels.tensor.lazy import LazyTensor, computed
from anygpu_kernels.tensor.movement import broadcast_to, reshape
from anygpu_kernels.tensor.pointwise import COSTLY, convert, pointwise
from anygpu_kernels.tensor.reduction import MAXIMUM
from anygpu_shaders import maths
from anygpu_shaders.language import BOOL, F32, F64, U32, Index, Scalar, Value, as_index, fma, ravel
from anygpu_shaders.maths import trigonometry

from .arguments import type_of
from .reducing import position_of
from .registry import operator

ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA


def threefry(key: Sequence[Value], counter: Sequence[Value]) -> tuple[Value, Value]:
    """Threefry-2x32-20 (Salmon and others, 2011). Unlike Philox, it needs no wide multiplication."""
    keys = [*key, key[0] ^ key[1] ^ KEY_PARITY]
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for iteration in range(20):
        a, bits = a + b, ROTATIONS[iteration % 8]
        b = (b << bits | b >> 32 - bits) ^ a
        if iteration % 4 == 3:
            injection = iteration // 4 + 1
            a, b = a + keys[injection % 3], b + keys[(injection + 1) % 3] + injection
    return a, b


def _random(
    shape: Sequence[Dim], dtype: Scalar, seed: float | None, draw: Callable[[Value, Value], Value]
) -> LazyTensor:
    """Each element is draw(two random words). With a seed, every session repeats one sequence of runs."""
    seeds = context().fresh_seed() if seed is None else [seed]
    key = [derive(hash_word, *seeds, context().run_number(), word) for word in range(2)]

    def element(*place: Index) -> Value:
        counter = ravel(place[:-1], shape[:-1]), ravel(place[-1:], shape[-1:])
        return draw(*threefry(*([as_index(each).to(U32) for each in pair] for pair in (key, counter))))

    if any(size < 0 for size in shape):
        raise Error(f"the shape {list(shape)} has a negative size")
    return computed(shape, dtype, element, cost=4 * COSTLY)


def _fraction(high: Value, low: Value, dtype: Scalar) -> Value:
    """Uniform in [0, 1), with no more bits than the type holds, so that it never rounds up to 1."""
    if dtype is F64:
        return fma(high.to(F64), 2.0**-32, (low >> 11).to(F64) * 2.0**-53)
    bits = ml_dtypes.finfo(dtype.numpy).nmant + 1
    return (high >> 32 - bits).to(F32) * 2.0**-bits


def _exponential(word: Value, dtype: Scalar) -> Value:
    """An exponentially distributed number from a random word. Never zero or infinite."""
    return -maths.log1p(-maths.minimum(fma(word.to(dtype), 2.0**-32, 2.0**-33), 1 - 2.0**-24))


def _type(code: int | None, default: Scalar) -> Scalar:
    return default if code is None else type_of(code)


def _float_type(code: int | None, like: LazyTensor | None) -> Scalar:
    dtype = _type(code, like.dtype if like else F32)
    if not dtype.is_float:
        raise Error(f"it draws floats, not {dtype}")
    return dtype


@operator("RandomUniform", "RandomUniformLike")
def uniform(
    like: LazyTensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> LazyTensor:
    type = _float_type(dtype, like)
    return _random(like.shape if like else shape, type, seed, lambda a, b: fma(_fraction(a, b, type), high - low, low))


@operator("RandomNormal", "RandomNormalLike")
def normal(
    like: LazyTensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> LazyTensor:
    type = _float_type(dtype, like)

    def draw(first: Value, second: Value) -> Value:
        """Box and Muller's transform."""
        radius = maths.sqrt(2 * _exponential(first, type))
        return fma(radius * trigonometry.cos_of_turns(second.to(type) * 2.0**-32), scale, mean)

    return _random(like.shape if like else shape, type, seed, draw)


def _fractions(like: LazyTensor, seed: float | None) -> LazyTensor:
    type = like.dtype.register
    return _random(like.shape, type, seed, lambda a, b: _fraction(a, b, type))


@operator("Bernoulli")
def bernoulli(chances: LazyTensor, *, dtype: int | None = None, seed: float | None = None) -> LazyTensor:
    hits = pointwise(lambda chance, fraction: fraction < chance, chances, _fractions(chances, seed), dtype=BOOL)
    return convert(hits, _type(dtype, chances.dtype))


@operator("Multinomial")
def multinomial(
    logits: LazyTensor, *, dtype: int = ir.DataType.INT32, sample_size: int = 1, seed: float | None = None
) -> LazyTensor:
    """Multinomial, by the Gumbel-max trick.

    The largest of the logits plus Gumbel noise is a sample, so no probabilities are ever summed.
    """
    if logits.rank != 2 or logits.shape[1] == 0 or sample_size < 1:
        raise Error(f"cannot draw {sample_size} samples from logits of shape {list(logits.shape)}")
    (batch, classes), type = logits.shape, logits.dtype.register
    noise = _random([batch, sample_size, classes], type, seed, lambda word, _: -maths.log(_exponential(word, type)))
    scores = pointwise(lambda gumbel, logit: gumbel + logit, noise, reshape(logits, [batch, 1, classes]))
    return reshape(convert(position_of(MAXIMUM, scores, 2), _type(dtype, type)), [batch, sample_size])


@operator("Dropout")
def dropout(
    x: LazyTensor,
    rate: LazyTensor | None = None,
    training: LazyTensor | None = None,
    *,
    opset: int,
    is_test: int = 1,  # Only before opset 7.
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[LazyTensor]:
    mask_type = BOOL if opset >= 10 else x.dtype
    if is_test and not (training and training.values()[0]):
        return [x, broadcast_to(from_array(1, mask_type), x.shape)]
    given, origin = reshape(convert(rate or from_array(ratio, F32), x.dtype.register), ()), context().origin

    def checked_rate() -> Value:
        check((given[()] >= 0) & (given[()] < 1), origin, "its ratio must be at least 0 and less than 1")
        return given[()]

    rate = computed((), given.dtype, checked_rate, [given], checks=True)
    kept = pointwise(lambda fraction, chance: fraction >= chance, _fractions(x, seed), rate, dtype=BOOL)
    scaled = pointwise(lambda value, chance: value * maths.divide(1, 1 - chance), x, rate)
    return [pointwise(lambda value, keep: value * keep.to(value.type), scaled, kept), convert(kept, mask_type)]
