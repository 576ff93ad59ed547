"""A Ray instance of our own, which talks to nothing beyond loopback and leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import ray

from tpusim.devices.actors.environment import environment_of
from tpusim.devices.actors.liveness import LOOK_SECONDS, SILENT_LOOKS, LocalProcess, Trouble, stopped_among
from tpusim.runtime.engines.addresses import EMBEDDED_FOLDER
from tpusim.runtime.engines.fork_server import ForkServer
from tpusim.runtime.engines.ray_private import (
    lean_daemons,
    settings_of_now,
    start_head,
    unfit,
    without_waiting_for_daemons,
)
from tpusim.runtime.engines.ray_settings import NEVER, for_any_connection, quiet_environment, without_rays
from tpusim.runtime.engines.sentry import Sentry, Vital

_CONFIG = {
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "prestart_worker_first_driver": False,  # `ray.init` would wait for those workers, with the interpreter lock.
    "task_events_report_interval_ms": 0,
    "worker_maximum_startup_concurrency": 16,
    "worker_niceness": 0,
    # Ctrl-Z suspends the caller and the daemons, but not the actors. None may give up on another meanwhile.
    "grpc_keepalive_time_ms": int(NEVER),
    "grpc_client_keepalive_time_ms": int(NEVER),
    "health_check_failure_threshold": int(NEVER),
}
_DAEMON_NAMES = {"gcs_server": "GCS server", "raylet": "raylet"}
_HEAD = "the Ray head that tpusim started"
_REMEDY = "check whether this machine ran out of memory, or something such as `ray stop` ended it, and run again."


class _Workers:
    """A worker that is suspended before it has an actor's name would hold that actor's start up for ever."""

    def __init__(self, forks: ForkServer) -> None:
        self._server = psutil.Process(forks.pid)
        self._looks = 0
        self._stopped: set[int] = set()

    def look(self) -> Trouble | None:
        """It is slower than the watch over the actors, which can name the devices."""
        self._looks += 1
        with suppress(psutil.Error):
            self._stopped = stopped_among(self._stopped)
            if self._looks % SILENT_LOOKS == 0:
                if self._stopped:
                    return Trouble.STOPPED
                self._stopped = stopped_among(child.pid for child in self._server.children())
        return None


class EmbeddedRay:
    def __init__(self, sentry: Sentry) -> None:
        parent, prefix = os.path.split(EMBEDDED_FOLDER)
        self._folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        self._sentry = sentry
        self._daemons: list[subprocess.Popen[bytes]] = []
        self._forks: ForkServer | None = None
        self._settings = ExitStack()

    def start(self) -> None:
        with environment_of(without_rays(os.environ) | for_any_connection() | quiet_environment(self._folder)):
            self._settings.enter_context(settings_of_now())
            self._forks = forks = ForkServer(self._folder)
            self._sentry.vitals += [
                Vital(f"The fork server of {_HEAD}", LocalProcess(forks.pid).look, _REMEDY),
                Vital(f"A worker process of {_HEAD}", _Workers(forks).look, _REMEDY),
            ]
            with lean_daemons(forks.client_words, self._add_daemon):
                folder = self._folder / "ray"  # Ray opens its folder to all users. Ours stays private.
                self._sentry.wait_for(lambda: start_head(folder, _CONFIG), stays=True)
        self._try_a_worker(forks)

    def kill(self) -> None:
        """It calls nothing of Ray's, so a signal handler may use it."""
        for daemon in self._daemons:
            daemon.kill()
        for daemon in self._daemons:
            daemon.wait()
        if self._forks:
            self._forks.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def stop(self, disconnect: Callable[[], None]) -> None:
        for daemon in self._daemons:
            daemon.send_signal(signal.SIGCONT)  # Disconnecting waits for them.
        with self._settings:
            try:
                if self._daemons:
                    with without_waiting_for_daemons():
                        disconnect()
            finally:
                self.kill()

    def _try_a_worker(self, forks: ForkServer) -> None:
        """Ray would go on for ever replacing workers that crash as they start."""
        answer = self._sentry.wait_for(ray.remote(lambda: None).remote)
        while not ray.wait([answer], timeout=LOOK_SECONDS / 2)[0]:
            self._sentry.check()
            if forks.has_seen_a_crash:
                raise unfit("its processes fail as they start")

    def _add_daemon(self, kind: str, daemon: subprocess.Popen[bytes]) -> None:
        self._daemons.append(daemon)
        name = f"The {_DAEMON_NAMES.get(kind, kind)} of {_HEAD}"
        self._sentry.vitals.append(Vital(name, LocalProcess(daemon.pid).look, _REMEDY))
