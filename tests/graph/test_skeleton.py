"""The skeleton's own reader of the wire format agrees with protobuf's."""

import random

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from support import build, node, normal

from anygpu_graph.importing.weights import tensors_in
from anygpu_graph.weights.skeleton import EMBEDDED, Skeleton


def model_bytes():
    branch = helper.make_graph([], "branch", [], [], [numpy_helper.from_array(normal(300, seed=1), "inner")])
    nodes = [node("Constant", "", "c", value=numpy_helper.from_array(normal(400))), node("If", "f", then_branch=branch)]
    model = build(nodes, {}, {"raw": normal(20, 30), "small": normal(5)})
    model.graph.initializer.append(helper.make_tensor("packed", onnx.TensorProto.FLOAT, [500], normal(500)))
    model.graph.initializer.append(helper.make_tensor("varints", onnx.TensorProto.INT64, [900], np.arange(900)))
    return model.SerializeToString()


def contents(proto, data):
    """Each tensor's bytes, wherever they are."""
    for tensor in tensors_in(onnx.ModelProto.FromString(proto)):
        place = {entry.key: entry.value for entry in tensor.external_data}
        if place.get("location") == EMBEDDED:
            yield data[int(place["offset"]) :][: int(place["length"])]
        else:
            yield tensor.raw_data or np.float32(tensor.float_data).tobytes()


def test_large_tensors_become_references():
    skeleton = Skeleton(np.frombuffer(data := model_bytes(), np.uint8))
    assert list(contents(skeleton.proto, data)) == list(contents(data, data))
    assert len(skeleton.samples) == 4 and len(skeleton.proto) < 2500


def test_a_damaged_file_parses_as_it_would_have():
    rng, sound, parsed = random.Random(0), model_bytes(), 0
    headers = [n for n, byte in enumerate(sound) if n < 60 or sound[n : n + 1] in b"\x12\x2a\x4a\x42"]
    for _ in range(1500):
        data = bytearray(sound)
        data[min(rng.choice(headers) + rng.randrange(3), len(data) - 1)] = rng.randrange(256)
        outcomes = []
        for proto in bytes(data), Skeleton(np.frombuffer(data, np.uint8)).proto:
            try:
                outcomes.append(list(contents(proto, bytes(data))))
            except DecodeError:
                outcomes.append(None)
        assert outcomes[0] in (outcomes[1], None)
        parsed += outcomes[0] is not None
    assert 100 < parsed < 1500
