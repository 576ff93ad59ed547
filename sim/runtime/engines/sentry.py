"""The caller's watch over the Ray processes that the whole run depends on: the head, and the caller's own node."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import GetTimeoutError

from tpusim.channels.faults import DeviceLost
from tpusim.devices.actors.liveness import LOOK_SECONDS, Trouble
from tpusim.devices.actors.watch import REMEDIES

Result = TypeVar("Result")
_LAST_CHANCE_SECONDS = 2


class Vital(NamedTuple):
    """A process that the run cannot do without."""

    name: str
    look: Callable[[], Trouble | None]
    remedy_if_dead: str

    def fault(self, trouble: Trouble) -> DeviceLost:
        remedy = self.remedy_if_dead if trouble is Trouble.DIED else REMEDIES[trouble]
        return DeviceLost(f"{self.name} {trouble.value}.", remedy=remedy)


class Sentry:
    def __init__(self) -> None:
        self.vitals: list[Vital] = []
        self._loss: DeviceLost | None = None
        self._ended, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._run, name="tpusim-sentry", daemon=True).start()

    def check(self) -> None:
        if self._loss:
            raise self._loss.copy()

    def check_after_a_look(self) -> None:
        """For when something else has failed, which a lost daemon would explain."""
        self._ended.wait(2.5 * LOOK_SECONDS)
        self.check()

    def wait_for(
        self, function: Callable[[], Result], also_check: Callable[[], None] = lambda: None, *, stays: bool = False
    ) -> Result:
        """Ray's calls wait for a lost daemon for ever, deaf to signals. So `function` gets a thread to be left on.

        That thread `stays` until the sentry closes if it starts daemons, which Linux ends with their parent thread.
        """
        outcomes: queue.SimpleQueue[tuple[Result] | BaseException] = queue.SimpleQueue()

        def run() -> None:
            try:
                outcomes.put((function(),))
            except BaseException as error:
                outcomes.put(error)
            if stays:
                self._closed.wait()

        thread = threading.Thread(target=run, name="tpusim-ray-call", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no threads at exit.
            return function()
        while True:
            try:
                outcome = outcomes.get(timeout=LOOK_SECONDS)
            except queue.Empty:
                self.check()
                also_check()
            except BaseException:
                with suppress(queue.Empty):  # Ray must not be shut down under a call that is getting on.
                    outcomes.get(timeout=_LAST_CHANCE_SECONDS)
                raise
            else:
                if isinstance(outcome, BaseException):
                    raise outcome
                return outcome[0]

    def get(self, reference: Any) -> Any:
        """`ray.get`, for a value too small for the object store."""
        while True:
            self.check()
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=LOOK_SECONDS / 2)

    def close(self) -> None:
        self._ended.set()
        self._closed.set()

    def _run(self) -> None:
        while not self._ended.wait(LOOK_SECONDS):
            for vital in self.vitals.copy():
                if trouble := vital.look():
                    self._loss = vital.fault(trouble)
                    self._ended.set()
                    return
