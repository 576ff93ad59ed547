"""What `tf.config.experimental.get_memory_info` says of a TPU."""

import threading
from functools import cache, lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.types import ArrayType
from tpusim.devices.machine.mirrors import Buffer, Heap
from tpusim.runtime.session import Session
from tpusim.tf.graph.dtypes import DType


class Memory:
    """The script's variables and tensors have an account of their own, since a core sees them only in a launch."""

    def __init__(self, session: Session) -> None:
        self._launches = session.machine.heap
        self._held = Heap(session.cores, session.tpu.chip)
        self._lock = threading.RLock()
        self._core = cache(lambda device: _core_named(device, session.tpu))

    def claim(self, device: str, dtype: Any, shape: tuple[int, ...]) -> Buffer | None:
        if (core := self._core(device)) is None or (element := _element_type(dtype)) is None:
            return None
        with self._lock:
            self._held.take_released(core)
            buffer, usage = self._held.allocate(core, ArrayType(element, shape)), self._held.usage(core)
            usage.peak_bytes = max(usage.peak_bytes, usage.resident_bytes)
        return buffer

    def lacks(self, device: str) -> bool:
        """Whether it names one TPU, and the slice has none such."""
        return "TPU:" in device and device[-1].isdecimal() and self._core(device) is None

    def info(self, device: str) -> dict[str, int]:
        core = self._existing_core(device)
        with self._lock:
            held = self._held.usage(core)
            return {"current": held.resident_bytes, "peak": max(held.peak_bytes, self._launches.usage(core).peak_bytes)}

    def reset(self, device: str) -> None:
        core = self._existing_core(device)
        with self._lock:
            for heap in (self._held, self._launches):
                heap.usage(core).clear_peak()

    def _existing_core(self, device: str) -> int:
        if (core := self._core(device)) is None:
            raise ValueError(f"No matching devices found for '{device}'. Name one TPU of the slice, such as 'TPU:0'.")
        return core


def _core_named(device: str, tpu: Slice) -> int | None:
    try:
        spec = tf.DeviceSpec.from_string(device)
        is_one_tpu = spec.device_type == "TPU" and spec.device_index is not None
        return tpu.device_at(spec.task or 0, spec.device_index).id if is_one_tpu else None
    except (ValueError, LookupError):
        return None


@lru_cache
def _element_type(dtype: Any) -> np.dtype[Any] | None:
    """None for what a core cannot hold."""
    return DType(dtype.as_datatype_enum).numpy if dtype.is_numeric or dtype.is_bool else None
