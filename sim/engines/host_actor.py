"""Host 0 as a Ray actor. It is on the caller's machine, and a job runs on its main thread, as under `python`."""

import atexit
import gc
import io
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count
from multiprocessing.connection import Listener
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from tpusim.channels.faults import Fault
from tpusim.devices.actors.cores import RayCores
from tpusim.devices.actors.output import Capture, Output
from tpusim.devices.actors.placement import Placement
from tpusim.devices.actors.relay import Surroundings, become_host
from tpusim.devices.faults import InputError
from tpusim.engines import run_on_session
from tpusim.engines.caller_link import Done, Handled, Link, Recorded, Stranded, WantsInput
from tpusim.engines.ray_instance import STOP_SIGNALS
from tpusim.harness import Harness, Track
from tpusim.session import Session, core_options
from tpusim.settings import Settings

_STATUS_SECONDS = 0.25
_NOTICE_SECONDS = 3  # How long a job has to come upon a lost device by itself.


class Outcome(NamedTuple):
    result: Any
    error: BaseException | None = None


def exit_politely(session: Session) -> None:
    """The actor is about to be killed, so do what Python would at its end: a script's files may be unflushed."""
    atexit.unregister(ray.shutdown)
    atexit._run_exitfuncs()
    gc.collect()


class _CallersInput(io.RawIOBase):
    """The caller reads its standard input only when asked, so a script that reads none leaves it alone."""

    def __init__(self, link: Link, is_terminal: bool) -> None:
        self.chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._link, self._is_terminal = link, is_terminal

    def readable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._is_terminal

    def readinto(self, buffer: Any) -> int:
        self._link.send(WantsInput(len(buffer)))
        data = self.chunks.get()
        buffer[: len(data)] = data
        return len(data)


class HostActor:
    def __init__(self, settings: Settings, placement: Placement, key: bytes) -> None:
        become_host(0, placement, settings.seed)
        self._settings, self._placement = settings, placement
        self._listener = Listener(("127.0.0.1", 0), authkey=key)
        self._tracks = count()
        self._handled = Handled(frozenset())
        self._busy_since: float | None = None

    def address(self) -> Any:
        return self._listener.address

    def attach(self, is_recorded: bool, terminals: frozenset[int]) -> None:
        """Take the caller's connection, and with it the caller's standard streams."""
        with self._listener:
            self._link = Link(self._listener.accept())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._input = _CallersInput(self._link, 0 in terminals)
        sys.stdin = io.TextIOWrapper(io.BufferedReader(self._input), "utf-8")
        self._capture = Capture(self._send_output, terminals)
        tpu = self._placement.packing.tpu
        self._cores = RayCores(core_options(self._settings, tpu), self._placement)
        harness = Harness(self if is_recorded else None).for_session(self._settings, tpu, self._cores)
        self._session = Session(self._settings, tpu, self._cores, harness)
        threading.Thread(target=self._attend, daemon=True).start()

    def open_track(self) -> Track:
        """Records go to the caller as they are made, so the file outlives this process."""
        track = next(self._tracks)
        return lambda data, compress: self._link.send(Recorded(track, data, compress))

    def call(self, call: bytes, surroundings: Surroundings) -> bytes:
        """Both ways it is a pickle of our own: the call may name the caller's modules, and arrays that Ray unpickles
        are views of an object store that the caller outlives."""
        self._busy_since = time.monotonic()
        try:
            surroundings.enter()
            job, args, kwargs = cloudpickle.loads(call)
            outcome = Outcome(run_on_session(self._session, job, *args, **kwargs))
        except InputError as error:
            outcome = Outcome(None, InputError(str(error)))
        except (Fault, KeyboardInterrupt, SystemExit) as error:
            outcome = Outcome(None, error)
        finally:
            self._busy_since = None
            self._capture.drain()
            self._link.send(Done())
        data: bytes = cloudpickle.dumps(outcome)  # type: ignore[no-untyped-call]
        return data

    def _send_output(self, output: Output) -> None:
        self._announce_handlers()  # Whoever sees "ready" printed may send a signal at once.
        self._link.send(output)

    def _announce_handlers(self) -> None:
        defaults = (signal.SIG_DFL, signal.default_int_handler)
        handled = Handled(frozenset(number for number in STOP_SIGNALS if signal.getsignal(number) not in defaults))
        if handled != self._handled:
            self._handled = handled
            self._link.send(handled)

    def _attend(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                event = self._link.receive(_STATUS_SECONDS)
                if isinstance(event, bytes):
                    self._input.chunks.put(event)
                elif isinstance(event, int):
                    signal.pthread_kill(threading.main_thread().ident or 0, event)
                elif (since := self._busy_since) is not None:
                    self._tell_status(since)

    def _tell_status(self, busy_since: float) -> None:
        self._announce_handlers()
        self._link.send(self._session.status())
        loss = self._cores.watch.loss
        if loss and time.monotonic() > max(loss.noticed_at, busy_since) + _NOTICE_SECONDS:
            # The recording lacks what this step has done so far, so no replay would reach the digests.
            self._link.send(Stranded(loss.fault(), replace(self._session.report(), digest="", timing_digest="")))
