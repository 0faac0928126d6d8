"""ONNX Runtime's exceptions. Each is also a `tensorkiln.Error`."""

from tensorkiln.compat._errors import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile, Unsupported

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]

NotImplemented = Unsupported
RuntimeException = Fail


class EPFail(Fail):
    """An accelerator's failure: clients catch it, and with only the CPU it never comes."""
