"""onnxruntime's C interface: every slot number, signature and constant that the plugin depends on.

The tables only ever grow at their ends, so slots need no headers. Pointers to opaque objects are Python ints.
"""

from __future__ import annotations

import _thread
import atexit
import ctypes
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import _cffi_backend

from anygpu_graph.errors import Error

T = TypeVar("T")
ffi = _cffi_backend.FFI()  # The one that compiled modules use: cffi.FFI wraps each call in Python.

VERSION = 28
TOO_OLD = (
    "the plugin needs onnxruntime 1.30 or later, but this is {}. Builds such as onnxruntime-directml and "
    "onnxruntime-gpu install over onnxruntime's folder: uninstall them all, then install one that is new enough"
)
FAIL = 1  # With EP_FAIL, onnxruntime's Python wrapper would run the model again on the CPU.
CPU, GPU = 0, 1
DEFAULT_MEMORY, HOST_ACCESSIBLE = 0, 5
TENSOR, SEQUENCE, MAP = 1, 2, 3
STRING_ELEMENT = 8
CONTROL_FLOW = ("If", "Loop", "Scan")
INT, INTS, FLOAT, FLOATS, STRING, STRINGS, GRAPH, TENSOR_ATTRIBUTE = 1, 2, 3, 4, 5, 6, 7, 8

