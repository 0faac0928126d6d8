"""Errors that a client's `except ValueError` or `except RuntimeError` catches, as well as tensorkiln's own classes."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tensorkiln import errors

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Fail(errors.Error, RuntimeError, ValueError):
    """The base of what the drop-in interfaces raise."""


class InvalidArgument(Fail, errors.InputError):
    """An input, a name or a call does not fit the model."""


class InvalidGraph(Fail, errors.ModelError):
    """The model is malformed."""


class InvalidProtobuf(InvalidGraph):
    """The file is not a model, or is cut short."""


class NoSuchFile(InvalidGraph):
    """The model's file cannot be read."""


class Unsupported(Fail, errors.UnsupportedError):
    """The model, or a setting, needs something that tensorkiln does not have."""


_KINDS = {errors.InputError: InvalidArgument, errors.ModelError: InvalidGraph, errors.UnsupportedError: Unsupported}


def translating(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Raises the function's errors as the classes above."""

    @functools.wraps(function)
    def wrapper(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        try:
            return function(*arguments, **keywords)
        except Fail:
            raise
        except errors.Error as error:
            raise next((kind for own, kind in _KINDS.items() if isinstance(error, own)), Fail)(str(error)) from None

    return wrapper
