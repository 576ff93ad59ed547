"""Which buffers on the cores stand behind each jax.Array."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

from tpusim.devices.hlo.blank import blank, is_blank
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.devices.machine.mirrors import Buffer, Heap, Mirror

_ALIGNMENT = 64  # JAX shares the memory of an array that is aligned so, and copies any other.


class Residence:
    """An array's shard on each core. Its HBM is released when the last jax.Array that shows it is gone."""

    def __init__(self, shards: Mapping[int, Mirror], in_hbm: bool, from_host: bool = False) -> None:
        self.shards = shards
        self.in_hbm = in_hbm  # Otherwise it is in host memory, and is sent again for every launch.
        self.needs_upload = from_host or not in_hbm
        self.claims: list[Buffer] = []  # Its room in HBM, for as long as its mirrors have no buffers.
        self.arrays: dict[int, weakref.ref[Any]] = {}

    def argument(self, core: int) -> Array | Mirror:
        """A launch times the transfer of a plain array, and not that of a mirror."""
        mirror = self.shards[core]
        return mirror.value if self.needs_upload and mirror.value is not None else mirror


class Residents:
    """Arrays are known by identity, never by address, since whether JAX copies memory depends on where it lies."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._by_array: dict[int, Residence] = {}
        self._arrivals: weakref.WeakValueDictionary[int, Residence] = weakref.WeakValueDictionary()
        self._numbers = count()

    def find(self, array: Any) -> Residence | None:
        return self._by_array.get(id(array))

    def bind(self, array: Any, residence: Residence) -> None:
        key = id(array)
        if self._by_array.get(key) is not residence:
            self._unbind(key)
            self._by_array[key] = residence
            residence.arrays[key] = weakref.ref(array, lambda _: self._unbind(key))

    def forget(self, array: Any) -> None:
        self._unbind(id(array))

    def add_from_host(self, array: Any, shards: Mapping[int, Array], in_hbm: bool) -> Residence:
        """Any thread may call this at any time, so the heap hears of it only at the next launch."""
        residence = Residence({core: Mirror.of(value) for core, value in shards.items()}, in_hbm, from_host=True)
        self.bind(array, residence)
        if in_hbm:
            self._arrivals[next(self._numbers)] = residence
        return residence

    def claim_arrivals(self) -> None:
        while self._arrivals:
            _, residence = self._arrivals.popitem()
            residence.claims = [self._heap.allocate(core, each.type) for core, each in residence.shards.items()]

    @contextmanager
    def passing(self, residences: Sequence[Residence]) -> Iterator[None]:
        """Around a launch, which counts its own arguments. The one that pays for an upload does not keep it."""
        self.claim_arrivals()
        for residence in residences:
            residence.claims.clear()
        try:
            yield
        finally:
            for residence in residences:
                if residence.needs_upload and residence.in_hbm:
                    residence.needs_upload = False
                    self._arrivals[next(self._numbers)] = residence

    def donate(self, residence: Residence) -> None:
        for reference in list(residence.arrays.values()):
            if (array := reference()) is not None:
                array.delete()

    def _unbind(self, key: int) -> None:
        if residence := self._by_array.pop(key, None):
            del residence.arrays[key]
            if not residence.arrays:  # A traceback may hold on to the residence itself.
                residence.shards, residence.claims = {}, []


def aligned_copy(value: Array) -> Array:
    if is_blank(value):
        return blank(ArrayType.of(value))
    memory = np.empty(value.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(value.shape, value.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = value
    return copy
