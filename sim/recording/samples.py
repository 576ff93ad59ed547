"""Arrays as a recording keeps them, and what can be said of the difference between two."""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpusim.devices.hlo.elements import DTYPES, ELEMENT_NAMES, kind
from tpusim.devices.hlo.sketches import Figures, is_rounded, read_figures, sketch
from tpusim.devices.hlo.types import Array, ArrayType

OUTPUTS = "host outputs"  # Stands in for the key of what a step gave its caller.
CHECK_BYTES = 2  # They only locate a difference. The run's full digest is what proves that there is none.
SUMMARY_BYTES = 6
_SUMMARY_ELEMENTS = 1024
_SUMMARY_PRECISION = 2**-14  # Twice the rounding of a summary's figures.
# Four products give only an estimate. With this margin, errors as large as the tolerance times the array's root mean
# square are taken for too large in fewer than one block in a million.
_ESTIMATE_MARGIN = 1.5
_ELEMENT_SPREAD, _BLOCK_SPREAD = 1000, 30
_SCALE_MIN = 1e-3  # Of the root mean square. Small values may be what is left of a difference of large ones.
_SIZE = "root mean square"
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


@dataclass(frozen=True, slots=True)
class Sample:
    """It has one of the three. A summary, as format 1 has, can show a difference but never rule one out."""

    type: ArrayType
    whole: Array | None = None
    sketch: bytes = b""
    summary: bytes = b""

    @staticmethod
    def of(array: Array) -> "Sample":
        return Sample(ArrayType.of(array), array)

    def sketched(self) -> bytes:
        return self.sketch if self.whole is None else sketch(self.whole)


class Difference(NamedTuple):
    what: str
    old: str
    new: str


def compare(old: Sample, new: Sample, tolerance: float) -> Difference | bool:
    """What differs by more than the tolerance. Otherwise, whether the samples are enough to be sure that nothing does.

    A float may be off by the tolerance times the sum of its own size and its array's scale.
    """
    if old.type != new.type:
        return Difference("the type", str(old.type), str(new.type))
    if old.whole is not None and new.whole is not None:
        return _compare_elements(old.whole, new.whole, tolerance) or True
    if old.summary or new.summary:
        return _compare_summaries(old, new, tolerance) or False
    before, after = old.sketched(), new.sketched()
    if is_rounded(old.type):
        return _compare_figures(read_figures(before, old.type), read_figures(after, old.type), old.type, tolerance)
    return before == after or Difference(f"the hash of {old.type}", before.hex(), after.hex())


@np.errstate(all="ignore")
def _compare_elements(old: Array, new: Array, tolerance: float) -> Difference | None:
    if kind(old.dtype) not in "fc":
        differs = old != new
    elif old.tobytes() == new.tobytes():
        return None
    else:
        before, after = (array.astype(np.result_type(np.float64, f"{kind(old.dtype)}8")) for array in (old, new))
        scale = _scale(np.abs(before[np.isfinite(before)]), _ELEMENT_SPREAD)
        differs = ~np.isclose(after, before, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    if not differs.any():
        return None
    index = np.unravel_index(np.argmax(differs), old.shape)
    where = f"element {list(map(int, index))} of {ArrayType.of(old)} ({differs.sum()} of {old.size} differ)"
    return Difference(where if old.ndim else f"the {old.dtype.name} value", str(old[index]), str(new[index]))


@np.errstate(all="ignore")
def _compare_figures(old: Figures, new: Figures, type_: ArrayType, tolerance: float) -> Difference | bool:
    if old.where_non_finite != new.where_non_finite:
        before, after = (f"{each.non_finite:,} NaN or infinite" for each in (old, new))
        after += ", but not the same ones" * (before == after)
        return Difference(f"the elements of {type_} that are not finite", before, after)
    exponent = max(old.exponent, new.exponent)
    (old_norms, old_products), (new_norms, new_products) = (
        [np.ldexp(figures, each.exponent - exponent) for figures in (each.norms, each.products)] for each in (old, new)
    )
    is_zero = not (old_norms.any() or new_norms.any())
    rounding = 0 if is_zero else 2
    allowed = tolerance * (old_norms + _scale(old_norms, _BLOCK_SPREAD))
    errors = _root_mean_square(new_products - old_products)
    # The products of an array that is only scaled differ in proportion to themselves, which may be by chance large.
    allowed_errors = np.maximum(_ESTIMATE_MARGIN * allowed, tolerance * _root_mean_square(old_products))
    differs = (abs(new_norms - old_norms) > allowed + rounding) | (errors > allowed_errors + rounding)
    if not differs.any():
        return bool(allowed.min() >= rounding)
    block = int(np.argmax(differs))
    sizes = np.ldexp([old_norms[block], new_norms[block], errors[block]], exponent) / math.sqrt(old.block_size)
    reals = 2 if type_.dtype.kind == "c" else 1
    first, last = block * old.block_size // reals, min((block + 1) * old.block_size // reals, type_.size) - 1
    return Difference(
        f"elements {first:,} to {last:,} of {type_}" if len(differs) > 1 else f"the elements of {type_}",
        f"root mean square {sizes[0]:.6g}",
        f"root mean square {sizes[1]:.6g}, and off by about {sizes[2]:.1g}",
    )


def _scale(sizes: Array, spread: float) -> float:
    """Their root mean square, but no more than `spread` times their median: a few must not hide the rest."""
    if not (nonzero := sizes[sizes > 0]).size:
        return 0.0
    overall = nonzero.max() * _root_mean_square(sizes / nonzero.max())
    return float(np.clip(spread * np.quantile(nonzero, 0.5, method="lower"), overall * _SCALE_MIN, overall))


def _root_mean_square(values: Array) -> Any:
    return np.sqrt(np.mean(np.square(values), axis=-1))


def _compare_summaries(old: Sample, new: Sample, tolerance: float) -> Difference | None:
    before, after = _summary(old), _summary(new)
    allowed = (2 * tolerance + _SUMMARY_PRECISION) * np.nan_to_num(before.get(_SIZE, 0), posinf=0)
    for name in before:
        if name in after and not np.isclose(after[name], before[name], rtol=0, atol=allowed, equal_nan=True):
            return Difference(f"the {name} of {old.type}", f"{before[name]:.5g}", f"{after[name]:.5g}")
    return None


@np.errstate(all="ignore")
def _summary(sample: Sample) -> dict[str, Any]:
    """Two figures of evenly spaced elements, as far as the sample gives them."""
    type_, stride = sample.type, (sample.type.size // _SUMMARY_ELEMENTS) | 1
    if sample.summary:
        mean, size = struct.unpack("<2f", b"\0" + sample.summary[:3] + b"\0" + sample.summary[3:])
        return {_SIZE: size, "mean": mean}
    if sample.whole is not None and type_.size and not type_.dtype.hasobject:
        picked = sample.whole.flat[::stride]
        values = (picked.real + picked.imag if type_.dtype.kind == "c" else picked).astype(np.float64)
        return {_SIZE: np.float32(_root_mean_square(values)), "mean": np.float32(values.mean())}
    if stride == 1 and type_.size and kind(type_.dtype) == "f":
        figures = read_figures(sample.sketch, type_)
        if not figures.non_finite:
            return {_SIZE: np.float32(np.ldexp(figures.norms[0], figures.exponent) / math.sqrt(type_.size))}
    return {}
