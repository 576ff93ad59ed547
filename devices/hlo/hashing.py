"""Hashes of values that are the same in every process."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from tpusim.devices.hlo.types import Array

_COPIED_BYTES_MAX = 4096  # Copying this much costs less than a streaming hash does to set up.


def hash_arrays(arrays: Sequence[Array]) -> bytes:
    """Covers type, shape and bits, and not how an array lies in memory."""
    if len(arrays) == 1 and (only := arrays[0]).nbytes <= _COPIED_BYTES_MAX and not only.dtype.hasobject:
        return xxhash.xxh3_128_digest(_header(only.dtype, only.shape) + only.tobytes())
    state = xxhash.xxh3_128()
    add_arrays(state, arrays)
    return state.digest()


@lru_cache(4096)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return f"{dtype.type.__name__ if dtype.kind == 'V' else dtype.str}{shape}".encode()


def add_arrays(state: xxhash.xxh3_128, arrays: Iterable[Array]) -> None:
    for array in arrays:
        state.update(_header(array.dtype, array.shape))
        if array.dtype.hasobject:
            state.update(repr(array.tolist()).encode())
        else:
            state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
