"""Caps on this process's memory and time, for work that would otherwise take the machine with it if it went wrong."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path


class OverrunError(BaseException):
    """No handler in tensorkiln may swallow it."""


@contextmanager
def capped_memory(spare_bytes):
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (taken + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextmanager
def capped_time(cpu_seconds):
    def overrun(*_):
        raise OverrunError

    before = signal.signal(signal.SIGPROF, overrun)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
