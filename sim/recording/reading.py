"""Reading a recording a chunk at a time. Opening it checks the whole file; each track is then read again by itself."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from google.protobuf.message import DecodeError

from tpusim.channels.faults import InputError
from tpusim.recording.container import (
    CHUNK_TAG,
    DEFLATED_BYTES_MAX,
    FORMAT,
    MAGIC,
    VERDICT_FIELDS,
    checksum,
    head,
    messages,
)
from tpusim.recording.provenance import software
from tpusim.recording.survey import Survey
from tpusim.support.files import MAX_DATA_BYTES, open_input, reading

_VARINT_BYTES_MAX = 10


@dataclass
class _Cursor:
    """All that is needed to read on from a chunk."""

    offset: int
    checksum: int = 0
    inflate: Any = field(default_factory=lambda: zlib.decompressobj(-zlib.MAX_WBITS))

    def copy(self) -> "_Cursor":
        return replace(self, inflate=self.inflate.copy())


@dataclass
class StoredTrack:
    number: int
    header: Any
    start: _Cursor
    end: int = 0
    survey: Survey = field(default_factory=Survey)


class Recording:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self.verdict: dict[str, Any] | None = None  # None if the run was killed.
        self.tracks: list[StoredTrack] = []
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        self.format, self._is_finished = self._read_head()
        with self.decoding():
            self._index()
        if not self.tracks and not self.verdict:
            raise InputError(f"{name} is cut off before its first event.")

    @property
    def software(self) -> str:
        return str(self.tracks[0].header.software) if self.tracks else ""

    @property
    def tpu(self) -> str:
        return str(self.verdict["tpu"] if self.verdict else self.tracks[0].header.tpu)

    @property
    def status(self) -> str:
        return str(self.verdict["status"]) if self.verdict else "none: it was stopped"

    @property
    def has_sketches(self) -> bool:
        return self.format > 1

    def chunks(self, track: StoredTrack) -> Iterator[Any]:
        """Each is a Records."""
        cursor = track.start.copy()
        while cursor.offset < track.end:
            chunk = self._next_chunk(cursor)
            data = self._inflated(chunk, cursor)
            if chunk.track == track.number:
                yield messages().Records.FromString(data)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Around code that trusts the records."""
        with reading(self.name):
            try:
                yield
            except InputError:
                raise
            except (zlib.error, DecodeError):
                raise self._damaged("a chunk cannot be decoded") from None
            except (LookupError, ValueError, TypeError, AttributeError, OverflowError):
                raise self.unusable("its records do not fit together") from None

    def unusable(self, how: str) -> InputError:
        """Its checksums hold, so a release that can do more than this one is as likely as damage."""
        error = self._damaged(how.rstrip("."))
        if self.software.partition(",")[0] in ("", software().partition(",")[0]):
            return error
        return InputError(f"{error} Or it needs the release that made it: {self.software}.")

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self.name} is damaged: {how}.")

    def _read_head(self) -> tuple[int, bool]:
        self._file.seek(0)
        data, magic = self._file.read(len(head(0))), messages().Recording(magic=MAGIC).SerializeToString()
        if not data.startswith(magic):
            hint = " Its line endings were rewritten: mark it as binary." if data.startswith(magic[:-2]) else ""
            raise InputError(f"{self.name} is {'not a tpusim recording' if data else 'empty'}.{hint}")
        with suppress(DecodeError):
            if (version := messages().Recording.FromString(data[: len(magic) + 2]).format) > FORMAT:
                raise InputError(
                    f"{self.name} has recording format {version}, and this tpusim reads up to {FORMAT}. Upgrade it."
                )
            size = messages().Recording.FromString(data).size
            if version and data == head(size, version):
                if size not in (0, self._size):
                    raise self._damaged(f"it was written with {size:,} bytes, and now has {self._size:,}")
                return version, size > 0
        raise self._damaged("its first bytes are cut off or wrong")

    def _index(self) -> None:
        cursor, tracks = _Cursor(len(head(0))), dict[int, StoredTrack]()
        while cursor.offset < self._size:
            offset, previous = cursor.offset, cursor.checksum
            if (chunk := self._next_chunk(cursor)) is None:
                break
            start = None if chunk.track in tracks else _Cursor(offset, previous, cursor.inflate.copy())
            records = messages().Records.FromString(self._inflated(chunk, cursor)).records
            if start and records and records[0].HasField("verdict"):
                verdict = json.loads(records[0].verdict.report)
                self.verdict = verdict | {key: verdict[key] for key in VERDICT_FIELDS}  # These must be there.
            elif records:
                if start:
                    header = messages().Header.FromString(records[0].header.SerializeToString())  # Without its chunk.
                    tracks[chunk.track] = StoredTrack(chunk.track, header, start)
                    self.tracks.append(tracks[chunk.track])
                track = tracks[chunk.track]
                track.end = cursor.offset
                for record in records:
                    track.survey.add(record)
        self.tracks.sort(key=lambda track: track.number)

    def _next_chunk(self, cursor: _Cursor) -> Any:
        """None where a run was killed while it wrote this one."""
        offset = self._file.seek(cursor.offset)
        if self._file.read(1) != CHUNK_TAG:
            raise self._damaged(f"no chunk starts at byte {offset}")
        length, chunk = self._read_length(), None
        if length is not None and length <= self._size - self._file.tell():
            with suppress(DecodeError):
                chunk = messages().Chunk.FromString(self._file.read(length))
        else:
            self._file.seek(self._size)
        cursor.offset = self._file.tell()
        if chunk is None and not self._is_finished and cursor.offset == self._size:
            return None
        if chunk is None or chunk.checksum != checksum(chunk.track, chunk.raw, chunk.data, cursor.checksum):
            raise self._damaged(f"the checksum of the chunk at byte {offset} is wrong")
        cursor.checksum = chunk.checksum
        return chunk

    def _read_length(self) -> int | None:
        length = 0
        for position in range(_VARINT_BYTES_MAX):
            if byte := self._file.read(1):
                length |= (byte[0] & 0x7F) << 7 * position
                if byte[0] < 0x80:
                    return length
        return None

    def _inflated(self, chunk: Any, cursor: _Cursor) -> bytes:
        data: bytes = chunk.data if chunk.raw else cursor.inflate.decompress(chunk.data, DEFLATED_BYTES_MAX + 1)
        if cursor.inflate.unconsumed_tail:
            raise self._damaged("a chunk is larger than any that tpusim writes")
        return data


@contextmanager
def open_recording(path: Path) -> Iterator[Recording]:
    with ExitStack() as files:
        with reading(path):
            file = files.enter_context(open_input(path, MAX_DATA_BYTES))
            if not file.seekable():
                piped, file = file, files.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(piped, file)
            recording = Recording(file, str(path))
        yield recording
