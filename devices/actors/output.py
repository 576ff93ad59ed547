"""What an actor prints, on its way to the user. Ray's own forwarding would prefix and fold the lines."""

import codecs
import io
import os
import select
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, NamedTuple

STDOUT, STDERR = 1, 2


class Output(NamedTuple):
    stream: int
    data: str | bytes  # Text is encoded only where it is shown. Bytes stay as they are.


class Printer:
    def __init__(self) -> None:
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in (STDOUT, STDERR)}

    def write(self, output: Output) -> None:
        stream, data = sys.stdout if output.stream == STDOUT else sys.stderr, output.data
        if stream is None:
            return
        if isinstance(data, str):
            try:
                stream.write(data)
            except UnicodeEncodeError as error:
                stream.write(data.encode(error.encoding, "backslashreplace").decode(error.encoding))
        elif hasattr(stream, "buffer"):
            stream.write("")  # A progress line gives way.
            stream.flush()
            stream.buffer.write(data)
        else:
            stream.write(self._decoders[output.stream].decode(data))
        stream.flush()


class Capture:
    """From now on, all that this process prints goes to `sink`.

    Python's streams go there directly, which keeps the order between the two. The descriptors are taken too, so that
    native code and child processes are heard.
    """

    def __init__(self, sink: Callable[[Output], None], terminals: Container[int] = ()) -> None:
        self._sink, self._owner = sink, os.getpid()
        self._lock = threading.RLock()
        self._pipes: dict[int, int] = {}
        for stream in (STDOUT, STDERR):
            reading, writing = os.pipe()
            os.dup2(writing, stream)
            os.close(writing)
            os.set_blocking(reading, False)
            self._pipes[reading] = stream
        sys.stdout, sys.stderr = (_Text(self, stream, stream in terminals) for stream in (STDOUT, STDERR))
        threading.Thread(target=self._pump, daemon=True).start()

    def drain(self) -> None:
        with self._lock:
            for pipe, stream in self._pipes.items():
                with suppress(BlockingIOError):
                    if data := os.read(pipe, 1 << 20):
                        self._sink(Output(stream, data))

    def write(self, output: Output) -> int:
        if os.getpid() != self._owner:
            stream, data = output
            return os.write(stream, data if isinstance(data, bytes) else data.encode(errors="backslashreplace"))
        with self._lock:
            self.drain()
            self._sink(output)
        return len(output.data)

    def _pump(self) -> None:
        with suppress(OSError):
            while select.select(list(self._pipes), [], []):
                self.drain()


class _Text(io.TextIOWrapper):
    def __init__(self, capture: Capture, stream: int, is_terminal: bool) -> None:
        super().__init__(_Stream(capture, stream, is_terminal), "utf-8", "backslashreplace", write_through=True)
        self._capture, self._stream = capture, stream

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # Libraries tell a text stream from a binary one by this.
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._capture.write(Output(self._stream, str.__str__(text)))  # The caller may not know a subclass.
        return len(text)


class _Stream(io.RawIOBase):
    def __init__(self, capture: Capture, stream: int, is_terminal: bool) -> None:
        self._capture, self._stream, self._is_terminal = capture, stream, is_terminal
        self.name = "<stdout>" if stream == STDOUT else "<stderr>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, data: Any) -> int:
        return self._capture.write(Output(self._stream, bytes(data)))
