"""The recording file: checksummed chunks, appended as the run goes."""

import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed

from tpusim.devices.faults import InputError
from tpusim.devices.protos import load_messages
from tpusim.files import MAX_DATA_BYTES, check_writable, read_bytes
from tpusim.harness import Harness, Track
from tpusim.recordings.provenance import software, without_folders
from tpusim.report import Report

FORMAT = 1
_MAGIC = int.from_bytes(b"tpusim\r\n", "little")  # The line ending shows a transfer that rewrote them.
_CHUNK_TAG = b"\x22"
_DEFLATED_BYTES_MAX = 1 << 24  # Larger chunks are stored raw, so a small file cannot inflate without bound.
_VERDICT_FIELDS = ("tpu", "status", "findings", "waits", "placement", "digest", "timing_digest")


@cache
def messages() -> SimpleNamespace:
    return load_messages(Path(__file__).with_name("recording.binpb"))


def _field(**fields: Any) -> bytes:
    data: bytes = messages().Recording(**fields).SerializeToString()
    return data


def delimited(tag: bytes, data: bytes) -> bytes:
    """A protobuf field of bytes. What is written at every step is framed by hand, which takes a tenth of the time."""
    return tag + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _head(size: int) -> bytes:
    return _field(magic=_MAGIC, format=FORMAT, size=size)


def _checksum(track: int, raw: bool, data: bytes, previous: int) -> int:
    return zlib.crc32(data, zlib.crc32(b"%d %d" % (track, raw), previous))


