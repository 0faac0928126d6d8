"""Hands a result or an error from a model's thread to the requests that wait for it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorkiln.errors import DeadlineError, Error, FileError, InputError, UnsupportedError

_Result = TypeVar("_Result")


def outcome_of(work: Callable[[], _Result]) -> _Result | Exception:
    """An error of ours comes without its traceback, which would keep the inputs alive in a cycle."""
    try:
        return work()
    except MemoryError as error:
        return Error(f"out of memory: {error}")
    except (InputError, UnsupportedError) as error:
        return InputError(str(error))
    except Error as error:
        return (type(error) if isinstance(error, DeadlineError | FileError) else Error)(str(error))
    except Exception as error:
        return error
    except BaseException as error:  # a panic in a tokenizer, which must not end the thread
        return RuntimeError(repr(error))


def deliver(answers: Sequence[asyncio.Future[_Result]], outcomes: Sequence[_Result | Exception]) -> None:
    def settle() -> None:
        for answer, outcome in zip(answers, outcomes, strict=True):
            if answer.cancelled():
                continue
            if isinstance(outcome, Exception):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)

    if not all(answer.cancelled() for answer in answers):  # after a shutdown the loop is closed
        answers[0].get_loop().call_soon_threadsafe(settle)
