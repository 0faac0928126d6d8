"""LiteRT's Python interface, which was TFLite's: `from tensorkiln.compat.litert import Interpreter`."""

from tensorkiln.compat.litert import interpreter
from tensorkiln.compat.litert.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "interpreter", "load_delegate"]
