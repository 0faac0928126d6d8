"""What the server prints. A camera repeats a fault many times a second."""

import math
import threading
import time
from collections.abc import Callable

_PERIOD_SECONDS, _MOST_CAUSES, _LONGEST = 60, 10, 500


class Log:
    """Gives each cause once in a period, and only so many causes. For any number of threads."""

    def __init__(self, note: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self.note, self._warn = note, warn
        self._lock, self._causes, self._withheld, self._start = threading.Lock(), set[str](), 0, -math.inf

    def warn(self, cause: str) -> None:
        with self._lock:
            if (now := time.monotonic()) - self._start > _PERIOD_SECONDS:
                self.flush()
                self._causes, self._start = set(), now
            if cause in self._causes or len(self._causes) >= _MOST_CAUSES:
                self._withheld += 1
            else:
                self._causes.add(cause)
                self._warn(cause[:_LONGEST])

    def flush(self) -> None:
        if self._withheld:
            self._warn(f"{self._withheld} more warnings were not shown")
            self._withheld = 0
