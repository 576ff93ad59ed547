"""Telling a process that is lost from one that is busy.

No sign here depends on how long the process takes over its work, or on its interpreter lock. Patience is counted in
looks and not in seconds, so the time that the watcher itself spends suspended is held against nobody.
"""

import errno
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import TypeAlias

import psutil

Address: TypeAlias = tuple[str, int]

LOOK_SECONDS = 1.0
STOPPED_LOOKS = 10
SILENT_LOOKS = 20
_DOUBTFUL_LOOKS = 3
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # What opens a connection to any gRPC server.


class Trouble(Enum):
    DIED = "died"
    STOPPED = "stopped answering and is suspended, as by SIGSTOP"
    SILENT = "stopped answering"


def stopped_among(pids: Iterable[int]) -> set[int]:
    """A process that a debugger holds has another state, and does not count."""
    stopped = set()
    for pid in pids:
        with suppress(psutil.Error):
            if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                stopped.add(pid)
    return stopped


class LocalProcess:
    """If the system hides it from us, nothing is known against it."""

    def __init__(self, pid: int) -> None:
        self._stopped_looks = 0
        self._process = None
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)

    def look(self) -> Trouble | None:
        try:
            status = self._process and self._process.status()
        except psutil.NoSuchProcess:
            return Trouble.DIED
        except psutil.AccessDenied:
            return None
        if status == psutil.STATUS_ZOMBIE:
            return Trouble.DIED
        self._stopped_looks = self._stopped_looks + 1 if status == psutil.STATUS_STOPPED else 0
        return Trouble.STOPPED if self._stopped_looks >= STOPPED_LOOKS else None


class Daemon:
    """A GCS server or a raylet on any machine. gRPC answers a new connection on threads that do nothing else."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._silent_looks = 0
        self._is_refusing = False
        self._process: LocalProcess | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._keep_knocking, name="tpusim-knock", daemon=True).start()

    @property
    def is_doubtful(self) -> bool:
        return self._silent_looks >= _DOUBTFUL_LOOKS and not self._is_refusing

    def look(self) -> Trouble | None:
        if self._is_refusing:
            return Trouble.DIED
        self._silent_looks += 1
        if self._silent_looks == _DOUBTFUL_LOOKS:
            self._process = _listener_at(self._address)
        if self.is_doubtful and self._process and (trouble := self._process.look()):
            return trouble
        return Trouble.SILENT if self._silent_looks > SILENT_LOOKS else None

    def close(self) -> None:
        self._closed.set()

    def _keep_knocking(self) -> None:
        has_spoken = False
        while not self._closed.is_set():
            try:
                with socket.create_connection(self._address, SILENT_LOOKS * LOOK_SECONDS / 2) as connection:
                    speaks = greet(connection)
                # A server that wants TLS only ever hangs up. So does a proxy, once its server is gone.
                has_spoken |= speaks
                if speaks or not has_spoken:
                    self._silent_looks = 0
            except ConnectionRefusedError:
                self._is_refusing = True
                return
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):  # That is our trouble, not the daemon's.
                    self._silent_looks = 0
            self._closed.wait(LOOK_SECONDS / 2)


def greet(connection: socket.socket) -> bool:
    """Whether a gRPC server replies, rather than hanging up. It raises TimeoutError if it does neither."""
    with suppress(ConnectionResetError, BrokenPipeError):
        connection.sendall(_GREETING)
        return bool(connection.recv(1024))
    return False


def _listener_at(address: Address) -> LocalProcess | None:
    host, port = address
    with suppress(psutil.Error):
        own_hosts = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
        for each in psutil.net_connections("tcp") if host in own_hosts else ():
            if each.status == psutil.CONN_LISTEN and each.laddr.port == port and each.pid:
                return LocalProcess(each.pid)
    return None
