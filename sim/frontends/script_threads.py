"""A script's threads are part of its run: it ends when they do, and fails if one of them does."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import wraps
from typing import Any

from tpusim.channels.faults import Fault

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


@contextmanager
def catching_unread_faults(on_error: Callable[[BaseException], None]) -> Iterator[None]:
    """An executor catches whatever ends a task. The script has caught it only once it has asked the future."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(future: Future[Any], *arguments: Any, **keywords: Any) -> Any:
            if method is methods["set_exception"]:
                unread.update((future, each) for each in arguments if isinstance(each, Fault))
                return method(future, *arguments, **keywords)
            try:
                return method(future, *arguments, **keywords)
            finally:
                if future.done():
                    unread.pop(future, None)

        return call

    unread: dict[Future[Any], Fault] = {}
    methods = {name: getattr(Future, name) for name in ("set_exception", "result", "exception")}
    for name, method in methods.items():
        setattr(Future, name, watched(method))
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(Future, name, method)
    for fault in list(unread.values()):
        on_error(fault)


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
