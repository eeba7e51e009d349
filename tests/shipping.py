"""What onnxruntime's quantiser and optimisers make of a model. Each takes the model's file, a new path and inputs."""

import functools

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

Level = onnxruntime.GraphOptimizationLevel
# Kokoro's waveform is chaotic, so these tensors are compared in its place.
BEFORE_THE_PHASE = [
    "/encoder/Div_output_0",  # Each phoneme's duration.
    "/encoder/F0_proj/Conv_output_0",
    "/encoder/N_proj/Conv_output_0",
    "/decoder/decoder/generator/ups.0/ConvTranspose_output_0",
    "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0",  # The oscillator's angles.
]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def static(source, target, feeds, **options):
    """Weights have 7 bits, since onnxruntime's products of uint8 and int8 saturate on processors without VNNI."""
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8, "reduce_range": True}
    quantization.quantize_static(source, target, Calibration(feeds), **types | options)


def dynamic(source, target, feeds):
    options = {"EnableSubgraph": True, "DefaultTensorType": 1}
    quantization.quantize_dynamic(source, target, weight_type=QuantType.QInt8, reduce_range=True, extra_options=options)


def saved(level, source, target, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(target)
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def transformer(source, target, feeds):
    from onnxruntime.transformers.optimizer import optimize_model

    kind = "gpt2" if any(name.startswith("past") for name in feeds) else "bert"
    optimize_model(str(source), kind, opt_level=0).save_model_to_file(str(target))


TOOLS = {
    "qoperator": functools.partial(static, quant_format=QuantFormat.QOperator),
    "qdq": functools.partial(static, quant_format=QuantFormat.QDQ),
    "dynamic": dynamic,
    "basic": functools.partial(saved, Level.ORT_ENABLE_BASIC),
    "extended": functools.partial(saved, Level.ORT_ENABLE_EXTENDED),
    "all": functools.partial(saved, Level.ORT_ENABLE_ALL),
    "transformer": transformer,
}


def prepared(name, path, feeds, folder):
    """A model of the zoo and its inputs, with outputs that can be compared. The quantiser writes beside this copy."""
    if name == "kokoro":
        feeds = feeds | {"speed": np.float32([20])}  # One frame for each phoneme.
    if not (target := folder / "model.onnx").exists():
        model = onnx.load(path)
        if name == "kokoro":
            model.graph.output.extend(onnx.helper.make_tensor_value_info(each, 1, None) for each in BEFORE_THE_PHASE)
        onnx.save(model, target)
    return target, feeds


def shipped(source, feeds, steps, folder):
    """Apply the tools that `steps` names in turn, as in "qdq+all". Files that the folder already holds are reused."""
    names = steps.split("+")
    for count, name in enumerate(names, 1):
        target = folder / f"{'+'.join(names[:count])}.onnx"
        if not target.exists():
            TOOLS[name](source, target, feeds)
        source = target
    return source
