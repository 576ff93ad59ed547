"""Reading the user's files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from lzma import LZMAError
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from tpusim.channels.faults import InputError
from tpusim.devices.hlo.types import Array

MAX_FILE_BYTES = 1 << 31  # No protobuf is larger.
MAX_DATA_BYTES = 1 << 36  # A recording, or the arrays of an .npz file once unpacked.


def read_bytes(path: Path) -> bytes:
    with reading(path), open_input(path, MAX_FILE_BYTES) as file:
        return file.read()


def open_input(path: Path, limit: int) -> IO[bytes]:
    _check_size(path, path.stat().st_size, limit)
    if path.is_char_device():  # Such as /dev/zero, which never ends.
        raise InputError(f"Cannot read {path}: it is a device, not a file.")
    return path.open("rb")


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise InputError(f"Cannot read {path}: it does not fit in this machine's memory.") from None


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} holds {size:,} bytes, and the limit for such a file is {limit >> 30} GiB.")


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()), MAX_DATA_BYTES)
            return {name.removesuffix(".npy"): _read_member(path, archive, name) for name in archive.namelist()}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, RuntimeError, UnicodeError):
        raise InputError(f"{path} is not a whole .npz file. Write it with numpy.savez.") from None


def _read_member(path: Path, archive: zipfile.ZipFile, name: str) -> Array:
    try:
        with archive.open(name) as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    except (ValueError, MemoryError, OverflowError, SyntaxError, TokenError, TypeError) as error:
        problem = str(error).partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"Cannot read '{name}' in {path}: {problem}. Save numbers or fixed-width text with numpy.savez."
        ) from None
