"""ONNX Runtime's Python interface: `import tensorkiln.compat.onnxruntime as ort`."""

from tensorkiln.compat.onnxruntime import capi
from tensorkiln.compat.onnxruntime._declarations import ModelMetadata, NodeArg
from tensorkiln.compat.onnxruntime._options import (
    CPU_PROVIDER,
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tensorkiln.compat.onnxruntime._session import InferenceSession
from tensorkiln.compat.onnxruntime._values import IOBinding, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
__version__ = "1.32.0"
"""The release whose interface this follows, since clients choose their calls by it."""


def get_version_string() -> str:
    return __version__


def get_device() -> str:
    return "CPU"


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def _nothing_to_do(*arguments: object, **keywords: object) -> None:
    """tensorkiln has no telemetry, no log and no libraries to load."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do
set_default_logger_severity = set_default_logger_verbosity = _nothing_to_do
