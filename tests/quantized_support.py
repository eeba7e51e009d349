"""Building models of one of onnxruntime's own operators."""

import numpy as np
import onnx
from support import build, node

MICROSOFT = "com.microsoft"


def integers(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True))


def small_weights(*shape, seed=1):
    """Of 7 bits, since onnxruntime's products of uint8 and int8 saturate on processors without VNNI."""
    return integers(*shape, dtype=np.int8, seed=seed) // 2


def contrib(op_type, *arrays, fed=(0,), outputs="y", domain=MICROSOFT, **attributes):
    """The model and the feeds for one node. Arrays whose positions are not in `fed` are constants."""
    named = {f"x{number}": np.asarray(array) for number, array in enumerate(arrays) if array is not None}
    inputs = ["" if array is None else f"x{number}" for number, array in enumerate(arrays)]
    feeds = {name: array for name, array in named.items() if fed == "all" or int(name[1:]) in fed}
    constants = {name: array for name, array in named.items() if name not in feeds}
    model = build([node(op_type, inputs, outputs, domain=domain, **attributes)], feeds, constants)
    if domain != MICROSOFT:
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    return model, feeds
