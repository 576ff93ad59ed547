"""The one way in which tpusim writes a file. What was there is lost only once the new file is whole."""

import os
import secrets
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from tpusim.channels.faults import InputError

_STANDARD_STREAMS = (1, 2)


def is_stream(path: Path) -> bool:
    """A device, a pipe, or wherever standard output goes. It is written to, and never replaced."""
    return os.path.exists(path) and (not os.path.isfile(path) or _standard_stream(path) is not None)


def check_writable(path: Path) -> None:
    """So that a long run does not end with nowhere to put its results."""
    with _blaming(path):
        target = Path(os.path.realpath(path))
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder.")
        if is_stream(path):
            return
        if not target.parent.is_dir():
            raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
        if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
            raise InputError(f"Cannot write {path}: it, or its folder, is read-only.")
        if target.exists():
            with target.open("ab") as file:
                _lock(file, path)


class Replacement:
    """A file on its way to a path. Closing it without `keep` leaves the path as it was.

    It is written under a hidden name. One that should outlive a killed process is written `in_place`, and then it is
    the older file that waits under the hidden name.
    """

    def __init__(self, path: Path, *, in_place: bool = False) -> None:
        self.is_stream = is_stream(path)
        self._path, self._target = path, Path(os.path.realpath(path))
        self._draft: Path | None = None
        self._older: Path | None = None
        with _blaming(path):
            if self.is_stream:
                descriptor = _standard_stream(path)  # Opening it again would write over what has been printed.
                self.file: IO[bytes] = open(os.dup(descriptor) if descriptor else path, "wb")  # noqa: SIM115
            else:
                self._create(in_place)

    def write(self, data: bytes) -> None:
        with _blaming(self._path):
            self.file.write(data)
            self.file.flush()

    def keep(self) -> None:
        with _blaming(self._path):
            self.file.close()
            if self._draft and self._draft != self._target:
                self._draft.replace(self._target)
            self._draft = None
            if self._older:
                self._older.unlink(missing_ok=True)
            self._older = None

    def close(self) -> None:
        with suppress(OSError):  # It can only repeat a failure that has been raised.
            self.file.close()
        self._undo()

    def _create(self, in_place: bool) -> None:
        target = self._target
        older = target.stat() if target.exists() else None
        hidden = f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):08x}"
        if older and in_place:
            with target.open("ab") as file:
                _lock(file, self._path)
            self._older = target.replace(target.with_name(f"{hidden}.old"))
        draft = target if in_place else target.with_name(f"{hidden}.{secrets.token_hex(4)}.part")
        mode = stat.S_IMODE(older.st_mode) if older else 0o666
        try:
            self.file = open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        except FileExistsError:
            raise _in_use(self._path) from None
        except OSError:
            self._undo()
            raise
        self._draft = draft
        _lock(self.file, self._path, waits=True)
        if older and sys.platform != "win32":
            with suppress(OSError):  # Not every user or file system can. Each needs more rights than the last.
                os.chmod(draft, mode)
                os.chown(draft, -1, older.st_gid)
                os.chown(draft, older.st_uid, -1)

    def _undo(self) -> None:
        draft, older, self._draft, self._older = self._draft, self._older, None, None
        with suppress(OSError):
            if older:
                older.replace(self._target)
            elif draft:
                draft.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    with closing(Replacement(path)) as replacement, _blaming(path):
        yield replacement.file
        replacement.keep()


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # A reader that has seen enough is no mistake.
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _standard_stream(path: Path) -> int | None:
    for descriptor in _STANDARD_STREAMS:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _lock(file: IO[bytes], path: Path, *, waits: bool = False) -> None:
    """Until the file is closed. Windows needs none, since it will not move an open file."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            raise _in_use(path) from None
        except OSError:  # A file system without locks. Each writer still has a file of its own.
            return


def _in_use(path: Path) -> InputError:
    return InputError(f"Cannot write {path}: another run is writing it. Give each run a file of its own.")
