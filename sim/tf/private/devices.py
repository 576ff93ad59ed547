"""TensorFlow's Python code sees the slice's devices, while its runtime has only this process's CPU."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl import api
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.distribute import device_util, mirrored_run, one_device_strategy, tpu_strategy, tpu_util
from tensorflow.python.distribute.cluster_resolver.tpu.tpu_cluster_resolver import TPUClusterResolver
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import device as device_functions
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.tpu import tpu, tpu_replication, tpu_strategy_util

from tpusim.support.patching import replacing, wrapping
from tpusim.tf.private import HOST, Tensor

_HOME = "_tpusim_home"  # On a variable's handle: the TPU that it was made on.
_AUTOGRAPH = "tensorflow.python.autograph."
# The code of TensorFlow's that opens a device scope for the script's own work.
_ON_THE_SCRIPTS_BEHALF = (
    ops.device_v2.__code__,
    one_device_strategy.OneDeviceExtended._call_for_each_replica.__code__,
    mirrored_run._MirroredReplicaThread.run.__code__,
)


class _ThreadState(threading.local):
    tpu = ""  # What the eager device scopes add up to, if that is a TPU.
    device = ""
    assignment: Any = None  # Of the cluster that is being traced.


_STATE = _ThreadState()


def device_name(device: Any) -> str:
    if isinstance(device, tf.config.LogicalDevice):
        return str(device.name)
    return str(device.to_string()) if isinstance(device, tf.DeviceSpec) else device


def current_tpu() -> str:
    """The TPU that this thread's device scopes name, or the empty string."""
    return _STATE.tpu if ops.executing_eagerly_outside_functions() else _only_tpu(device_util.current())


def is_in_cluster() -> bool:
    return tpu_util.enclosing_tpu_context() is not None


def set_text_attr(op: Any, name: str, text: str) -> None:
    op._set_attr(name, tf.compat.v1.AttrValue(s=text.encode()))


@cache
def _only_tpu(device: str) -> str:
    return device if tf.DeviceSpec.from_string(device).device_type == "TPU" else ""


@cache
def _local(device: str) -> str:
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


class _EagerScope:
    """Enters the CPU, and remembers what was asked for. Like TensorFlow's own, it can be entered many times."""

    def __init__(self, original: Callable[..., Any], runtime: Any, device: Any) -> None:
        self._name = device_name(device)
        self._real = original(runtime, None if device is None else _local(self._name))
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._real.__enter__()
        self._outer.append(_STATE.device)
        self._move_to("" if self._name is None else _merged(_STATE.device, self._name))

    def __exit__(self, *exception: object) -> None:
        self._move_to(self._outer.pop())
        self._real.__exit__(*exception)

    @staticmethod
    def _move_to(device: str) -> None:
        _STATE.device, _STATE.tpu = device, _only_tpu(device)


