"""A Ray instance of our own, which talks to nothing beyond loopback and leaves nothing behind.

Ray has no public switches for most of this, so it takes private names.
"""

import logging
import os
import secrets
import shutil
import signal
import site
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import services
from ray._private.accelerators import get_all_accelerator_resource_names
from ray._private.node import Node

from tpusim.devices.actors.liveness import SILENT_LOOKS, LocalProcess, Trouble, stopped_among
from tpusim.runtime.engines.fork_server import ForkServer
from tpusim.runtime.engines.ray_settings import (
    NEVER,
    ON_LOOPBACK,
    environment_of,
    for_any_connection,
    replaced,
    settings_of_now,
    without_rays,
)
from tpusim.runtime.engines.sentry import Sentry, Vital

_CONFIG = {
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "task_events_report_interval_ms": 0,
    "worker_maximum_startup_concurrency": 16,
    "worker_niceness": 0,
    # Ctrl-Z suspends the caller and the daemons, but not the actors. None may give up on another meanwhile.
    "grpc_keepalive_time_ms": int(NEVER),
    "grpc_client_keepalive_time_ms": int(NEVER),
    "health_check_failure_threshold": int(NEVER),
}
_UNUSED_DAEMONS = ("start_api_server", "start_log_monitor", "start_monitor")
_FORKED_SCRIPTS = ("_private/workers/default_worker.py", "dashboard/agent.py", "_private/runtime_env/agent/main.py")
_DAEMON_NAMES = {"gcs_server": "GCS server", "raylet": "raylet"}
_HEAD = "the Ray head that tpusim started"
_REMEDY = "check whether this machine ran out of memory, or something such as `ray stop` ended it, and run again."


def quiet_environment(home: Path) -> dict[str, str]:
    """For Ray's daemons. Without this file in their HOME, they ask the cloud metadata servers where they are."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return ON_LOOPBACK | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
        "RAY_AUTH_MODE": "token",
        # Left to itself, Ray makes a token and announces it on the user's terminal.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def lean_daemons(forks: ForkServer, on_start: Callable[[str, subprocess.Popen[bytes]], None]) -> Iterator[None]:
    """A node started in this block forks its Python processes, and tells the kind and process of each daemon."""
    start_process = services.start_ray_process

    def start_forking(command: Sequence[str], *args: Any, **kwargs: Any) -> Any:
        for name in _FORKED_SCRIPTS:
            script = str(Path(ray.__file__).parent / name)
            forked = subprocess.list2cmdline([*forks.client_words, script])
            command = [word.replace(subprocess.list2cmdline([script]), forked) for word in command]
        started = start_process(list(command), *args, **kwargs)
        on_start(args[0], started.process)
        return started

    with ExitStack() as undo:
        undo.enter_context(replaced(services, "start_ray_process", start_forking))
        for name in _UNUSED_DAEMONS:
            undo.enter_context(replaced(Node, name, _do_nothing))
        yield


def _do_nothing(*args: object, **kwargs: object) -> None:
    return None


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
        # Socket paths are limited to about 100 bytes, which the user's own TMPDIR may use up.
        self._folder = Path(tempfile.mkdtemp(prefix="tpusim-", dir="/tmp"))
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
            with lean_daemons(forks, self._add_daemon):
                self._sentry.wait_for(self._init, stays=True)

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
                with replaced(Node, "kill_all_processes", _do_nothing):  # It waits for work that nobody needs.
                    disconnect()
            finally:
                self.kill()

    def _add_daemon(self, kind: str, daemon: subprocess.Popen[bytes]) -> None:
        self._daemons.append(daemon)
        name = f"The {_DAEMON_NAMES.get(kind, kind)} of {_HEAD}"
        self._sentry.vitals.append(Vital(name, LocalProcess(daemon.pid).look, _REMEDY))

    def _init(self) -> None:
        # Ray asks the cloud's metadata server about a TPU that it finds.
        accelerators = dict.fromkeys(set(get_all_accelerator_resource_names()) - {"GPU"}, 0.0)
        ray.init(
            address="local",
            num_cpus=2,  # Our actors claim none. This is how many workers Ray starts ahead.
            num_gpus=0,
            resources=accelerators,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(self._folder / "ray"),  # Ray opens its folder to all users. Ours stays private.
            _system_config=dict(_CONFIG),
        )
