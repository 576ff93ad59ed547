import json
import os
import platform
import subprocess
import sys

import pytest

# Page faults of a thread that fills 8 MB for the second time, and the process's resident pages once that has ended.
PROGRAM = """
import ctypes, json, resource, sys, threading
from tpusim.devices.executors.allocator import keep_freed_memory_of_thread

libc, faults = ctypes.CDLL(None), []
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()

def work():
    if sys.argv[1] == "keep":
        keep_freed_memory_of_thread()
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        buffer = libc.malloc(8_000_000)
        ctypes.memset(buffer, 1, 8_000_000)
        libc.free(buffer)
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

before = resident()
(thread := threading.Thread(target=work)).start()
thread.join()
print(json.dumps([faults[1], resident() - before]))
"""


def faults_and_growth(choice):
    environment = {**os.environ, "MALLOC_TRIM_THRESHOLD_": "131072"}  # As tf.data sets it.
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, choice], env=environment))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_a_thread_keeps_freed_memory_until_it_ends():
    (plain_faults, _), (faults, growth) = map(faults_and_growth, ("plain", "keep"))
    assert faults * 10 < plain_faults
    assert growth < 4_000_000
