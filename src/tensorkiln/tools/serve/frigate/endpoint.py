"""The socket that Frigate connects to."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import zmq

from tensorkiln.errors import Error

_IPC = re.compile(r"ipc://([^*@\0][^\0]*)")
_TCP = re.compile(r"tcp://(\*|localhost|[0-9.]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5}|\*)")
_HOSTS = {"*": "0.0.0.0", "localhost": "127.0.0.1"}
_MOST_QUEUED = 4  # for each connection; Frigate sends one request at a time
_LINGER_MS = 200


@dataclass(frozen=True)
class Endpoint:
    address: str
    path: Path | None
    is_local: bool

    @staticmethod
    def parse(text: str) -> Endpoint:
        if match := _IPC.fullmatch(text):
            return Endpoint(text, Path(match[1]).absolute(), is_local=True)
        if (match := _TCP.fullmatch(text)) and (match[2] == "*" or int(match[2]) < 1 << 16):
            host = _HOSTS.get(match[1], match[1])
            with suppress(ValueError):
                return Endpoint(f"tcp://{host}:{match[2]}", None, ipaddress.ip_address(host.strip("[]")).is_loopback)
        raise Error(f"{text!r} is no endpoint: give ipc://PATH, or tcp://ADDRESS:PORT as in tcp://127.0.0.1:5555")

    @contextmanager
    def bound(self, most_bytes: int) -> Iterator[zmq.Socket[bytes]]:
        """A ROUTER, which to Frigate is a REP that need not answer in turn. A longer part ends its connection."""
        with ExitStack() as stack:
            router = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.ROUTER))
            router.maxmsgsize, router.rcvhwm, router.linger = most_bytes, _MOST_QUEUED, _LINGER_MS
            router.ipv6 = self.address.startswith("tcp://[")
            router.zap_domain = b"frigate"  # turns off the oldest framing, which has no greeting and so fits HTTP
            try:
                if self.path:
                    _make_way(self.path)
                router.bind(self.address)
            except (OSError, zmq.ZMQError) as error:
                reason = os.strerror(error.errno) if error.errno else error
                raise Error(f"cannot listen on {self.address}: {reason}") from None
            if self.path:
                stack.callback(_remove, self.path, self.path.lstat())
            yield router


def _make_way(path: Path) -> None:
    """ZeroMQ deletes whatever is at the path, which is right only for the socket of a server that has died."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise Error(f"cannot listen on {path}: it exists, and is no socket")
    with socket.socket(socket.AF_UNIX) as probe, suppress(ConnectionRefusedError):
        probe.settimeout(1)
        probe.connect(os.fspath(path))
        raise Error(f"cannot listen on {path}: another server is listening there")


def _remove(path: Path, own: os.stat_result) -> None:
    with suppress(OSError):
        if os.path.samestat(path.lstat(), own):
            path.unlink()
