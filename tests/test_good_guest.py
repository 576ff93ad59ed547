"""As a library, tpusim leaves its caller's process as it found it. Each case runs this file in a process of its own."""

import faulthandler
import gc
import json
import logging
import os
import platform
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import tpusim

STEP = """
import numpy as np, tpusim

with tpusim.Simulator({choices}) as sim:
    # Large enough for the threads and the allocator settings of heavy programs.
    tpusim.replicate(sim, replicas=2)(lambda x: tpusim.cross_replica_sum(x @ x))(np.ones((2, 999, 999), np.float32))
"""
NUMPY, RAY = "executor='numpy'", "executor='numpy', cores_per_actor=8"
_THREADS_SECONDS = 20  # One that was told to end may take a moment.


def loggers():
    found = {"": logging.root} | logging.root.manager.loggerDict
    return {name: each for name, each in found.items() if isinstance(each, logging.Logger)}


def snapshot():
    umask = os.umask(0)
    os.umask(umask)
    tiny = np.array([1e-40], np.float32)
    state = {
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "faulthandler": faulthandler.is_enabled(),
        "sys.path": sys.path,
        "sys.meta_path": sys.meta_path,
        "sys.argv": sys.argv,
        "__main__": id(sys.modules["__main__"]),
        "streams": [id(stream) for stream in (sys.stdin, sys.stdout, sys.stderr)],
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.gettrace(), sys.getprofile()),
        "logging": (logging.getLogRecordFactory(), logging.getLoggerClass(), logging.root.manager.disable),
        "warnings": ([each for each in warnings.filters if each[2].__module__ == "builtins"], warnings.showwarning),
        "recursion limit": sys.getrecursionlimit(),
        "thread settings": (sys.getswitchinterval(), threading.stack_size()),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks),
        "cwd": os.getcwd(),
        "umask": umask,
        "NumPy settings": (np.geterr(), np.get_printoptions()),
        "NumPy random state": hash(str(np.random.get_state(legacy=False)) + np.random.get_state()[1].tobytes().hex()),
        "random state": hash(random.getstate()),
        "BLAS threads": [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"],
        "subnormals": (tiny * np.float32(0.5)).view(np.uint32),
        "threads": [thread.name for thread in threading.enumerate()],
    }
    state |= {f"${name}": value for name, value in os.environ.items()}
    state |= {name: resource.getrlimit(getattr(resource, name)) for name in dir(resource) if "RLIMIT_" in name}
    state |= {f"logger {name}": (each.level, each.propagate, each.handlers) for name, each in loggers().items()}
    return {name: repr(value) for name, value in state.items()}


def changes_by(source):
    """A newly imported library may make loggers of its own, and filter warnings of its own classes."""
    tuned = []
    sys.addaudithook(lambda event, arguments: event == "ctypes.dlsym" and tuned.append(arguments[1]))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1000, hard), hard))  # Ray raises one that is below the hard limit.
    before = snapshot()
    exec(source, {"tpusim": tpusim})
    deadline = time.monotonic() + _THREADS_SECONDS
    while threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.05)
    after = snapshot()
    names = before.keys() | {name for name in after if not name.startswith("logger ")}
    pairs = {name: (before.get(name), after.get(name)) for name in names}
    changes = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    return changes | ({"mallopt": "called"} if "mallopt" in tuned else {})


def in_a_new_process(folder, source, **options):
    command = [sys.executable, "-P", __file__, source]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "changes.json").read_text())


@pytest.mark.parametrize("choices", [NUMPY, RAY], ids=["local", "ray"])
def test_a_simulator_changes_nothing(tmp_path, choices):
    assert in_a_new_process(tmp_path, STEP.format(choices=choices)) == {}


@pytest.mark.parametrize("choices", [NUMPY, RAY], ids=["local", "ray"])
def test_running_a_script_changes_nothing(tmp_path, choices):
    (tmp_path / "step.py").write_text(STEP.format(choices=""))
    assert in_a_new_process(tmp_path, f"assert tpusim.run('step.py', {choices}).ok") == {}


def test_joining_a_cluster_changes_nothing(tmp_path):
    from support.ray_nodes import running_cluster  # Not at the top: the new process cannot find it.

    with running_cluster(nodes=1) as cluster:
        source = STEP.format(choices=f"{RAY}, address={cluster.address!r}")
        assert in_a_new_process(tmp_path, source, env=cluster.environment) == {}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_the_command_tunes_the_allocator_of_its_own_process(tmp_path):
    (tmp_path / "step.py").write_text(STEP.format(choices=NUMPY))
    assert "mallopt" in in_a_new_process(tmp_path, "from tpusim.cli import main; assert not main(['run', 'step.py'])")


if __name__ == "__main__":
    Path("changes.json").write_text(json.dumps(changes_by(sys.argv[1])))