# A signature is the result and then the arguments. "!" is a status: null, or an error.
_TYPES = {
    "!": "size_t",
    "p": "size_t",
    "*": "size_t*",
    "#": "int64_t*",
    "i": "int",
    "u": "uint32_t",
    "s": "char*",
    "b": "bool",
    "v": "void",
    "?": "void*",
}
_API = {
    "CreateStatus": (0, "p is"),
    "GetErrorMessage": (2, "s p"),
    "CreateEnv": (3, "! is*"),
    "CreateSessionFromArray": (8, "! pspp*"),
    "Run": (9, "! pp**p*p*"),
    "SetOptimizedModelFilePath": (11, "! p?"),
    "CloneSessionOptions": (12, "! p*"),
    "DisableProfiling": (15, "! p"),
    "SetSessionLogSeverityLevel": (22, "! pi"),
    "SetSessionGraphOptimizationLevel": (23, "! pi"),
    "SetIntraOpNumThreads": (24, "! pi"),
    "CreateTensorWithDataAsOrtValue": (49, "! p?p#pi*"),
    "CastTypeInfoToTensorInfo": (55, "! p*"),
    "GetOnnxTypeFromTypeInfo": (56, "! p*"),
    "GetTensorElementType": (60, "! p*"),
    "GetDimensionsCount": (61, "! p*"),
    "GetDimensions": (62, "! p#p"),
    "GetSymbolicDimensions": (63, "! p*p"),
    "CreateValue": (82, "! *pi*"),
    "KernelContext_GetInput": (90, "! pp*"),
    "KernelContext_GetOutput": (91, "! pp#p*"),
    "ReleaseEnv": (92, "v p"),
    "ReleaseStatus": (93, "v p"),
    "ReleaseMemoryInfo": (94, "v p"),
    "ReleaseSession": (95, "v p"),
    "ReleaseValue": (96, "v p"),
    "ReleaseTypeInfo": (98, "v p"),
    "ReleaseSessionOptions": (100, "v p"),
    "CastTypeInfoToSequenceTypeInfo": (104, "! p*"),
    "GetSequenceElementType": (107, "! p*"),
    "AddSessionConfigEntry": (130, "! pss"),
    "AddInitializer": (150, "! psp"),
    "ReadOpAttr": (272, "! pi?p*"),
    "GetValueInfoName": (289, "! p*"),
    "GetValueInfoTypeInfo": (290, "! p*"),
    "CreateKeyValuePairs": (295, "v *"),
    "AddKeyValuePair": (296, "v pss"),
    "GetKeyValuePairs": (298, "v p***"),
    "ReleaseKeyValuePairs": (300, "v p"),
    "GetEpApi": (317, "p "),
    "GetTensorSizeInBytes": (318, "! p*"),
    "CreateMemoryInfo_V2": (320, "! siuiipi*"),
    "ValueInfo_GetInitializerValue": (326, "! p*"),
    "ValueInfo_GetExternalInitializerInfo": (327, "! p*"),
    "ValueInfo_IsConstantInitializer": (331, "! p*"),
    "Graph_GetName": (333, "! p*"),
    "Graph_GetNumOperatorSets": (336, "! p*"),
    "Graph_GetOperatorSets": (337, "! p**p"),
    "Graph_GetNumInputs": (338, "! p*"),
    "Graph_GetInputs": (339, "! p*p"),
    "Graph_GetNumOutputs": (340, "! p*"),
    "Graph_GetOutputs": (341, "! p*p"),
    "Graph_GetNumInitializers": (342, "! p*"),
    "Graph_GetInitializers": (343, "! p*p"),
    "Graph_GetNumNodes": (344, "! p*"),
    "Graph_GetNodes": (345, "! p*p"),
    "Graph_GetParentNode": (346, "! p*"),
    "Node_GetId": (348, "! p*"),
    "Node_GetName": (349, "! p*"),
    "Node_GetOperatorType": (350, "! p*"),
    "Node_GetDomain": (351, "! p*"),
    "Node_GetNumInputs": (353, "! p*"),
    "Node_GetInputs": (354, "! p*p"),
    "Node_GetNumOutputs": (355, "! p*"),
    "Node_GetOutputs": (356, "! p*p"),
    "Node_GetNumImplicitInputs": (357, "! p*"),
    "Node_GetImplicitInputs": (358, "! p*p"),
    "Node_GetNumAttributes": (359, "! p*"),
    "Node_GetAttributes": (360, "! p*p"),
    "OpAttr_GetTensorAttributeAsOrtValue": (362, "! p*"),
    "OpAttr_GetType": (363, "! p*"),
    "OpAttr_GetName": (364, "! p*"),
    "Node_GetNumSubgraphs": (365, "! p*"),
    "Node_GetSubgraphs": (366, "! p*p*"),
    "Node_GetEpName": (368, "! p*"),
    "ReleaseExternalInitializerInfo": (369, "v p"),
    "ExternalInitializerInfo_GetFilePath": (370, "p p"),
    "ExternalInitializerInfo_GetFileOffset": (371, "p p"),
    "GetTensorData": (378, "! p*"),
    "GetSessionOptionsConfigEntries": (379, "! p*"),
    "TensorTypeAndShape_HasShape": (390, "b p"),
    "GetTensorElementTypeAndShapeDataReference": (414, "! p*?*"),
}
_EP_API = {
    "CreateEpDevice": (0, "! pppp*"),
    "EpGraphSupportInfo_AddNodesToFuse": (2, "! p*p?"),
    "EpDevice_AddAllocatorInfo": (5, "! pp"),
    "MemoryInfo_GetMemoryDevice": (6, "p p"),
    "MemoryDevice_GetDeviceType": (9, "i p"),
    "MemoryDevice_GetMemoryType": (10, "i p"),
    "MemoryDevice_GetVendorId": (11, "u p"),
    "MemoryDevice_GetDeviceId": (12, "u p"),
    "CreateHardwareDevice": (16, "! iuusp*"),
}

