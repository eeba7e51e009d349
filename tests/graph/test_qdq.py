"""QDQ models, whose activations stay in 8 bits.

Scales are powers of two, so the floats of the model as it is written are exact, and many results are ties.
"""

import numpy as np
import pytest
from quantized_support import integers
from support import build, check, kernels_of, node, normal, plans_of

from anygpu.compile import compiler

pytestmark = pytest.mark.usefixtures("guarded_memory")


class Model:
    """`model.Add(x, y)` adds a node and returns its output. An operand that is no name is a constant."""

    def __init__(self, dtype=np.int8):
        self.nodes, self.constants, self.dtype = [], {}, np.dtype(dtype)
        self.middle = 128 if dtype == np.uint8 else 0

    def __getattr__(self, op_type):
        def add(*operands, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in operands]
            self.nodes.append(node(op_type, names, [f"t{len(self.nodes)}"], name=f"n{len(self.nodes)}", **attributes))
            return self.nodes[-1].output[0]

        return add

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array
        return name

    def rounded(self, x, scale, zero=-3):
        parameters = np.float32(scale), self.dtype.type(self.middle + zero)
        return self.DequantizeLinear(self.QuantizeLinear(x, *parameters), *parameters)

    def weight(self, *shape, axis=0, zero=0):
        """With a scale for each channel, which is also returned."""
        scales = np.float32(2.0 ** -(6 + np.arange(shape[axis]) % 3))
        zeros = np.full(shape[axis], self.middle + zero, self.dtype)
        codes = integers(*shape, dtype=self.dtype, seed=len(self.nodes))
        return self.DequantizeLinear(codes, scales, zeros, axis=axis), scales

    def bias(self, scales):
        return self.DequantizeLinear(integers(len(scales), dtype=np.int8).astype(np.int32) * 9, scales, axis=0)

    def conv(self, x, scale, *shape, zero=0, **attributes):
        weights, scales = self.weight(*shape, zero=zero)
        return self.Conv(x, weights, self.bias(scales * np.float32(scale)), pads=[shape[-1] // 2] * 4, **attributes)

    def check(self, device, x, outputs=None, dynamic=None, **options):
        model = build(self.nodes, {"x": x}, self.constants, outputs=outputs, dynamic=dynamic)
        return check(device, model, {"x": x}, tolerance=1e-30, **options)


def scratch_types(session):
    kernels_of(session)
    (plan,) = plans_of(session)
    return {slot.dtype for slot in plan.executable.slots[plan.executable.first_scratch :]}


def residual_network(dtype, zero):
    m = Model(dtype)
    x = m.rounded(m.conv(m.rounded("x", 1 / 32), 1 / 32, 8, 3, 3, 3, zero=zero), 1 / 16, -128)
    x = m.rounded(m.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]), 1 / 16, -128)
    y = m.rounded(m.Relu(m.conv(x, 1 / 16, 8, 1, 3, 3, group=8, zero=zero)), 1 / 8)
    y, shortcut = m.rounded(m.conv(y, 1 / 8, 12, 8, 1, 1), 1 / 4), m.rounded(m.conv(x, 1 / 16, 12, 8, 1, 1), 1 / 8)
    m.rounded(m.Add(y, shortcut), 1 / 2, 5)
    return m


def test_only_bytes_pass_between_layers(device):
    session = residual_network(np.int8, 0).check(device, normal(2, 3, 9, 8))
    assert kernels_of(session) == ["pointwise", "matrix", "pointwise", "depthwise", "matrix", "matrix"]
    assert scratch_types(session) == {"int8"}


def test_unsigned_codes_and_weights_with_zero_points(device):
    residual_network(np.uint8, 7).check(device, normal(2, 3, 9, 8), dynamic={"x": {0: "n"}}, precision="fp16")


def test_a_gpu_with_no_dot_product_multiplies_floats(device, monkeypatch):
    monkeypatch.setattr(compiler, "multiplies_bytes", lambda _: False)
    m = Model()
    m.rounded(m.conv(m.rounded("x", 1 / 32), 1 / 32, 8, 4, 1, 1), 1 / 16)
    assert scratch_types(m.check(device, normal(1, 4, 3, 3))) == {"float32"}


@pytest.mark.parametrize("form", ["Gemm", "transposed", "trained", "bias in other units", "bias near overflow"])
def test_forms_of_a_linear_layer(device, form):
    m = Model()
    x = m.rounded("x", 1 / 32)
    weights, scales = m.weight(6, 20) if form != "trained" else (m.rounded(normal(6, 20), 1 / 32, 0), None)
    if form == "transposed":
        m.MatMul(x, m.Transpose(weights))
    elif form == "trained":
        m.Gemm(x, weights, np.float32(range(6)), transB=1)
    elif form == "bias near overflow":
        y = m.Gemm(x, weights, m.DequantizeLinear(np.full(6, 2**31 - 1, np.int32), scales / 32, axis=0), transB=1)
        m.rounded(y, 2**14)
    else:
        m.rounded(m.Gemm(x, weights, m.bias(scales / (32 if form == "Gemm" else 8)), transB=1), 1 / 8)
    assert scratch_types(m.check(device, normal(7, 20))) == {"int8"}


def test_scales_along_k_leave_it_a_float_layer(device):
    m = Model()
    m.rounded(m.MatMul(m.rounded("x", 1 / 32), m.weight(6, 6, axis=0)[0]), 1 / 8)
    m.check(device, normal(7, 6))


def test_a_sum_too_long_for_int32_is_left_to_floats(device):
    m, k = Model(np.uint8), 34_000
    weights = m.DequantizeLinear(np.full((k, 1), 255, np.uint8), np.float32(1))
    m.rounded(m.MatMul(m.rounded("x", 1, -128), weights), 2**25)
    m.check(device, np.full((1, k), 255, np.float32))


def test_a_product_of_activations(device):
    m = Model(np.uint8)
    x = m.rounded("x", 1 / 32)
    m.rounded(m.MatMul(x, m.rounded(m.Transpose(x, perm=[0, 2, 1]), 1 / 32)), 1 / 8)
    assert "float32" not in scratch_types(m.check(device, normal(2, 7, 10)))


def test_parts_are_joined_as_bytes(device):
    m = Model()
    x = m.rounded("x", 1 / 32)
    joined = m.rounded(m.Concat(x, m.rounded(m.conv(x, 1 / 32, 4, 4, 1, 1), 1 / 8), axis=1), 1 / 32)
    larger = m.rounded(m.Resize(joined, "", np.float32([1, 1, 2, 1])), 1 / 32)
    m.rounded(m.conv(larger, 1 / 32, 8, 8, 1, 1), 1 / 8)
    assert scratch_types(m.check(device, normal(1, 4, 24, 24))) == {"int8"}


def test_floats_that_are_also_outputs_are_kept(device):
    m = Model()
    y = m.conv(m.rounded("x", 1 / 32), 1 / 32, 8, 4, 1, 1)
    z = m.Flatten(m.rounded(y, 1 / 16))
    m.check(device, normal(1, 4, 3, 3), outputs=[y, z, m.rounded(z, 1 / 16)])
