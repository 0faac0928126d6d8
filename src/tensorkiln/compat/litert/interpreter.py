"""The path by which clients reach the interpreter. Under another package's name it runs twice, so it only imports."""

from tensorkiln.compat.litert._interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
