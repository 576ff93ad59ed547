"""TFRecord framing: a length and the data, each followed by its masked CRC-32C."""

import struct
from functools import cache

_POLYNOMIAL = 0x82F63B78
_MASK_DELTA = 0xA282EAD8
_ALL_BITS = 0xFFFFFFFF


def record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    crc, table = _ALL_BITS, _table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= _ALL_BITS
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK_DELTA) & _ALL_BITS)


@cache
def _table() -> tuple[int, ...]:
    entries = list(range(256))
    for _ in range(8):
        entries = [(each >> 1) ^ (_POLYNOMIAL * (each & 1)) for each in entries]
    return tuple(entries)
