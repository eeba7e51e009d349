"""Models in ONNX's text format, and checking one both in a session and through the plugin."""

import numpy as np
import onnx.parser
from onnx import numpy_helper
from plugin_support import plugin_session
from support import assert_same, check, on_onnxruntime


def parsed(text, opset=18, **constants):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>\n'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def function(text, opset=18):
    return f'\n<domain: "local", opset_import: ["": {opset}, "local": 1]> {text}'


def check_both_ways(device, model, feeds, tolerance=None, **options):
    """Hold a session and the plugin, each with fallback off, to onnxruntime's answer. Return the session."""
    expected = on_onnxruntime(model, feeds)
    assert_same(plugin_session(model, device, **options).run(None, feeds), expected, tolerance)
    return check(device, model, feeds, tolerance, lambda *_: expected, **options)
