"""The run that a script's simulators belong to. They take its defaults, and it closes them and reports on them."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tpusim.runtime.harness import Harness
from tpusim.runtime.progress import showing_progress
from tpusim.runtime.session import Status
from tpusim.runtime.simulation import Simulation
from tpusim.support.settings import Settings


@dataclass(eq=False)
class ScriptRun:
    defaults: Settings
    harness: Harness
    simulations: list[Simulation] = field(default_factory=list)
    has_called_a_verb: bool = False
    _dropped: deque[Simulation] = field(default_factory=deque)  # Finalisers may append at any time.

    def add(self, simulation: Simulation, owner: object) -> None:
        """It also closes those whose owners are gone, which frees their memory."""
        while self._dropped:
            self._dropped.popleft().close()
        self.simulations.append(simulation)
        weakref.finalize(owner, self._dropped.append, simulation).atexit = False

    @contextmanager
    def entered(self, *, show_progress: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_CURRENT.reset, _CURRENT.set(self))
            _RUNNING.append(self)
            stack.callback(_RUNNING.remove, self)
            stack.callback(self._close_all)
            if show_progress:
                stack.enter_context(showing_progress(self._status))
            yield

    def _status(self) -> Status | None:
        return self.simulations[-1].status() if self.simulations else None

    def _close_all(self) -> None:
        for simulation in self.simulations:
            simulation.close()


_CURRENT: ContextVar[ScriptRun | None] = ContextVar("script", default=None)
_RUNNING: list[ScriptRun] = []  # A thread that a script starts has no context, and belongs to the latest.


def current_run() -> ScriptRun | None:
    return _CURRENT.get() or (_RUNNING[-1] if _RUNNING else None)
