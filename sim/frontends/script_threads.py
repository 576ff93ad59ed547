"""A script's threads are part of its run: it ends when they do, and fails if one of them does."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOOK_SECONDS = 0.02
_POOLS = "concurrent.futures."


@contextmanager
def catching_thread_errors(on_error: Callable[[BaseException], None]) -> Iterator[None]:
    def hook(uncaught: threading.ExceptHookArgs) -> None:
        if uncaught.exc_value and not isinstance(uncaught.exc_value, SystemExit):
            on_error(uncaught.exc_value)

    previous, threading.excepthook = threading.excepthook, hook
    try:
        yield
    finally:
        threading.excepthook = previous


def wait_for_threads(older: set[threading.Thread]) -> None:
    """For those that Python would wait for at its exit. Otherwise they would go on without the simulator."""
    idle_before: set[threading.Thread] = set()
    while threads := {each for each in threading.enumerate() if not each.daemon} - older:
        idle = set(filter(_waits_for_work, threads))
        if threads == idle == idle_before:  # Twice, since a pool's thread also looks idle between two tasks.
            return
        idle_before = idle
        next(iter(threads - idle or threads)).join(_LOOK_SECONDS)


def _waits_for_work(thread: threading.Thread) -> bool:
    """The threads of an executor that was left open end only when Python does."""
    if type(thread).__module__.startswith(_POOLS):
        return True
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and frame.f_globals["__name__"].startswith(_POOLS) and frame.f_code.co_name == "_worker"
