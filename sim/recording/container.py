"""The recording file: checksummed chunks, appended as the run goes."""

import json
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import TypeAlias

from tpusim.channels.faults import InputError
from tpusim.devices.common.protos import load_messages
from tpusim.report.folders import without_folders
from tpusim.report.report import Report
from tpusim.support.overwrites import check_output
from tpusim.support.writing import Replacement

Track: TypeAlias = Callable[[bytes, bool], None]  # Takes serialized records, and whether they are worth compressing.
FORMAT = 2
MAGIC = int.from_bytes(b"tpusim\r\n", "little")  # The line ending shows a transfer that rewrote them.
CHUNK_TAG = b"\x22"
DEFLATED_BYTES_MAX = 1 << 24  # Larger chunks are stored raw, so a small file cannot inflate without bound.
VERDICT_FIELDS = ("tpu", "status", "findings", "waits", "placement", "digest", "timing_digest")


@cache
def messages() -> SimpleNamespace:
    return load_messages(Path(__file__).with_name("recording.binpb"))


def delimited(tag: bytes, data: bytes) -> bytes:
    """A protobuf field of bytes. What is written at every step is framed by hand, which takes a tenth of the time."""
    return tag + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def head(size: int, version: int = FORMAT) -> bytes:
    data: bytes = messages().Recording(magic=MAGIC, format=version, size=size).SerializeToString()
    return data


def checksum(track: int, raw: bool, data: bytes, previous: int) -> int:
    return zlib.crc32(data, zlib.crc32(b"%d %d" % (track, raw), previous))


class RecordingWriter:
    """A tape that writes to a file. An older file is left alone until there is something to record, and comes back
    if this one cannot be written. A run that is killed or interrupted leaves what it has recorded."""

    def __init__(self, path: Path) -> None:
        check_output("record", path)
        self._path = path.absolute()  # A script may change its folder.
        self._output: Replacement | None = None
        self._failure: InputError | None = None
        self._tracks = count()
        self._deflate = zlib.compressobj(wbits=-zlib.MAX_WBITS)
        self._checksum = 0
        self._is_writable = True  # Not once it is closed, nor after a chunk that an interrupt tore.

    def open_track(self) -> Track:
        return partial(self._write_chunk, next(self._tracks))

    def finish(self, report: Report) -> None:
        fields = without_folders(replace(report, time_by_place=(), devices=())).to_json()
        verdict = json.dumps({name: fields[name] for name in (*VERDICT_FIELDS, "simulated_seconds")})
        self.open_track()(messages().Records(records=[{"verdict": {"report": verdict}}]).SerializeToString(), True)
        if self._is_writable and self._output and not self._output.is_stream:
            size = self._output.file.tell()
            self._output.file.seek(0)
            self._write(head(size))

    def close(self) -> None:
        self._is_writable = False
        if output := self._output:
            with closing(output):
                self._output = None
                output.keep()

    def discard(self) -> None:
        if output := self._output:
            self._output = None
            output.close()

    def _write_chunk(self, track: int, data: bytes, compress: bool) -> None:
        if self._failure:  # The script caught it, but a recording with a gap is worth nothing.
            raise self._failure
        if not self._is_writable:
            return
        self._is_writable = False
        raw = not compress or len(data) > DEFLATED_BYTES_MAX
        if not raw:
            data = self._deflate.compress(data) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        self._checksum = checksum(track, raw, data, self._checksum)
        fields = b"\x08" + _varint(track) if track else b"", delimited(b"\x12", data), b"\x18\x01" * raw, b"\x25"
        self._write(delimited(CHUNK_TAG, b"".join((*fields, self._checksum.to_bytes(4, "little")))))
        self._is_writable = True

    def _write(self, data: bytes) -> None:
        try:
            if self._output is None:
                self._output = Replacement(self._path, in_place=True)
                self._output.write(head(0))
            self._output.write(data)
        except InputError as failure:
            self._failure = failure
            self.discard()
            raise
