"""Where ONNX Runtime defines these classes, and whence clients import them."""

from tensorkiln.compat.onnxruntime._session import InferenceSession
from tensorkiln.compat.onnxruntime._values import IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
