"""TensorFlow's Python code sees the slice's devices, while its runtime has only this process's CPU."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.distribute import device_util, mirrored_run, one_device_strategy, tpu_util
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from tpusim.support.patching import replacing, wrapping
from tpusim.tf.private import HOST

HOME = "_tpusim_home"  # On a tensor: the device that it would be on, if that is a TPU or belongs to another host.
_AUTOGRAPH = "tensorflow.python.autograph."
# The code of TensorFlow's that opens a device scope for the script's own work.
_ON_THE_SCRIPTS_BEHALF = (
    ops.device_v2.__code__,
    one_device_strategy.OneDeviceExtended._call_for_each_replica.__code__,
    mirrored_run._MirroredReplicaThread.run.__code__,
)


class _EagerScopes(threading.local):
    """What a thread's eager device scopes add up to."""

    device = ""
    home = ""  # That, if this process lacks it.
    tpu = ""  # That, if it is a TPU.


SCOPES = _EagerScopes()


def device_name(device: Any) -> str:
    if isinstance(device, tf.config.LogicalDevice):
        return str(device.name)
    return str(device.to_string()) if isinstance(device, tf.DeviceSpec) else device


def current_tpu() -> str:
    """The TPU that this thread's device scopes name, or the empty string."""
    return SCOPES.tpu if ops.executing_eagerly_outside_functions() else only_tpu(device_util.current())


def is_in_cluster() -> bool:
    return tpu_util.enclosing_tpu_context() is not None


def set_text_attr(op: Any, name: str, text: str) -> None:
    op._set_attr(name, tf.compat.v1.AttrValue(s=text.encode()))


@cache
def only_tpu(device: str) -> str:
    return device if tf.DeviceSpec.from_string(device).device_type == "TPU" else ""


@cache
def stand_in_for(device: str) -> str:
    """The device of this process that does its work."""
    spec = tf.DeviceSpec.from_string(device)
    if spec.device_type in ("TPU", "TPU_SYSTEM"):
        spec = spec.replace(device_type="CPU", device_index=0)
    if spec.job or spec.task:
        spec = spec.replace(job=spec.job and "localhost", task=spec.task and 0)
    return str(spec.to_string())


@cache
def _merged(outer: str, inner: str) -> str:
    spec = tf.DeviceSpec.from_string(outer or HOST).make_merged_spec(tf.DeviceSpec.from_string(inner))
    return str(spec.replace(job="localhost").to_string())


@cache
def home_named(device: str) -> str:
    """The full name of a device that this process lacks, or the empty string."""
    name = _merged("", device)
    return "" if stand_in_for(name) == name else name


class _EagerScope:
    """Enters the CPU, and remembers what was asked for. Like TensorFlow's own, it can be entered many times."""

    def __init__(self, original: Callable[..., Any], runtime: Any, device: Any) -> None:
        self._name = device_name(device)
        self._real = original(runtime, None if device is None else stand_in_for(self._name))
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._real.__enter__()
        self._outer.append(SCOPES.device)
        self._move_to("" if self._name is None else _merged(SCOPES.device, self._name))

    def __exit__(self, *exception: object) -> None:
        self._move_to(self._outer.pop())
        self._real.__exit__(*exception)

    @staticmethod
    def _move_to(device: str) -> None:
        SCOPES.device, SCOPES.home, SCOPES.tpu = device, home_named(device), only_tpu(device)


@contextmanager
def mapping_devices(on_tpu_op: Callable[[Any], None], unmapped_ops: frozenset[str]) -> Iterator[None]:
    """What is placed on a TPU, or on another host, goes to the CPU. `on_tpu_op` first sees each such op of a graph."""

    def place(original: Callable[..., None], graph: Any, op: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, op, *args, **kwargs)
        # TensorFlow also passes a dummy, to learn the current device.
        if isinstance(op, tf.Operation) and op.type not in unmapped_ops and stand_in_for(device := op.device) != device:
            if only_tpu(device):
                on_tpu_op(op)
            for output in op.outputs:
                setattr(output, HOME, device)
            op._set_device(stand_in_for(device))

    def new_iterator(original: Callable[..., None], *args: Any, source_device: str = "/cpu:0", **kwargs: Any) -> None:
        original(*args, source_device=stand_in_for(source_device), **kwargs)

    def compiler_ir(original: Callable[..., Any], runtime: Any, device_name: Any, *args: Any, **kwargs: Any) -> Any:
        """The CPU's passes would say nothing of a TPU's, so only the stages before them are given."""
        is_mapped = device_name and not kwargs.get("stage", "").startswith("optimized")
        return original(runtime, stand_in_for(device_name) if is_mapped else device_name, *args, **kwargs)

    with (
        wrapping(context.Context, "device", _EagerScope),
        wrapping(context.Context, "get_compiler_ir", compiler_ir),
        wrapping(ops.Graph, "_apply_device_functions", place),
        wrapping(ops.Graph, "_create_op_helper", place),  # For an op that is colocated with a variable.
        wrapping(multi_device_iterator_ops.OwnedMultiDeviceIterator, "__init__", new_iterator),
    ):
        yield


@contextmanager
def watching_scopes(wrap: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """`wrap` replaces each device scope that the script asks for, by any name. It is given what makes that scope."""
    plain_device, plain_graph_device = ops.device, ops.Graph.device

    def device(device_name_or_function: Any) -> Any:
        make = partial(plain_device, device_name_or_function)
        return wrap(make) if _is_the_scripts(sys._getframe(1)) else make()

    def graph_device(graph: Any, device_name_or_function: Any) -> Any:
        if _is_the_scripts(sys._getframe(1)) and not context.executing_eagerly() and graph is ops.get_default_graph():
            return wrap(partial(plain_device, device_name_or_function))
        return plain_graph_device(graph, device_name_or_function)

    for function in (device, graph_device):
        api.autograph_artifact(function)  # Or AutoGraph would rewrite it.
    with (
        replacing(ops, "device", device),
        replacing(tf.compat.v1, "device", device),
        replacing(ops.Graph, "device", graph_device),
    ):
        yield


def _is_the_scripts(frame: FrameType) -> bool:
    while (module := frame.f_globals.get("__name__", "")).startswith(_AUTOGRAPH) and frame.f_back:
        frame = frame.f_back
    is_asked_for = any(frame.f_code is code for code in _ON_THE_SCRIPTS_BEHALF)
    return is_asked_for or not module.startswith("tensorflow.")
