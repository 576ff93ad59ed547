"""Tuning glibc's allocator for kernels that take and free the same large buffers in every step."""

import ctypes
import platform
import threading

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MIB = 1 << 20
_HOLE_BYTES, _PIECE_BYTES = 48 * _MIB, 120_000  # A larger piece might be mapped by itself.
_is_our_process = False
_of_thread = threading.local()


def claim_allocator() -> None:
    """For tpusim's own processes. The settings cannot be read, so in anyone else's they could not be put back."""
    global _is_our_process
    _is_our_process = True


def keep_freed_memory() -> None:
    """Faulting freed pages in again can double a step's time. tf.data sets the allocator to give them back at once."""
    if _is_our_process and platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, 32 * _MIB)  # The most that it rises to by itself.
        set_option(_M_TOP_PAD, 64 * _MIB)  # A thread's heap is this large, and would be unmapped whenever it is empty.
        set_option(_M_TRIM_THRESHOLD, 256 * _MIB)


class _Hole:
    """The allocator takes from a hole before it maps fresh pages, and gives back only what is above the last piece."""

    def __init__(self) -> None:
        self._libc = libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        *pieces, self._last = [libc.malloc(_PIECE_BYTES) for _ in range(_HOLE_BYTES // _PIECE_BYTES)]
        for piece in pieces:
            libc.free(piece)

    def __del__(self) -> None:
        self._libc.free(self._last)


def keep_freed_memory_of_thread() -> None:
    """The same in anyone else's process, with no change of settings: a hole in this thread's heap, until it ends."""
    if not _is_our_process and platform.libc_ver()[0] == "glibc":
        _of_thread.hole = _Hole()


def give_back_freed_memory() -> None:
    """What one thread has freed serves no other, so a large compilation would add to all later peaks."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
