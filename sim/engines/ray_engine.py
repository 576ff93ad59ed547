"""The hosts and the cores in Ray actors."""

import os
import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client
from pickle import PicklingError
from typing import Any, cast

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError

from tpusim.devices.actors.output import Output, Printer
from tpusim.devices.actors.relay import Surroundings
from tpusim.devices.faults import DeviceLost, InputError
from tpusim.devices.hardware.slices import Slice
from tpusim.engines import Result
from tpusim.engines.caller_link import Done, Handled, Link, Recorded, Stranded, WantsInput
from tpusim.engines.host_actor import HostActor, exit_politely
from tpusim.engines.ray_instance import handling, placed_on_ray
from tpusim.harness import Harness
from tpusim.report import Report, with_fault
from tpusim.session import Session, Status
from tpusim.settings import Settings

_SILENCE_SECONDS = 1.0
_HOST_DIED = (
    "The process of host 0 died.\n"
    "  fix: check whether its machine was stopped or ran out of memory, or a callback crashed."
)


class RayEngine:
    def __init__(self, settings: Settings, tpu: Slice, harness: Harness) -> None:
        self._harness = harness
        self._tracks = [harness.open_track()]
        self._last_report = Report(tpu=tpu.name, engine=settings.engine)
        self._ended_by: DeviceLost | InputError | None = None
        self._status = Status(0, 0.0, 0, 0)
        self._printer = Printer()
        self._cleanup = ExitStack()
        try:
            self._start(settings, tpu)
        except (RayActorError, EOFError, ConnectionError):
            self._ended_by = DeviceLost(_HOST_DIED)
        except BaseException:
            self._cleanup.close()
            raise

    def _start(self, settings: Settings, tpu: Slice) -> None:
        placement, key = self._cleanup.enter_context(placed_on_ray(settings, tpu)), secrets.token_bytes(32)
        self._host = placement.start(HostActor, 0, settings, placement, key)
        address = self._host.address.remote()
        attached = self._host.attach.remote(self._harness.is_recorded, frozenset(filter(os.isatty, range(3))))
        self._link = Link(Client(ray.get(address), authkey=key))
        self._cleanup.callback(self._link.close)
        ray.get(attached)

    def call(self, job: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        if self._ended_by:
            raise self._ended_by
        try:
            call = cloudpickle.dumps((job, args, kwargs))  # type: ignore[no-untyped-call]
        except (TypeError, PicklingError) as error:
            raise InputError(
                f"A host callback holds something that cannot be sent to the host's actor: {error}."
            ) from None
        # This stands only if we leave early. The host would then answer a later call after this one, if ever.
        self._ended_by = InputError("The simulator was interrupted in the middle of a step. Make a new one.")
        try:
            answer = self._host.call.remote(call, Surroundings.here())
            self._follow(answer)
        except DeviceLost as lost:
            self._ended_by = lost
            self._cleanup.close()
            raise
        self._ended_by = None
        try:
            result, raised = cloudpickle.loads(ray.get(answer))
        except RayActorError:
            raise DeviceLost(_HOST_DIED) from None
        if raised:
            raise raised
        return cast(Result, result)

    def _follow(self, answer: Any) -> None:
        with ExitStack() as forwarding:
            while not isinstance(event := self._next_event(answer), Done):
                match event:
                    case Output():
                        self._printer.write(event)
                    case Recorded():
                        while event.track >= len(self._tracks):
                            self._tracks.append(self._harness.open_track())
                        self._tracks[event.track](event.data, event.compress)
                    case Status():
                        self._status = event
                    case Handled():
                        forwarding.close()
                        forwarding.enter_context(handling(event.numbers, lambda number, _: self._link.send(number)))
                    case WantsInput():
                        threading.Thread(target=self._send_input, args=event, daemon=True).start()
                    case Stranded():
                        self._last_report = event.report
                        raise event.lost

    def _next_event(self, answer: Any) -> object:
        try:
            event = self._link.receive(_SILENCE_SECONDS)
            if event is None and ray.wait([answer], timeout=0)[0]:
                ray.get(answer)  # A child of the script can keep a dead host's socket open.
        except (EOFError, OSError, RayActorError):
            raise DeviceLost(_HOST_DIED) from None
        return event

    def _send_input(self, size: int) -> None:
        data = b""
        with suppress(OSError):  # Without a standard input, the script finds its end at once.
            data = os.read(0, size)
        with suppress(OSError):
            self._link.send(data)

    def status(self) -> Status:
        return self._status

    def report(self) -> Report:
        if isinstance(self._ended_by, InputError):
            return self._last_report
        try:
            return self.call(Session.report)
        except DeviceLost as lost:
            return with_fault(self._last_report, lost)

    def close(self) -> None:
        with self._cleanup, suppress(DeviceLost, InputError):
            self.call(exit_politely)
            self._ended_by = InputError("The simulator is closed.")
