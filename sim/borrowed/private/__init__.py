"""Every private name of TensorFlow's that tpusim relies on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from unittest.mock import patch

import tensorflow as tf

from tpusim.devices.faults import InputError
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.graph.sources import LIBRARY_FILE
from tpusim.user_frames import is_users

TESTED_VERSIONS = ("2.22",)
if ".".join(tf.__version__.split(".")[:2]) not in TESTED_VERSIONS:
    raise InputError(
        f"tpusim works with TensorFlow {' and '.join(TESTED_VERSIONS)}, and {tf.__version__} is installed. "
        "pip install 'tpusim[tensorflow]' brings a version that fits."
    )

# ruff: noqa: E402
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import session
from tensorflow.python.data.ops import dataset_ops, multi_device_iterator_ops, structured_function
from tensorflow.python.distribute import tpu_strategy
from tensorflow.python.distribute.cluster_resolver.tpu.tpu_cluster_resolver import TPUClusterResolver
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import kernels, op_def_registry, ops
from tensorflow.python.ops import handle_data_util, resource_variable_ops
from tensorflow.python.saved_model import loader_impl
from tensorflow.python.tpu import tpu, tpu_replication, tpu_strategy_util
from tensorflow.python.util import tf_stack

Tensor: TypeAlias = Any
Compiled: TypeAlias = Any  # A traced function, as TensorFlow's runtime knows it.
Runner: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]
HOST = "/job:localhost/replica:0/task:0/device:CPU:0"

optimization_barrier = xla.optimization_barrier


def use_one_thread_per_op() -> None:
    """The bits of a sum depend on how many threads share it. TensorFlow fixes their number at its first op."""
    if context.context()._context_handle is None:
        tf.config.threading.set_intra_op_parallelism_threads(1)


def restart_random_ops() -> None:
    """A random op's stream lives in its cached kernel."""
    context.context().clear_kernel_cache()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    before = context.global_seed()
    tf.random.set_seed(seed)
    try:
        yield
    finally:
        tf.random.set_seed(before)


