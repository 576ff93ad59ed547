"""Summary protos as TensorFlow's kernels make them. Unsuitable inputs raise ValueError."""

import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tpusim.devices.common.protos import load_messages
from tpusim.devices.hlo.types import Array
from tpusim.tf.graph import values as graph_values


def messages() -> SimpleNamespace:
    return load_messages(Path(__file__).with_name("event.binpb"))


def scalar(array: Array, what: str) -> Any:
    if array.ndim:
        raise ValueError(f"{what} must be a scalar, not of shape {list(array.shape)}")
    return array.item()


def scalars(tags: Array, values: Array) -> Any:
    if tags.shape != values.shape:
        raise ValueError(f"its tags have shape {list(tags.shape)}, but its values have shape {list(values.shape)}")
    pairs = zip(tags.flat, values.astype(np.float64).flat, strict=True)
    return messages().Summary(value=[{"tag": _text(tag), "simple_value": value} for tag, value in pairs])


def tensor(tag: Array, value: Array, metadata: Array) -> Any:
    proto = graph_values.messages().TensorProto()
    graph_values.encode_tensor(value.copy(), proto)  # A broadcast view would be written as one element.
    fields = {"tensor": proto.SerializeToString(), "metadata": scalar(metadata, "its metadata")}
    return messages().Summary(value=[{"tag": _text(scalar(tag, "its tag")), **fields}])


def histogram(tag: Array, values: Array) -> Any:
    name, flat, limits = _text(scalar(tag, "its tag")), values.astype(np.float64).ravel(), _bucket_limits()
    if not np.isfinite(flat).all():
        raise ValueError(f"the values of the histogram '{name}' hold a NaN or an infinity")
    counts = np.bincount(np.searchsorted(limits[:-1], flat, side="right"), minlength=len(limits))
    # Of a run of empty buckets only the last is written.
    is_written = (counts > 0) | np.append(counts[1:] > 0, True)
    with np.errstate(over="ignore"):
        total, squares = (np.cumsum(np.append(0.0, each))[-1] for each in (flat, flat * flat))
    fields = {
        "min": flat.min(initial=limits[-1]),
        "max": flat.max(initial=limits[0]),
        "num": flat.size,
        "sum": total,
        "sum_squares": squares,
        "bucket_limit": limits[is_written].tolist(),
        "bucket": counts[is_written].tolist(),
    }
    return messages().Summary(value=[{"tag": name, "histo": fields}])


def joined(serialized: Iterable[bytes]) -> Any:
    summary = messages().Summary()
    try:
        for each in serialized:
            summary.MergeFromString(each)
    except DecodeError:
        raise ValueError("one of its inputs is not a serialized Summary") from None
    return summary


def merged(serialized: Iterable[bytes]) -> Any:
    summary, seen = joined(serialized), set()
    for value in summary.value:
        if value.tag and value.tag in seen:
            raise ValueError(f"two of its inputs have the tag '{value.tag}'. Give each summary its own")
        seen.add(value.tag)
    return summary


def _text(tag: bytes) -> str:
    return tag.decode(errors="replace")


@cache
def _bucket_limits() -> Array:
    """Each is a tenth larger than the last, on both sides of zero."""
    positive = [1e-12]
    while positive[-1] < 1e20:
        positive.append(positive[-1] * 1.1)
    positive[-1] = sys.float_info.max
    return np.array([*(-limit for limit in reversed(positive)), 0.0, *positive])