# The structs that we fill. The first argument of each callback is its struct.
SlotTable = Mapping[str, tuple[int, str]]
FACTORY: SlotTable = {
    "GetName": (1, "s p"),
    "GetVendor": (2, "s p"),
    "GetSupportedDevices": (3, "! p*p*p*"),
    "CreateEp": (4, "! p**ppp*"),
    "ReleaseEp": (5, "v pp"),
    "GetVendorId": (6, "u p"),
    "GetVersion": (7, "s p"),
    "CreateAllocator": (9, "! ppp*"),
    "ReleaseAllocator": (10, "v pp"),
    "CreateDataTransfer": (11, "! p*"),
    "IsStreamAware": (12, "b p"),
}
PROVIDER: SlotTable = {
    "GetName": (1, "s p"),
    "GetCapability": (2, "! ppp"),
    "Compile": (3, "! p**p**"),
    "ReleaseNodeComputeInfos": (4, "v p*p"),
    "OnRunStart": (8, "! pp"),
    "OnRunEnd": (9, "! ppp"),
    "CreateAllocator": (10, "! pp*"),
    "Sync": (15, "! p"),
    "OnSessionInitializationEnd": (22, "! p"),
    "GetDefaultMemoryDevice": (23, "! p*"),
}
COMPUTE_INFO: SlotTable = {"CreateState": (1, "! pp*"), "Compute": (2, "! ppp"), "ReleaseState": (3, "v pp")}
ALLOCATOR: SlotTable = {
    "Alloc": (1, "p pp"),
    "Free": (2, "v pp"),
    "Info": (3, "p p"),
    "Reserve": (4, "p pp"),
    "Shrink": (7, "! p"),
}
DATA_TRANSFER: SlotTable = {"Release": (1, "v p"), "CanCopy": (2, "b ppp"), "CopyTensors": (3, "! p***p")}
STRUCT_SLOTS = 64  # More than any struct has. Those that we leave out are null.
DROP_CONSTANTS = ffi.new("uint32_t[2]", [VERSION, True])  # OrtNodeFusionOptions

WORDS, SIZES = ffi.typeof("size_t[]"), ffi.typeof("int64_t[]")
_FOUR_WORDS, _SIZES_OUT, _TEXT = ffi.typeof("size_t[4]"), ffi.typeof("int64_t**"), ffi.typeof("char*")
_THREE_WORDS = ffi.typeof("size_t[3]")
_WORD, _BYTES, _new_uncleared = ffi.typeof("size_t"), ffi.typeof("char[]"), ffi.new_allocator(None, None, False)


