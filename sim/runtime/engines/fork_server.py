"""A process that imports Ray and tpusim once, and forks every Python process of the embedded instance.

Importing is nearly all that it costs to start an actor. When its standard input closes, however its parent ended, the
server kills all that it forked and removes the instance's folder.
"""

import gc
import marshal
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

_PRELOADED = ("tpusim.runtime.engines.host_actor", "tpusim.frontends.files.graphs", "tpusim.frontends.scenario")
_REAP_SECONDS = 0.2
_CRASH_MARK = "crashed"


class ForkServer:
    """The parent's handle. Requests queue up while the server is still importing."""

    def __init__(self, folder: Path) -> None:
        address, self._folder = str(folder / "forks"), folder
        self.client_words = [str(Path(__file__).with_name("fork_client.py")), address]
        # Older releases read these at import, before any fork. A worker with no job takes the first that comes.
        for_all_workers = {"RAY_JOB_ID": "ffffffff", "RAY_RAYLET_PID": str(os.getpid())}
        with socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN) as listener:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(folder)],
                env=os.environ | for_all_workers,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Out of reach of the terminal's signals.
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_seen_a_crash(self) -> bool:
        return (self._folder / _CRASH_MARK).exists()

    def stop(self) -> None:
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGCONT)
            self._process.communicate(b".")  # Closing is not enough: a fork of the parent may hold the pipe too.


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _serve(listener: socket.socket, folder: str) -> socket.socket:
    """It returns only in a fork, with that fork's client."""
    children = set()
    while sys.stdin not in (ready := select.select([sys.stdin, listener], [], [], _REAP_SECONDS)[0]):
        if ready:
            client, _ = listener.accept()
            if not (child := os.fork()):
                return client
            os.setpgid(child, child)
            children.add(child)
            client.close()
        while children and (outcome := os.waitpid(-1, os.WNOHANG))[0]:
            ended, status = outcome
            children.remove(ended)
            _kill_group(ended)
            if status:
                with suppress(OSError):
                    Path(folder, _CRASH_MARK).touch()
    listener.close()
    for child in children:
        _kill_group(child)
    for child in children:
        os.waitpid(child, 0)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _take_place_of(client: socket.socket) -> None:
    _, descriptors, _, _ = socket.recv_fds(client, 1, 3)
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    with client.makefile("rb") as request:
        sys.argv, environment = marshal.load(request)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


def _main() -> None:
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()  # A collection in a fork would otherwise copy every page.
    gc.enable()
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        client = _serve(listener, sys.argv[2])
    _take_place_of(client)


if __name__ == "__main__":
    _main()