@contextmanager
def mapping_devices(on_tpu_op: Callable[[Any], None], unmapped_ops: frozenset[str]) -> Iterator[None]:
    """What is placed on a TPU, or on another host, goes to the CPU. `on_tpu_op` first sees each such op of a graph."""

    def place(original: Callable[..., None], graph: Any, op: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, op, *args, **kwargs)
        # TensorFlow also passes a dummy, to learn the current device.
        if isinstance(op, tf.Operation) and op.type not in unmapped_ops and _local(device := op.device) != device:
            if _only_tpu(device):
                on_tpu_op(op)
            op._set_device(_local(device))

    def new_iterator(original: Callable[..., None], *args: Any, source_device: str = "/cpu:0", **kwargs: Any) -> None:
        original(*args, source_device=_local(source_device), **kwargs)

    with (
        wrapping(context.Context, "device", _EagerScope),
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


@contextmanager
def finding_copies_by_device(topology: Any) -> Iterator[None]:
    """A variable names the TPU that it was made on, so TensorFlow's own code picks the copy for a core."""

    def new_handle(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        handle = original(*args, **kwargs)
        if home := current_tpu():
            setattr(handle, _HOME, home)
        return handle

    def device_or_home(real: Any) -> property:
        return property(lambda tensor: getattr(tensor, _HOME, None) or real.__get__(tensor))

    def current(original: Callable[[], str]) -> str:
        return _STATE.tpu if _STATE.tpu and ops.executing_eagerly_outside_functions() else original()

    @cache  # Each read of a distributed variable asks this of every copy.
    def canonical(original: Callable[..., str], is_eager: bool, *args: Any, **kwargs: Any) -> str:
        return original(*args, **kwargs)

    def canonicalize(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        return canonical(original, ops.executing_eagerly_outside_functions(), *args, **kwargs)

    def trace_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In a strategy's scope a function has a trace for each device, which uses that device's copies."""
        key = original(*args, **kwargs)
        if _STATE.tpu and key.context.device_functions and ops.executing_eagerly_outside_functions():
            devices = (device_functions.merge_device(_STATE.tpu),)
            return key._replace(context=key.context._replace(device_functions=devices))
        return key

    def replicate(
        original: Callable[..., Any],
        computation: Any,
        inputs: Any = None,
        infeed_queue: Any = None,
        device_assignment: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        replicas = len(inputs) if isinstance(inputs, list) else 1
        before, _STATE.assignment = _STATE.assignment, device_assignment or _in_host_order(topology, replicas)
        try:
            return original(computation, inputs, infeed_queue, device_assignment, *args, **kwargs)
        finally:
            _STATE.assignment = before

    # A packed handle needs a real device for each part. A TPU resolves it by the cluster's own devices, and so do we.
    never_packed = property(lambda strategy: False, lambda strategy, value: None)
    with ExitStack() as stack:
        for strategy in (tpu_strategy.TPUStrategyV2, tpu_strategy.TPUStrategy, tpu_strategy.TPUStrategyV1):
            stack.enter_context(replacing(strategy, "_enable_packed_variable_in_eager_mode", never_packed))
        for kind in (ops.EagerTensor, ops.SymbolicTensor):
            stack.enter_context(replacing(kind, "device", device_or_home(kind.device)))
        for change in (
            wrapping(resource_variable_ops, "_variable_handle_from_shape_and_dtype", new_handle),
            wrapping(device_util, "current", current),
            wrapping(device_util, "canonicalize", canonicalize),
            wrapping(function_context, "make_function_context", trace_key),
            wrapping(tpu, "split_compile_and_replicate", replicate),
            replacing(tpu_replication, "_enclosing_tpu_device_assignment", lambda: _STATE.assignment),
        ):
            stack.enter_context(change)
        yield


def _in_host_order(topology: Any, replicas: int) -> Any:
    """The DeviceAssignment of a cluster that states none. The passes refuse one that has too many replicas."""
    cores = [[core] for task in topology.device_coordinates for core in task]
    return tf.tpu.experimental.DeviceAssignment(topology, cores[:replicas]) if 0 < replicas <= len(cores) else None


@contextmanager
def standing_in_for_system(metadata: Any, topology: Any) -> Iterator[None]:
    """TPUClusterResolver's own constructor, which asks a cloud's metadata server, is replaced under all its names.

    Every resolver is then a local one, as on a TPU VM, and there is no cluster to connect to.
    """

    def construct(resolver: Any, tpu: Any = None, zone: Any = None, project: Any = None, *_: Any, **__: Any) -> None:
        resolver._tpu, resolver._tpu_topology, resolver._cloud_tpu_client = "local", None, None
        resolver._coordinator_name = resolver._coordinator_address = None
        resolver.task_type, resolver.task_id = "worker", 0

    def initialize(resolver: Any, resolver_class: type) -> Any:
        if resolver is not None:
            resolver.set_tpu_topology(topology.serialized())
        return topology

    def with_tpus(make: Callable[[str], Any]) -> Callable[..., list[Any]]:
        def list_devices(original: Callable[..., list[Any]], runtime: Any, device_type: str | None = None) -> list[Any]:
            tpus = [make(each.name) for each in metadata.devices if each.device_type == "TPU"]
            return original(runtime, device_type) + (tpus if device_type in (None, "TPU") else [])

        return lambda original, *args, **kwargs: [each for each in list_devices(original, *args, **kwargs) if each]

    def physical(name: str) -> Any:
        spec = tf.DeviceSpec.from_string(name)
        return None if spec.task else tf.config.PhysicalDevice(f"/physical_device:TPU:{spec.device_index}", "TPU")

    logical = partial(tf.config.LogicalDevice, device_type="TPU")
    with (
        replacing(TPUClusterResolver, "__init__", construct),
        replacing(TPUClusterResolver, "get_tpu_system_metadata", lambda resolver: metadata),
        replacing(tpu_strategy_util, "initialize_tpu_system_impl", initialize),
        replacing(tpu_strategy_util, "shutdown_tpu_system_impl", lambda *_: None),
        wrapping(context.Context, "list_logical_devices", with_tpus(logical)),
        wrapping(context.Context, "list_physical_devices", with_tpus(physical)),
    ):
        yield