def immortal(value: T) -> T:
    """onnxruntime holds pointers into this object, and may follow them after Python has cleared its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


api = immortal(SimpleNamespace())  # The functions by name, once onnxruntime has called the library.


def _function_type(signature: str) -> str:
    return f"{_TYPES[signature[0]]}(*)({', '.join(_TYPES[letter] for letter in signature[2:])})"


def _bind(table: int, layout: SlotTable) -> None:
    slots = ffi.cast("size_t*", table)
    vars(api).update({name: ffi.cast(_function_type(text), slots[slot]) for name, (slot, text) in layout.items()})


def check_version(release: str) -> None:
    """onnxruntime 1.N has version N of the interface."""
    major, minor = map(int, release.split(".")[:2])
    if (major, minor) < (1, VERSION):
        raise Error(TOO_OLD.format(release))


def open_shim(path: str, create_factory: Callable[[], int]) -> None:
    """Have the library call `create_factory` whenever it is registered."""

    def create_factories(base: int, factories: Any, count: Any) -> None:
        get_api = ffi.cast("size_t(*)(uint32_t)", ffi.cast("size_t*", base)[0])
        _bind(get_api(1), {"CreateStatus": _API["CreateStatus"]})  # Enough to report a failure.
        if not (table := get_api(VERSION)):
            version = text(ffi.cast("size_t(*)()", ffi.cast("size_t*", base)[1])())
            raise Error(TOO_OLD.format(version))
        _bind(table, _API)
        _bind(api.GetEpApi(), _EP_API)
        factories[0], count[0] = create_factory(), 1

    api.shim = shim = ctypes.CDLL(path)
    Struct.do_nothing = ctypes.cast(shim.anygpu_do_nothing, ctypes.c_void_p).value or 0
    ctypes.c_void_p.in_dll(shim, "anygpu_create_factories").value = address_of(_callback("! p**", create_factories))


def can_copy_for(vendor_id: int) -> int:
    """The address of a C function that allows copies between this vendor's memory and the host's, or its own."""
    ctypes.c_void_p.in_dll(api.shim, "anygpu_vendor_of").value = address_of(api.MemoryDevice_GetVendorId)
    ctypes.c_void_p.in_dll(api.shim, "anygpu_type_of").value = address_of(api.MemoryDevice_GetDeviceType)
    ctypes.c_uint32.in_dll(api.shim, "anygpu_vendor_id").value = vendor_id
    return ctypes.cast(api.shim.anygpu_can_copy, ctypes.c_void_p).value or 0


# Calling onnxruntime


def check(status: int) -> None:
    if status:
        message = ffi.string(api.GetErrorMessage(status)).decode(errors="replace")
        api.ReleaseStatus(status)
        raise Error(f"onnxruntime: {message}")


def get(function: Any, *arguments: Any) -> int:
    """Call a function whose last argument receives a pointer or a number."""
    out = ffi.new(_FOUR_WORDS)
    if status := function(*arguments, out):
        check(status)
    return out[0]


def get_text(function: Any, owner: int) -> str:
    return text(get(function, owner))


def get_all(kind: str, items: str, owner: int) -> list[int]:
    """`get_all("Node", "Inputs", node)` calls Node_GetNumInputs and Node_GetInputs."""
    count = get(getattr(api, f"{kind}_GetNum{items}"), owner)
    check(getattr(api, f"{kind}_Get{items}")(owner, out := ffi.new(WORDS, count + 1), count))
    return ffi.unpack(out, count)


def text(address: int) -> str:
    return ffi.string(ffi.cast(_TEXT, address)).decode(errors="backslashreplace") if address else ""


def path_text(address: int) -> str:
    if sys.platform == "win32":
        return ffi.string(ffi.cast("wchar_t*", address))
    return text(address)


def address_of(pointer: Any) -> int:
    return int(ffi.cast(_WORD, pointer))


def new_bytes(size: int) -> Any:
    return _new_uncleared(_BYTES, size)


def bytes_at(address: int, size: int) -> Any:
    if size and not address:  # numpy would quietly put memory of its own behind a null pointer.
        raise Error(f"could not allocate {size:,} bytes for a tensor")
    return ffi.buffer(ffi.cast(_TEXT, address), size)


def write_bytes(address: int, data: Any, size: int) -> None:
    ffi.memmove(ffi.cast(_TEXT, address) if address else bytes_at(address, size), data, size)


def describe_tensor(value: int) -> tuple[int, tuple[int, ...], int]:
    """An OrtValue's element type, shape and address."""
    out, sizes = ffi.new(_FOUR_WORDS), ffi.new(_SIZES_OUT)
    status = api.GetTensorElementTypeAndShapeDataReference(value, out, sizes, out + 1)
    if status := status or api.GetTensorData(value, out + 2):
        check(status)
    element, rank, address, _ = out
    return element, tuple(sizes[0][0:rank]) if rank else (), address


def describe_input(context: int, number: int) -> tuple[int, tuple[int, ...], int]:
    """The element type, shape and address of a kernel's input."""
    return describe_tensor(get(api.KernelContext_GetInput, context, number))


def describe_copy(source: int, target: int) -> Any:
    """The addresses of two OrtValues, and the second's size in bytes."""
    out = ffi.new(_THREE_WORDS)
    status = api.GetTensorData(source, out) or api.GetTensorData(target, out + 1)
    if status := status or api.GetTensorSizeInBytes(target, out + 2):
        check(status)
    return out


def output_address(context: int, number: int, shape: tuple[int, ...]) -> int:
    """Have onnxruntime make room for a kernel's output, unless it is bound."""
    out = ffi.new(_FOUR_WORDS)
    if status := api.KernelContext_GetOutput(context, number, shape, len(shape), out) or api.GetTensorData(out[0], out):
        check(status)
    return out[0]