def execute(op: str, attrs: tuple[Any, ...], inputs: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    """Run one op on the CPU. `attrs` alternates names and values."""
    runtime = context.context()
    runtime.ensure_initialized()
    try:
        return pywrap_tfe.TFE_Py_Execute(runtime._handle, HOST, op, list(inputs), attrs, count) or ()
    except ops.core._NotOkStatusException as status:
        raise ops.core._status_to_exception(status) from None


def new_tensor(array: Array, dtype: int) -> Tensor:
    context.ensure_initialized()
    return ops.EagerTensor(array, HOST, dtype)


def tensor_contents(tensor: Tensor) -> Any:
    """As `tensor.numpy()`, without the copy. TensorFlow never writes to a buffer that is shared."""
    return tensor._numpy()


def variable_spec(handle: Tensor) -> Any:
    """The TensorSpec of the variable behind a handle, or None for any other resource."""
    described = list(handle._handle_data.shape_and_type) if handle._handle_data else []
    if len(described) != 1 or described[0].dtype == tf.variant.as_datatype_enum:
        return None
    return tf.TensorSpec(described[0].shape, described[0].dtype)


def resource_name(handle: Tensor) -> str:
    return str(getattr(handle, "_name", "resource")).removesuffix(":0")


def new_variable(type_: ArrayType) -> Tensor:
    """The handle of an uninitialised variable, which no distribution strategy gets to mirror."""
    like = tf.zeros((), type_.dtype)
    return resource_variable_ops.eager_safe_variable_handle(like, type_.shape, None, "variable", graph_mode=False)


def register_functions(graph_def: bytes) -> None:
    for definition in tf.compat.v1.GraphDef.FromString(graph_def).library.function:
        if not context.context().has_function(definition.signature.name):
            context.context().add_function_def(definition)


def takes_references(op: str) -> bool:
    definition = op_def_registry.get(op)
    return any(argument.is_ref for argument in (*definition.input_arg, *definition.output_arg))


def has_cpu_kernel(op: str) -> bool:
    return any(kernel.device_type in ("CPU", "DEFAULT") for kernel in kernels.get_registered_kernels_for_op(op).kernel)


def load_saved_model(folder: Path) -> Any:
    """Of the graphs of a TensorFlow 1 model, the one for serving on a TPU is preferred."""
    use_one_thread_per_op()
    try:
        tag_sets = [set(graph.meta_info_def.tags) for graph in loader_impl.parse_saved_model(str(folder)).meta_graphs]
        return tf.saved_model.load(str(folder), max(tag_sets, key=lambda tags: ("serve" in tags, "tpu" in tags)))
    except (OSError, ValueError, KeyError, RuntimeError, tf.errors.OpError) as error:
        raise InputError(f"TensorFlow cannot load the SavedModel {folder}: {' '.join(str(error).split())}") from None


def calling_line() -> str:
    """The innermost `file:line` of the user's own on the stack, seen through AutoGraph's rewriting."""
    frames = (frame for frame in reversed(list(tf_stack.extract_stack())) if is_users_file(frame.filename))
    return next((f"{frame.filename}:{frame.lineno}" for frame in frames), "")


def is_users_file(filename: str) -> bool:
    return is_users(filename) and not LIBRARY_FILE.search(filename)


class Traced(NamedTuple):
    definition: Any
    debug_info: Any  # None for a Defun.
    graph: Any  # The FuncGraph, unless the function came from a definition alone.


def _family(function: Compiled) -> list[Compiled]:
    """Some may be TensorFlow 1 Defuns, which tf.nn.ctc_loss still makes."""
    found, pending = {function.name: function}, [function]
    while pending:
        parent = pending.pop()
        children = parent.children if isinstance(parent, AtomicFunction) else parent._sub_functions.values()
        fresh = {child.name: child for child in children if child.name not in found}
        found.update(fresh)
        pending += fresh.values()
    return list(found.values())


def definitions(function: Compiled) -> list[Any]:
    """The FunctionDef of a function, then those of all that it calls."""
    return [each.cached_definition for each in _family(function)]


def traces(function: Compiled) -> list[Traced]:
    """In the order of `definitions`."""
    return [
        Traced(each.cached_definition, each.graph_debug_info, each._cached_graph)
        if isinstance(each, AtomicFunction)
        else Traced(each.cached_definition, None, None)
        for each in _family(function)
    ]


def _wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """While entered, `owner.name` is `wrapper`, which is given the original before the caller's arguments."""
    call = partial(wrapper, getattr(owner, name))
    return patch.object(owner, name, lambda *args, **kwargs: call(*args, **kwargs))


def intercepting_calls(choose: Callable[[Compiled, Sequence[Tensor]], Runner | None]) -> Any:
    """`choose` sees each eager call of a traced function, and may return what runs in TensorFlow's place."""

    def call_flat(original: Callable[..., Any], function: Compiled, *inputs: Tensor) -> Any:
        if not (context.executing_eagerly() and (runner := choose(function, inputs))):
            return original(function, *inputs)
        with record.stop_recording():
            outputs = list(runner(list(map(tf.convert_to_tensor, inputs))))
        for output, declared in zip(outputs, function.function_type.flat_outputs, strict=True):
            if declared.dtype._handle_data:
                handle_data_util.set_handle_data(output, declared.dtype._handle_data.shape_inference)
        return outputs or None

    return _wrapping(AtomicFunction, "call_flat", call_flat)


@contextmanager
def watching_variables(
    on_use: Callable[[Tensor], None], on_dataset_capture: Callable[[Tensor], None]
) -> Iterator[None]:
    """`on_use` is given a variable's handle just before TensorFlow's Python code gets it."""

    def get_handle(variable: Any) -> Tensor:
        if "_handle" not in variable.__dict__:
            raise AttributeError("_handle")
        on_use(handle := variable.__dict__["_handle"])
        return handle

    def trace_for_dataset(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        for captured in getattr(wrapper.function, "captured_inputs", ()):
            on_dataset_capture(captured)

    handle = property(get_handle, lambda variable, handle: variable.__dict__.update(_handle=handle))
    with (
        patch.object(resource_variable_ops.BaseResourceVariable, "_handle", handle, create=True),
        _wrapping(structured_function.StructuredFunctionWrapper, "__init__", trace_for_dataset),
    ):
        yield


def watching_clusters(on_cluster: Callable[[Any], None]) -> Any:
    """`on_cluster` is given the first replica's inputs as each cluster is traced, by the names that the user knows."""

    def replicate(original: Callable[..., Any], computation: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        if inputs and isinstance(inputs, list):
            is_from_strategy = getattr(computation, "__name__", "") == "replicated_fn"
            on_cluster({"args": inputs[0][1], "kwargs": inputs[0][2]} if is_from_strategy else {"inputs": inputs[0]})
        return original(computation, inputs, *args, **kwargs)

    return _wrapping(tpu, "split_compile_and_replicate", replicate)


def watching_traces(on_trace: Callable[[Any, Any], None]) -> Any:
    """`on_trace` is given an object that belongs to the tf.function being traced, and the new FuncGraph."""

    def create(original: Callable[..., Any], function_type: Any, type_context: Any, graph: Any, options: Any) -> Any:
        if options.function_captures is not None:
            on_trace(options.function_captures, graph)
        return original(function_type, type_context, graph, options)

    return _wrapping(tracing_compilation, "_create_concrete_function", create)


def relaxing_mixed_shapes(on_relax: Callable[[], None]) -> Any:
    """Padding compares the replicas' static shapes, and raises if a size is None on one and a number on another."""

    def pad(original: Callable[..., Any], inputs: Sequence[Sequence[Tensor]], *args: Any) -> Any:
        try:
            return original(inputs, *args)
        except TypeError:
            on_relax()
        shapes = ([x.shape for x in values] for values in zip(*inputs, strict=True))
        common = [reduce(tf.TensorShape.most_specific_compatible_shape, each) for each in shapes]
        return original([list(map(tf.compat.v1.placeholder_with_default, each, common)) for each in inputs], *args)

    return _wrapping(tpu, "_pad_all_input", pad)


@contextmanager
def mapping_devices(local: Callable[[str], str], unmapped_ops: frozenset[str]) -> Iterator[None]:
    """Whatever TensorFlow places on a device goes to `local(device)` instead."""

    def eager_scope(original: Callable[..., Any], runtime: Any, name: Any) -> Any:
        return original(runtime, name if name is None else local(device_name(name)))

    def place(original: Callable[..., None], graph: Any, op: Any) -> None:
        original(graph, op)
        if op.device and op.type not in unmapped_ops and local(op.device) != op.device:
            op._set_device(local(op.device))

    def new_iterator(original: Callable[..., None], *args: Any, source_device: str = "/cpu:0", **kwargs: Any) -> None:
        original(*args, source_device=local(source_device), **kwargs)

    # A packed handle has one part for each device, and here all replicas' variables are on one.
    never_packed = property(lambda strategy: False, lambda strategy, value: None)
    with ExitStack() as stack:
        stack.enter_context(_wrapping(context.Context, "device", eager_scope))
        stack.enter_context(_wrapping(ops.Graph, "_apply_device_functions", place))
        stack.enter_context(_wrapping(multi_device_iterator_ops.OwnedMultiDeviceIterator, "__init__", new_iterator))
        # Nor can a replica's variable be found by its device. A strategy lists them in the order of its replicas.
        stack.enter_context(patch.object(tpu_replication, "_enclosing_tpu_device_assignment", lambda: None))
        for strategy in (tpu_strategy.TPUStrategyV2, tpu_strategy.TPUStrategy, tpu_strategy.TPUStrategyV1):
            stack.enter_context(
                patch.object(strategy, "_enable_packed_variable_in_eager_mode", never_packed, create=True)
            )
        yield


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Each iterator has a thread that tunes its buffers, and a distributed one has another for each device.

    On a busy machine such a thread can miss its cancellation, and deleting the iterator then waits a minute for it.
    """
    options = tf.data.Options()
    options.autotune.enabled = False

    def untuned(original: Callable[..., Any], *args: Any) -> Any:
        return original(*args).with_options(options)

    # Every dataset passes through _apply_debug_options just before it gets an iterator.
    with _wrapping(dataset_ops.DatasetV2, "_apply_debug_options", untuned):
        yield


def watching_sessions(on_run: Callable[[Any], None]) -> Any:
    """`on_run` is given the graph each time a TensorFlow 1 Session is about to run a part of it."""

    def run(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
        on_run(runner.graph)
        return original(runner, *args, **kwargs)

    return _wrapping(session.BaseSession, "run", run)


def device_name(device: Any) -> str:
    if isinstance(device, tf.config.LogicalDevice):
        return str(device.name)
    return str(device.to_string()) if isinstance(device, tf.DeviceSpec) else device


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
        patch.multiple(TPUClusterResolver, __init__=construct, get_tpu_system_metadata=lambda resolver: metadata),
        patch.multiple(
            tpu_strategy_util, initialize_tpu_system_impl=initialize, shutdown_tpu_system_impl=lambda *_: None
        ),
        _wrapping(context.Context, "list_logical_devices", with_tpus(logical)),
        _wrapping(context.Context, "list_physical_devices", with_tpus(physical)),
    ):
        yield
