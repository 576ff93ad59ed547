"""The files that a verb was asked for. They are checked before it starts, and written however it ends."""

import json
import os
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from tpusim.channels.faults import InputError
from tpusim.devices.hlo.types import Array
from tpusim.report.folders import without_folders
from tpusim.report.report import Report
from tpusim.runtime.interrupts import INTERRUPTS, interrupted_report
from tpusim.runtime.script_run import current_run
from tpusim.support.overwrites import check_apart, check_output
from tpusim.support.writing import replacing, write_bytes

_EMPTY_ARCHIVE_BYTES = 22
_Delivered = TypeVar("_Delivered", bound=Report)


class Outputs:
    """Paths are by flag, and are fixed here, since a script may change its folder."""

    def __init__(
        self,
        inputs: Iterable[str | os.PathLike[str]],
        *,
        dump: str | os.PathLike[str] | None = None,
        **paths: str | os.PathLike[str] | None,
    ) -> None:
        try:
            self._start = Path.cwd()
        except FileNotFoundError:
            raise InputError("The working folder has been deleted. Change to one that exists.") from None
        given = {flag: Path(path) for flag, path in paths.items() if path is not None}
        check_apart(given, map(Path, inputs), None if dump is None else Path(dump))
        for flag, path in given.items():
            check_output(flag, path)
        self._paths = {flag: path.absolute() for flag, path in given.items()}
        self.record = self._paths.pop("record", None)  # The run writes it as it goes.
        self.dump = None if dump is None else Path(dump).absolute()

    @property
    def need_timeline(self) -> bool:
        return "trace" in self._paths or "html" in self._paths

    def deliver(self, verb: Callable[[], _Delivered], unstarted: Report) -> _Delivered:
        """Run it. `unstarted` is the report if an interrupt comes before there is another."""
        if run := current_run():
            run.has_called_a_verb = True
        try:
            report = without_folders(verb(), self._start)
        except INTERRUPTS as interrupt:
            self._write(without_folders(interrupted_report(interrupt, unstarted), self._start))
            raise
        self._write(report)
        return report

    def _write(self, report: Report) -> None:
        """One that fails does not cost the others."""
        failures: list[Exception] = []
        for flag, path in self._paths.items():
            try:
                check_output(flag, path)  # The program may have put something of its own there.
                _write_one(flag, path, report)
            except (InputError, BrokenPipeError) as failure:
                failures.append(failure)
        if failures:
            raise failures[0]


def _write_one(flag: str, path: Path, report: Report) -> None:
    if flag == "json":
        write_bytes(path, json.dumps(report.to_json(), indent=2).encode() + b"\n")
    elif flag == "trace":
        from tpusim.verbs.pictures.trace import trace_bytes

        write_bytes(path, trace_bytes(report))
    elif flag == "html":
        from tpusim.verbs.pictures.page import page_bytes

        write_bytes(path, page_bytes(report))
    elif report.ok:
        if not report.outputs and path.is_file() and path.stat().st_size > _EMPTY_ARCHIVE_BYTES:
            raise InputError(f"The program gave no outputs, so {path.name} was left as it is.")
        _write_arrays(path, report.outputs)


def _write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes names as keywords, so it would trip over an output called "file".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _widened(array), allow_pickle=False)


def _widened(array: Array) -> Array:
    """In a type that .npz has."""
    if array.dtype.hasobject:
        return array.astype(bytes)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype({"i": np.int8, "u": np.uint8}.get(array.dtype.name[0], np.float32))
