"""The weights that `SessionOptions.add_initializer` replaces.

onnxruntime applies them only to tensors that it places on the CPU, and its graphs show a provider the originals.
Its interface cannot list them either, so we find them by what it does offer: adding a name twice is an error, and
a session whose output is an initializer returns the replacement.
"""

from __future__ import annotations

import contextlib

from anygpu_graph.errors import Error

from . import abi
from .abi import api, check, ffi, get

FLOAT, LOG_FATAL, DISABLE_OPTIMIZATIONS = 1, 4, 0


class SharedInitializers:
    def __init__(self, session_options: int) -> None:
        self._options = get(api.CloneSessionOptions, session_options)
        self._probed = get(api.CloneSessionOptions, session_options)
        self._data = ffi.new("float[1]")
        memory = get(api.CreateMemoryInfo_V2, b"Cpu", abi.CPU, 0, 0, abi.DEFAULT_MEMORY, 0, 0)
        self._probe = get(api.CreateTensorWithDataAsOrtValue, memory, self._data, 4, [1], 1, FLOAT)
        api.ReleaseMemoryInfo(memory)
        self._values: dict[bytes, int] = {}

    def value_of(self, name_address: int, original: int) -> int:
        """The OrtValue that replaces an initializer, or null. It lasts until `close`."""
        name = ffi.string(ffi.cast("char*", name_address))
        if name not in self._values:
            status = api.AddInitializer(self._probed, name, self._probe)
            api.ReleaseStatus(status)
            try:
                self._values[name] = self._fetch(name, abi.describe_tensor(original)[0]) if status else 0
            except Error as error:
                what = f"what add_initializer gives for {name.decode()!r} cannot be read"
                raise Error(f"{what} (it cannot be combined with add_external_initializers): {error}") from None
        return self._values[name]

    def _fetch(self, name: bytes, element: int) -> int:
        options, model = self._options, _model_that_returns(name.decode(), element)
        check(api.SetOptimizedModelFilePath(options, ffi.new(abi.WORDS, 1)))
        check(api.DisableProfiling(options))
        check(api.SetIntraOpNumThreads(options, 1))
        check(api.SetSessionLogSeverityLevel(options, LOG_FATAL))
        check(api.SetSessionGraphOptimizationLevel(options, DISABLE_OPTIMIZATIONS))
        check(api.AddSessionConfigEntry(options, b"session.load_model_format", b"ONNX"))
        with contextlib.ExitStack() as stack:
            stack.callback(api.ReleaseEnv, environment := get(api.CreateEnv, LOG_FATAL, b"anygpu"))
            session = get(api.CreateSessionFromArray, environment, model, len(model), options)
            stack.callback(api.ReleaseSession, session)
            output = ffi.new("char[]", name)
            return get(api.Run, session, 0, ffi.NULL, ffi.NULL, 0, [abi.address_of(output)], 1)

    def close(self) -> None:
        for value in self._values.values():
            api.ReleaseValue(value)
        api.ReleaseSessionOptions(self._options)
        api.ReleaseSessionOptions(self._probed)
        api.ReleaseValue(self._probe)


def _model_that_returns(name: str, element: int) -> bytes:
    from onnx import TensorProto, helper

    placeholder = TensorProto(name=name, data_type=element, dims=[0])
    graph = helper.make_graph([], "shared", [], [helper.make_tensor_value_info(name, element, None)], [placeholder])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10).SerializeToString()
