"""Why a run may stop."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """The message has a `{}` for each number that the run reports."""

    place: str
    message: str
    is_guard: bool = False


OUT_OF_MEMORY = Failure("the run", "cannot allocate {} bytes")
HOST_ERROR = Failure("the run", "")
