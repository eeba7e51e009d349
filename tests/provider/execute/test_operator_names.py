"""Messages name an operator with its domain, since domains share names."""

import numpy as np
import pytest
from plugin_support import plugin_session
from quantized_support import contrib
from support import build, node, normal

import anygpu
from anygpu.execute.fallbacks import FallbackWarning


def test_a_node_that_falls_back(device):
    unique = node("Unique", "negated", "y places counts", domain="com.microsoft")  # ONNX's Unique has a kernel.
    model = build([node("Neg", "x", "negated"), unique], {"x": normal(4)})
    with pytest.raises(anygpu.Error, match=r"com\.microsoft\.Unique node 'Unique_1' would run on the CPU"):
        anygpu.InferenceSession(model, device, fallback=False)
    with pytest.warns(FallbackWarning, match=r"\(com\.microsoft\.Unique\)"):
        (left,) = anygpu.InferenceSession(model, device).cpu_nodes
    assert (left.domain, left.op_type) == ("com.microsoft", "Unique")
    with pytest.warns(FallbackWarning, match=r"com\.microsoft\.Unique node"):
        plugin_session(model, device, on_cpu=["Unique"])


def test_a_fault_in_a_kernel(device):
    table, ones = normal(4, 8), np.ones(8, np.float32)
    model, feeds = contrib("EmbedLayerNormalization", np.int32([[9]]), None, table, table, None, ones, ones)
    with pytest.raises(anygpu.Error, match=r"com\.microsoft\.EmbedLayerNormalization node .*out of range"):
        anygpu.InferenceSession(model, device, fallback=False).run(None, feeds)
