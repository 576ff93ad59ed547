"""A machine with several hosts, driven directly, and small programs for it."""

from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from support.costs import f32, program
from tpusim.devices.builder import control
from tpusim.devices.compiler.executable import compile_module
from tpusim.devices.core.protocol import Stream
from tpusim.devices.hardware.slices import find_slice
from tpusim.devices.hlo.participants import Grid
from tpusim.devices.machine.injection import Injector
from tpusim.devices.machine.machine import Machine
from tpusim.devices.machine.requests import Assignment, Launch
from tpusim.devices.machine.scheduler import Scheduler
from tpusim.recording.container import RecordingWriter
from tpusim.recording.recorder import Recorder
from tpusim.report.report import ledger_report, with_fault
from tpusim.runtime.engines.caller import open_cores
from tpusim.support.settings import Settings

TPU = find_slice("v4-16")  # Two hosts, with four cores each.
OWNERS = tuple(device.host for device in TPU.devices)
ALL = tuple(range(TPU.num_devices))
OF_HOST = [tuple(core for core in ALL if OWNERS[core] == host) for host in (0, 1)]
FIRST = frozenset({0})


def compiled(function, cores=1):
    """Of one float32[2]."""
    return compile_module(program(function, f32(2)), Grid(cores), TPU, executor="numpy", precision="exact")


def summing():
    return compiled(lambda x: control.all_reduce(x, "add", (ALL,)), len(ALL))


def fed():
    return compiled(lambda x: x + control.infeed(x.builder, f32(2)))


def pair(value):
    return np.full(2, value, np.float32)


def launch(machine, executable, arguments, place="step", cores=(), stream=Stream.TENSOR_CORE, services=(), scope=None):
    """`arguments` has one for each core that this host gives the program to."""
    assignments = [Assignment(core, executable, [each], FIRST, FIRST) for core, each in arguments.items()]
    at = machine.now(OWNERS[assignments[0].core])
    return Launch(at, assignments, scope or machine.new_scope(), place, stream, services, cores)


def own_part(machine, executable, host, place="step"):
    """Each core brings ten to the power of its number, so that a sum shows who took part."""
    return launch(machine, executable, {core: pair(10**core) for core in OF_HOST[host]}, place, ALL)


def values(results):
    return [float(mirrors[0].value[0]) for mirrors in results]


@contextmanager
def two_hosts(engine="local", record=None, faults=()):
    settings = Settings(TPU.name, engine=engine, faults=faults)
    with open_cores(settings, TPU) as cores, closing(RecordingWriter(record)) if record else nullcontext() as writer:
        recorder = Recorder(writer.open_track(), settings, TPU, cores) if record else None
        machine = Machine(TPU, cores, Scheduler(), Injector(faults, TPU, 0), recorder, OWNERS)
        machine.ending = None
        yield machine
        report = ledger_report(machine.ledger, cores, TPU.name, engine, machine.host_seconds)
        machine.report = with_fault(replace(report, waits=tuple(wait.edge for wait in machine.waits)), machine.ending)
        if record:
            writer.finish(machine.report)
