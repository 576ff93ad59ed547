"""Calling the user's Python from the host, and blaming the right line when it goes wrong."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tpusim.channels.faults import ChannelError, Fault, RuntimeFault
from tpusim.channels.messages import Expected
from tpusim.devices.common.user_frames import user_frames
from tpusim.devices.hlo.casting import DoesNotFit, cast_faithfully
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Node


def call_python(callbacks: Mapping[bytes, Callable[..., Any]], node: Node, inputs: Sequence[Array]) -> list[Array]:
    """Run a PyFunc node. The callback gets copies, because arrays are shared with the cores."""
    try:
        returned = callbacks[node.attrs["token"]](*map(np.array, inputs))
    except Fault:
        raise
    except Exception as error:
        raise callback_raised(str(node.origin), error) from None
    if not node.dtypes:
        return []
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) != len(node.dtypes):
        raise callback_mismatch(str(node.origin), f"{len(results)} results", str(len(node.dtypes)))
    shapes = [shape.dims if shape.is_known else None for shape in node.attrs.get("_output_shapes", ())]
    shapes += [None] * (len(results) - len(shapes))
    return [_conform(node, *each) for each in zip(results, node.dtypes, shapes, strict=False)]


def _conform(node: Node, result: Any, dtype: DType, shape: tuple[int, ...] | None) -> Array:
    array, expected = np.array(result), Expected(dtype.numpy, shape)
    if dtype is DType.STRING and array.dtype.kind in "SU":
        array = (np.char.encode(array) if array.dtype.kind == "U" else array).astype(object)
    elif np.can_cast(array.dtype, dtype.numpy, "same_kind"):
        array = array.astype(object) if dtype.numpy.hasobject else _cast(str(node.origin), array, dtype.numpy)
    if not expected.admits(array):
        got = type(result).__name__ if array.dtype.hasobject else str(ArrayType.of(array))
        raise callback_mismatch(str(node.origin), got, str(expected))
    return array


def _cast(place: str, result: Array, dtype: np.dtype[Any]) -> Array:
    try:
        return cast_faithfully(result, dtype)
    except DoesNotFit as error:
        declared = ArrayType(dtype, result.shape)
        raise callback_mismatch(place, f"{ArrayType.of(result)} ({error})", str(declared)) from None


def callback_raised(place: str, error: BaseException) -> RuntimeFault:
    return RuntimeFault(
        f"The host callback of {place} raised {traceback.format_exception_only(error)[-1].strip()}",
        remedy="handle it in the callback. On a TPU the core would wait for the answer for ever.",
        places=[place],
        details=[f"in {frame.name} ({Path(frame.filename).name}:{frame.lineno})" for frame in user_frames(error)],
    )


def callback_mismatch(place: str, returned: str, declared: str) -> ChannelError:
    return ChannelError(
        f"The host callback of {place} returned {returned}, but the program declares {declared}.",
        remedy="return what was declared. A TPU would hang at some later operation, with no message.",
        places=[place],
    )
