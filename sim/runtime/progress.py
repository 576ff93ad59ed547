"""A line on the terminal that shows how far a long run has come."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from tpusim.report.text import counted, format_seconds
from tpusim.runtime.session import Status

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.25
_ERASE = "\r\x1b[K"


class _Line:
    """It gives way to anything else that is printed."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._lock = threading.RLock()
        self._is_shown = False
        self._is_free = True  # False while the program's own last line is unfinished.

    def show(self, text: str) -> None:
        with self._lock:
            if self._is_free:
                print(_ERASE, text, sep="", end="", file=self._terminal, flush=True)
                self._is_shown = True

    def write(self, stream: TextIO, text: str) -> int:
        with self._lock:
            if self._is_shown:
                print(_ERASE, end="", file=self._terminal, flush=True)
                self._is_shown = False
            if text and stream.isatty():
                self._is_free = text.endswith("\n")
            return stream.write(text)


class _Sharing:
    """A stream that shares the terminal with the line."""

    def __init__(self, stream: TextIO, line: _Line) -> None:
        self._stream, self._line = stream, line

    def write(self, text: str) -> int:
        return self._line.write(self._stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def showing_progress(status: Callable[[], Status | None]) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    line, ended, started = _Line(sys.stderr), threading.Event(), time.monotonic()

    def refresh() -> None:
        ended.wait(_QUIET_SECONDS)
        while not ended.wait(_REFRESH_SECONDS):
            line.show(f"tpusim: {_describe(status())} ({time.monotonic() - started:.0f} s)")

    thread = threading.Thread(target=refresh, daemon=True)
    thread.start()
    try:
        with (
            redirect_stdout(cast(TextIO, _Sharing(sys.stdout, line))),
            redirect_stderr(cast(TextIO, _Sharing(sys.stderr, line))),
        ):
            yield
    finally:
        ended.set()
        thread.join()
        line.write(sys.stderr, "")


def _describe(status: Status | None) -> str:
    if status is None or not (status.launches or status.step):
        return "starting"
    step = f"step {status.step} of {status.steps}, " if status.steps > 1 else ""
    return f"{step}{counted(status.launches, 'launch')}, {format_seconds(status.simulated_seconds)} simulated"
