"""Arrays as a recording keeps them: whole, or as a summary that is enough to see a difference."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpusim.devices.hlo.elements import DTYPES, ELEMENT_NAMES, kind
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.devices.mirrors import Mirror
from tpusim.harness import ReadBuffers

OUTPUTS = "host outputs"  # Stands in for the key of what a step gave its caller.
CHECK_BYTES = 2  # They only locate a difference. The run's full digest is what proves that there is none.
SUMMARY_BYTES = 6
_SUMMARY_ELEMENTS = 1024
_SUMMARY_PRECISION = 2**-14  # Twice the rounding of a summary's figures.
_STRING = "STRING"


def encode_type(type_: ArrayType) -> dict[str, Any]:
    return {"element": ELEMENT_NAMES.get(type_.dtype, _STRING), "dims": type_.shape}


def decode_type(proto: Any) -> ArrayType:
    return ArrayType(np.dtype(object) if proto.element == _STRING else DTYPES[proto.element], tuple(proto.dims))


def encode_array(array: Array) -> dict[str, Any]:
    content = {"strings": array.ravel().tolist()} if array.dtype.hasobject else {"data": array.tobytes()}
    return {"type": encode_type(ArrayType.of(array)), **content}


def decode_array(proto: Any) -> Array:
    type_ = decode_type(proto.type)
    flat = np.array(list(proto.strings), object) if type_.dtype.hasobject else np.frombuffer(proto.data, type_.dtype)
    return flat.reshape(type_.shape)


def with_kept(
    arrays: Sequence[Array | None], results: Sequence[Mirror], core: int, read: ReadBuffers
) -> list[Array | None]:
    """A core's results, with those that did not come to the host fetched too."""
    kept = {i: each.buffers[core].handle for i, each in enumerate(results) if arrays[i] is None and each.buffers}
    values = dict(zip(kept, read(core, list(kept.values())), strict=True)) if kept else {}
    return [values.get(index, array) for index, array in enumerate(arrays)]


@np.errstate(all="ignore")
def summarize(array: Array) -> bytes:
    """The mean and root mean square of evenly spaced elements. The cost does not grow with the array."""
    if array.dtype.hasobject or not array.size:
        return bytes(SUMMARY_BYTES)
    stride = (array.size // _SUMMARY_ELEMENTS) | 1  # An odd one visits every column of most shapes.
    picked = array.ravel()[::stride] if array.flags.c_contiguous else array.flat[::stride]
    values = (picked.real + picked.imag if array.dtype.kind == "c" else picked).astype(np.float64)
    figures = np.add.reduce(values) / values.size, math.sqrt(values.dot(values) / values.size)
    data = np.array(figures, "<f4").tobytes()
    return data[1:4] + data[5:]


@dataclass(frozen=True)
class Sample:
    type: ArrayType
    whole: Array | None = None
    summary: bytes = b""

    @staticmethod
    def of(array: Array) -> "Sample":
        return Sample(ArrayType.of(array), array)

    def figures(self) -> tuple[float, ...]:
        data = self.summary if self.whole is None else summarize(self.whole)
        return struct.unpack("<2f", b"\0" + data[:3] + b"\0" + data[3:])

    def in_figures(self) -> str:
        return "mean {:.5g}, root mean square {:.5g}".format(*self.figures())


def difference(old: Sample, new: Sample, tolerance: float) -> tuple[str, str, str] | None:
    """What differs, with its old and new value. The tolerance is relative to an array's root mean square."""
    if old.type != new.type:
        return "the type", str(old.type), str(new.type)
    if old.whole is not None and new.whole is not None:
        return _element_difference(old.whole, new.whole, tolerance)
    before, after = np.array(old.figures()), np.array(new.figures())
    slack = tolerance and (tolerance + _SUMMARY_PRECISION) * np.nan_to_num(before[1], posinf=0)
    if np.allclose(after, before, rtol=0, atol=slack, equal_nan=True):
        return None
    return f"the summary of {old.type}", old.in_figures(), new.in_figures()


def _element_difference(old: Array, new: Array, tolerance: float) -> tuple[str, str, str] | None:
    if kind(old.dtype) in "fc":
        before, after = (array.astype(np.result_type(np.float64, f"{kind(old.dtype)}8")) for array in (old, new))
        finite = np.abs(before[np.isfinite(before)])
        with np.errstate(all="ignore"):
            scale = np.nan_to_num(np.sqrt(np.mean(np.square(finite))), posinf=0) if finite.size else 0.0
            differs = ~np.isclose(after, before, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    else:
        differs = old != new
    if not differs.any():
        return None
    index = np.unravel_index(np.argmax(differs), old.shape)
    where = f"element {list(map(int, index))} of {ArrayType.of(old)} ({differs.sum()} of {old.size} differ)"
    return where if old.ndim else f"the {old.dtype.name} value", str(old[index]), str(new[index])
