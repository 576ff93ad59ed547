"""Real Ray nodes on loopback, and the processes that a command starts."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

PATIENCE_SECONDS = 240


def wait_until(condition, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descendants(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def command_line(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def listening_addresses(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("inet")
            addresses |= {each.laddr.ip for each in sockets if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}
    return addresses


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Cluster:
    """Each node is a process tree of its own. Whoever joins needs `environment`, which holds the token."""

    def __init__(self, folder, **environment):
        # Not at the top: a node may have no tpusim.
        from tpusim.runtime.engines.ray_settings import quiet_environment

        self.address = f"127.0.0.1:{free_port()}"
        self.environment = os.environ | quiet_environment(folder) | {"PYTHONUNBUFFERED": "1", "RAY_TMPDIR": str(folder)}
        self.environment |= environment
        self.nodes = []
        self._folder = folder

    def add_node(self, *, forking, **environment):
        """A forking node starts its workers as the embedded instance does, which is several times as fast."""
        log = self._folder / f"node{len(self.nodes)}.log"
        with log.open("w") as output:
            node = subprocess.Popen(
                [sys.executable, "-P", __file__, self.address, "worker" if self.nodes else "head", "fork" * forking],
                env=self.environment | environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.nodes.append(node)
        wait_until(lambda: "it is up" in log.read_text() or node.poll() is not None, "a node is up")
        assert node.poll() is None, log.read_text()
        return node

    def kill_node(self, node):
        """All its processes at once, as when the machine is switched off."""
        for process in descendants(node.pid) if node.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.kill()
        node.communicate()

    def actors(self):
        processes = (process for node in self.nodes if node.poll() is None for process in descendants(node.pid))
        return [process for process in processes if command_line(process).startswith(("ray::Host", "ray::Core"))]


@contextmanager
def running_cluster(nodes, *, forking=True, **environment):
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder), **environment)
        try:
            for _ in range(nodes):
                cluster.add_node(forking=forking)
            yield cluster
        finally:
            for node in cluster.nodes:
                cluster.kill_node(node)


def _run_node(address, role, forking):
    """As `ray start` does, which itself takes a second node only if it may look for a public address."""
    from ray._private.node import Node  # Not at the top: Ray takes some of its settings when it is first imported.
    from ray._private.parameter import RayParams

    where = {"gcs_server_port": int(address.partition(":")[2])} if role == "head" else {"gcs_address": address}
    sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200 << 20}
    ports = {"min_worker_port": 0, "max_worker_port": 0}
    parameters = RayParams(no_monitor=True, include_log_monitor=False, **where, **sizes, **ports)
    starting = patch.object(Node, "start_api_server")
    if forking:
        from tpusim.runtime.engines.fork_server import ForkServer
        from tpusim.runtime.engines.ray_private import lean_daemons

        forks = ForkServer(Path(tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"])))
        starting = lean_daemons(forks.client_words, lambda kind, process: None)
    with starting:
        Node(parameters, head=role == "head")
    print("it is up", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _run_node(*sys.argv[1:])
