"""The functions of the module itself."""

from tensorkiln.compat._startup.sitecustomize.finder import RUNTIMES
from tensorkiln.compat.onnxruntime._options import CPU_PROVIDER


def get_version_string() -> str:
    """The release whose interface this follows, since clients choose their calls by it."""
    return RUNTIMES["onnxruntime"][1]


def get_device() -> str:
    return "CPU"


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def _nothing_to_do(*arguments: object, **keywords: object) -> None:
    """tensorkiln has no telemetry, no log and no libraries to load."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do
set_default_logger_severity = set_default_logger_verbosity = _nothing_to_do
