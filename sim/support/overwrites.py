"""Keeping an output from taking the place of a file that is something else."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from tpusim.channels.faults import InputError
from tpusim.support.writing import check_writable, is_stream

_START_BYTES = 512
_DUMPED = re.compile(r"\d{2,}_[\w-]*\.(pbtxt|hlo\.txt|hlo\.pb)|split(_\d+)?\.svg", re.IGNORECASE)


class _Kind(NamedTuple):
    noun: str
    suffixes: tuple[str, ...]
    start: bytes  # A pattern for the first bytes of those that tpusim writes.


_KINDS = {
    "record": _Kind("a recording", (".tpurec",), rb"\ttpusim"),
    "json": _Kind("a report", (".json",), rb'\{\s*"tpu":'),
    "outputs": _Kind("an .npz file", (".npz",), rb"PK(\x05\x06|\x03\x04.{26}[^\0]*\.npy)"),
    "trace": _Kind("a trace", (".pftrace", ".perfetto-trace", ".perfetto", ".trace"), rb"\n.{8}tpusim"),
    "html": _Kind("a page", (".html", ".htm"), rb"<!doctype html>"),
}


def check_output(flag: str, path: Path) -> None:
    """A flag whose value was forgotten takes the next word, which is often the name of a script."""
    check_writable(path)
    kind, target = _KINDS[flag], Path(os.path.realpath(path))
    if is_stream(path) or not target.exists() or target.suffix.lower() in kind.suffixes:
        return
    try:
        with target.open("rb") as file:
            start = file.read(_START_BYTES)
    except OSError as error:
        raise InputError(f"Cannot tell whether {path} may be replaced: {error.strerror}.") from None
    if (start or target.suffix.lower() == ".py") and not re.match(kind.start, start, re.DOTALL):
        raise InputError(
            f"--{flag} would overwrite {path}, which is not {kind.noun}. Name another file, or delete that one first."
        )


def check_apart(outputs: Mapping[str, Path], inputs: Iterable[Path], dump: Path | None) -> None:
    """No two of them may be one file, by whatever name or link. A stream can take any number of outputs."""
    uses = {_identity(path): "an input" for path in inputs if os.path.isfile(path)}
    for flag, path in outputs.items():
        if os.path.exists(path) and not os.path.isfile(path):
            continue
        if use := uses.get(_identity(path)):
            raise InputError(f"--{flag} would overwrite {path}, which is also {use}.")
        if not is_stream(path):
            uses[_identity(path)] = f"given to --{flag}"
    for path in dump.glob("*") if dump and os.path.isdir(dump) else ():
        if _DUMPED.fullmatch(path.name) and (use := uses.get(_identity(path))):
            raise InputError(f"--dump may overwrite {path}, which is also {use}. Dump to another folder.")


def _identity(path: Path) -> object:
    if os.path.exists(path):
        status = path.stat()
        return status.st_dev, status.st_ino
    return os.path.realpath(path)
