"""Another name for `onnxruntime_pybind11_state`."""

from tensorkiln.compat.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