class RecordingWriter:
    """A tape that writes to a file. An old file is left alone until there is something to record."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self._path = path.absolute()  # A script may change its folder.
        self._file: IO[bytes] | None = None
        self._tracks = count()
        self._deflate = zlib.compressobj(wbits=-zlib.MAX_WBITS)
        self._checksum = 0

    def open_track(self) -> Track:
        return partial(self._write_chunk, next(self._tracks))

    def finish(self, report: Report) -> None:
        findings = tuple(replace(each, message=without_folders(each.message)) for each in report.findings)
        waits = tuple(replace(each, place=without_folders(each.place)) for each in report.waits)
        fields = replace(report, findings=findings, waits=waits, time_by_place=(), devices=()).to_json()
        verdict = json.dumps({name: fields[name] for name in (*_VERDICT_FIELDS, "simulated_seconds")})
        self.open_track()(messages().Records(records=[{"verdict": {"report": verdict}}]).SerializeToString(), True)
        if self._file and self._file.seekable():
            size = self._file.tell()
            self._file.seek(0)
            self._write(_head(size))

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # Every write is flushed, so this can only repeat a failure already raised.
                self._file.close()

    def _write_chunk(self, track: int, data: bytes, compress: bool) -> None:
        raw = not compress or len(data) > _DEFLATED_BYTES_MAX
        if not raw:
            data = self._deflate.compress(data) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        self._checksum = _checksum(track, raw, data, self._checksum)
        fields = b"\x08" + _varint(track) if track else b"", delimited(b"\x12", data), b"\x18\x01" * raw, b"\x25"
        self._write(delimited(_CHUNK_TAG, b"".join((*fields, self._checksum.to_bytes(4, "little")))))

    def _write(self, data: bytes) -> None:
        try:
            if self._file is None:
                self._file = self._path.open("wb")
                self._file.write(_head(0))
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}.") from None


def recorded(path: Path, run: Callable[[Harness], Report]) -> Report:
    with closing(RecordingWriter(path)) as writer:
        report = run(Harness(writer))
        writer.finish(report)
    return report


@dataclass
class Recording:
    name: str
    tracks: list[Any] = field(default_factory=list)  # Records, each starting with a header.
    verdict: dict[str, Any] | None = None  # None if the run was killed.

    @property
    def software(self) -> str:
        return str(self.tracks[0].records[0].header.software) if self.tracks else ""

    def unusable(self, how: str) -> InputError:
        """Its checksums hold, so a release that can do more than this one is as likely as damage."""
        error = damaged(self.name, how.rstrip("."))
        if self.software.partition(",")[0] in ("", software().partition(",")[0]):
            return error
        return InputError(f"{error} Or it needs the release that made it: {self.software}.")

    @property
    def tpu(self) -> str:
        return str(self.verdict["tpu"] if self.verdict else self.tracks[0].records[0].header.tpu)


def read_recording(path: Path) -> Recording:
    return parse_recording(read_bytes(path, MAX_DATA_BYTES), str(path))


def parse_recording(data: bytes, name: str) -> Recording:
    tracks: dict[int, Any] = {}
    literals: dict[int, list[bytes]] = {}
    inflate = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for chunk in _chunks(data, name):
            records = chunk.data if chunk.raw else inflate.decompress(chunk.data, _DEFLATED_BYTES_MAX + 1)
            if inflate.unconsumed_tail:
                raise damaged(name, "a chunk is larger than any that tpusim writes")
            tracks.setdefault(chunk.track, messages().Records()).MergeFromString(records)
            literals.setdefault(chunk.track, []).append(tracks[chunk.track].literals)
            tracks[chunk.track].ClearField("literals")  # Merging replaces bytes, where it appends the other fields.
        recording = Recording(name)
        for number, track in sorted(tracks.items()):
            records, track.literals = track.records, b"".join(literals[number])
            if records and records[0].HasField("verdict"):
                verdict = json.loads(records[0].verdict.report)
                recording.verdict = verdict | {key: verdict[key] for key in _VERDICT_FIELDS}  # These must be there.
            elif records:
                recording.tracks.append(track)
    except InputError:
        raise
    except (zlib.error, DecodeError, ValueError, KeyError, TypeError):
        raise damaged(name, "a chunk cannot be decoded") from None
    except MemoryError:
        raise InputError(f"Cannot read {name}: it does not fit in this machine's memory.") from None
    if not recording.tracks and not recording.verdict:
        raise InputError(f"{name} is cut off before its first event.")
    return recording


def damaged(name: str, how: str) -> InputError:
    return InputError(f"{name} is damaged: {how}.")


def _chunks(data: bytes, name: str) -> Iterator[Any]:
    size, stream, checksum = _declared_size(data, name), io.BytesIO(data), 0
    if size not in (0, len(data)):
        raise damaged(name, f"it was written with {size:,} bytes, and now has {len(data):,}")
    stream.seek(len(_head(0)))
    while (offset := stream.tell()) < len(data):
        if stream.read(1) != _CHUNK_TAG:
            raise damaged(name, f"no chunk starts at byte {offset}")
        try:
            chunk = parse_length_prefixed(messages().Chunk, stream)
        except (ValueError, DecodeError, OverflowError):
            chunk = None
        if chunk is None and not size and stream.tell() == len(data):
            return  # Killed while it wrote this chunk.
        if chunk is None or chunk.checksum != (checksum := _checksum(chunk.track, chunk.raw, chunk.data, checksum)):
            raise damaged(name, f"the checksum of the chunk at byte {offset} is wrong")
        yield chunk


def _declared_size(data: bytes, name: str) -> int:
    magic = _field(magic=_MAGIC)
    if not data.startswith(magic):
        hint = " Its line endings were rewritten: mark it as binary." if data.startswith(magic[:-2]) else ""
        raise InputError(f"{name} is {'not a tpusim recording' if data else 'empty'}.{hint}")
    with suppress(DecodeError):
        if (version := messages().Recording.FromString(data[: len(magic) + 2]).format) > FORMAT:
            raise InputError(
                f"{name} has recording format {version}, and this tpusim reads up to {FORMAT}. Upgrade it."
            )
        size: int = messages().Recording.FromString(data[: len(_head(0))]).size
        if data.startswith(_head(size)):
            return size
    raise damaged(name, "its first bytes are cut off or wrong")
