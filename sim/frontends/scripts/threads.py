"""A script's threads are part of its run: it ends when they do, and fails if one of them does."""

import gc
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from multiprocessing.pool import ApplyResult
from typing import Any, TypeAlias

from tpusim.channels.faults import Fault
from tpusim.pjrt.errors import as_raised
from tpusim.support.patching import replacing, wrapping

OnError: TypeAlias = Callable[[BaseException], None]
_LOOK_SECONDS = 0.02
_UNWINDING_SECONDS = 1
_OTHERS_MAX = 3
_POOLS = "concurrent.futures."


@contextmanager
def catching_thread_errors(on_error: OnError) -> Iterator[None]:
    """Whatever hook the script sets for them, too. One that outlives the block ends quietly, as its TPU has gone."""
    failed: list[threading.Thread] = []
    is_over = False

    def start(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        run = thread.run

        def watched() -> None:
            try:
                run()
            except BaseException as error:
                if is_over:
                    return
                if not isinstance(error, SystemExit):
                    failed.append(thread)
                    on_error(error)
                raise
            finally:
                del vars(thread)["run"]

        vars(thread)["run"] = watched
        original(thread)

    def unraisable(original: Callable[[Any], None], lost: Any) -> None:
        if _holds_a_fault(lost.exc_value):  # As from a thread of the `_thread` module.
            on_error(lost.exc_value)
        else:
            original(lost)

    with (
        wrapping(threading.Thread, "start", start),
        replacing(threading, "excepthook", lambda uncaught: None),
        wrapping(sys, "unraisablehook", unraisable),
    ):
        try:
            yield
        finally:
            is_over = True
        for thread in failed:  # One that reached the caller's own hook would be shown again.
            thread.join(_UNWINDING_SECONDS)


@contextmanager
def catching_unread_faults(on_error: OnError, on_other: OnError) -> Iterator[None]:
    """A pool or an event loop catches whatever ends a task. The script has caught it only once it has asked.

    `on_other` hears of the first few unread exceptions of a Future that are no fault of tpusim's.
    """
    unread: dict[object, BaseException] = {}

    def set_exception(original: Callable[..., None], future: Future[Any], exception: BaseException | None) -> None:
        if exception and (_holds_a_fault(exception) or len(unread) < _OTHERS_MAX):
            unread[future] = exception
        original(future, exception)

    def set_outcome(original: Callable[..., None], result: Any, index: int, outcome: tuple[bool, Any]) -> None:
        if not (outcome[0] or result._error_callback) and _holds_a_fault(outcome[1]):
            unread[result] = outcome[1]
        original(result, index, outcome)

    def ask(original: Callable[..., Any], holder: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return original(holder, *arguments, **keywords)
        finally:
            if holder.done() if isinstance(holder, Future) else holder.ready():
                unread.pop(holder, None)

    def never_retrieved(record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]) and _holds_a_fault(error):
            unread[record] = error
        return record not in unread

    with ExitStack() as stack:
        stack.enter_context(wrapping(Future, "set_exception", set_exception))
        for pooled in (ApplyResult, *ApplyResult.__subclasses__()):
            stack.enter_context(wrapping(pooled, "_set", set_outcome))
        for owner, name in ((Future, "result"), (Future, "exception"), (ApplyResult, "get")):
            stack.enter_context(wrapping(owner, name, ask))
        logging.getLogger("asyncio").addFilter(never_retrieved)
        stack.callback(logging.getLogger("asyncio").removeFilter, never_retrieved)
        yield
        if (tasks := sys.modules.get("asyncio.events")) and tasks._event_loop_policy:
            gc.collect()  # A task tells of its exception only as it is freed.
    for error in list(unread.values()):
        (on_error if _holds_a_fault(error) else on_other)(error)


def _holds_a_fault(error: BaseException | None) -> bool:
    return any(isinstance(as_raised(each), Fault) for each in (error, error and error.__cause__) if each)


def wait_for_threads(older: set[threading.Thread]) -> None:
    """For those that Python would wait for at its exit. To them, as there, the main thread has ended."""
    main = threading.main_thread()
    idle_before: set[threading.Thread] = set()
    with replacing(main, "is_alive", lambda: False), replacing(main, "join", lambda timeout=None: None):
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