def session_config(session_options: int) -> dict[str, str]:
    pairs, out = get(api.GetSessionOptionsConfigEntries, session_options), ffi.new(_FOUR_WORDS)
    api.GetKeyValuePairs(pairs, out, out + 1, out + 2)
    keys, values = ffi.cast("size_t*", out[0]), ffi.cast("size_t*", out[1])
    config = {text(keys[number]): text(values[number]) for number in range(out[2])}
    api.ReleaseKeyValuePairs(pairs)
    return config


@contextmanager
def as_pairs(entries: Mapping[str, str]) -> Iterator[int]:
    pairs = get(api.CreateKeyValuePairs)
    try:
        for key, value in entries.items():
            api.AddKeyValuePair(pairs, key.encode(), value.encode())
        yield pairs
    finally:
        api.ReleaseKeyValuePairs(pairs)


# Being called


def _failure(message: str) -> int:
    return api.CreateStatus(FAIL, f"anygpu: {message}".encode(errors="backslashreplace"))


def _interrupt_once(is_safe: list[bool]) -> None:
    while not is_safe[0]:
        time.sleep(0.001)
    _thread.interrupt_main()


def _callback(signature: str, body: Callable[..., Any]) -> Any:
    """Ctrl-C can strike before a function's first line, so no `try` will do: cffi's `onerror` sees every exception."""

    def call_for_status(*arguments: Any) -> int:
        body(*arguments)
        return 0

    def report(kind: type[BaseException], error: BaseException, traceback: Any) -> int:
        if isinstance(error, Error):
            return _failure(str(error))
        logging.getLogger("anygpu").debug("in a call from onnxruntime", exc_info=error)
        return _failure(f"{kind.__name__}: {error}".removesuffix(": "))

    def repeat(kind: type[BaseException], error: BaseException, traceback: Any) -> Any:
        """The caller takes no errors. So finish the work, which is safe to do twice, and interrupt later."""
        code, given = traceback.tb_frame.f_code, traceback.tb_frame.f_locals  # Bodies never assign to a parameter.
        result = getattr(body, "__func__", body)(*[given[name] for name in code.co_varnames[: code.co_argcount]])
        has_returned = [False]
        if kind is KeyboardInterrupt:
            _thread.start_new_thread(_interrupt_once, (has_returned,))
        else:
            logging.getLogger("anygpu").error("ignored in a call from onnxruntime", exc_info=error)
        has_returned[0] = True  # No call follows, so an interrupt can no longer cost us the result.
        return result

    if signature[0] != "!":
        return immortal(ffi.callback(_function_type(signature), body, onerror=repeat))
    # Should a second Ctrl-C strike inside `report`, cffi's default result, null, would mean success.
    last_resort = _failure("KeyboardInterrupt") if hasattr(api, "CreateStatus") else 0
    return immortal(ffi.callback(_function_type(signature), call_for_status, error=last_resort, onerror=report))


class Struct:
    """A struct of callbacks. One of None does nothing, and reports success; an int is a C function's address."""

    do_nothing = 0  # The address of a C function.

    def __init__(self, layout: SlotTable, **callbacks: Callable[..., Any] | int | None) -> None:
        self._slots = immortal(ffi.new(WORDS, STRUCT_SLOTS))
        self._slots[0] = VERSION
        for name, body in callbacks.items():
            slot, signature = layout[name]
            self._slots[slot] = address_of(_callback(signature, body)) if callable(body) else body or self.do_nothing
            if body and signature[0] == "v":  # Sessions and arrays may be released after the interpreter has gone.
                atexit.register(self._slots.__setitem__, slot, self.do_nothing)
        self.address = address_of(self._slots)

    def copy(self) -> Any:
        """Another struct with these callbacks, which tell the copies apart by their addresses."""
        return ffi.new(WORDS, list(self._slots))


def constant_text(value: str) -> Callable[[int], Any]:
    """A callback that returns a string."""
    stored = immortal(ffi.new("char[]", value.encode()))
    return lambda struct: stored
