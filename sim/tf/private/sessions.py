"""Standing between a TensorFlow 1 Session and its runtime."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.client import session as sessions
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry, ops
from tensorflow.python.ops import control_flow_util

from tpusim.channels.faults import InputError
from tpusim.support.patching import replacing, wrapping
from tpusim.tf.private import Traced, calling_line, traces
from tpusim.tf.private.devices import is_in_cluster
from tpusim.tf.private.session_runtime import Runtime

_DRIVER = "_tpusim_driver"  # On a Session.
# TensorFlow's own way to run: it takes the tensors to fetch and the operations to run.
RunInTensorFlow: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], list[Any]]

eagerly = context.eager_mode


class PartialRun(str):
    """The handle of one. TensorFlow's own cannot leave a feed for later in a Session that places pruned graphs."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # Of the tensors that were fed or fetched, or that a stateful op gave.
        self.done: set[str] = set()  # The stateful ops that have run.


class Request(NamedTuple):
    """One `Session.run`, in flat lists."""

    feeds: Mapping[str, Any]  # By the tensor's name.
    fetches: Sequence[Any]
    targets: Sequence[Any]
    timeout_seconds: float  # 0 is none.
    partial: PartialRun | None


class _Closed(RuntimeError, SystemExit):
    pass


class _Cancelled(tf.errors.CancelledError, SystemExit):  # type: ignore[misc]
    pass


class Driver(Protocol):
    def run(self, request: Request, in_tensorflow: RunInTensorFlow) -> list[Any]: ...

    def close(self) -> None: ...


def function_traces(graph: Any, names: Sequence[str]) -> list[Traced]:
    """Of those functions of the graph's library, and of all that they call."""
    found = (trace for name in names if name in graph._functions for trace in traces(graph._functions[name]))
    return list({trace.definition.signature.name: trace for trace in found}.values())


def reference_inputs(op: str) -> list[int]:
    """The positions at which it takes a reference variable itself, and not its value."""
    definition = op_def_registry.get(op)
    return [index for index, argument in enumerate(definition.input_arg if definition else ()) if argument.is_ref]


def _local_config(config: Any) -> Any:
    """Only what a run needs is placed, since the CPU has no kernels for a TPU's ops."""
    local = tf.compat.v1.ConfigProto()
    local.CopyFrom(context.context().config if config is None else config)
    local.ClearField("cluster_def")
    local.graph_options.place_pruned_graph = local.allow_soft_placement = True
    local.intra_op_parallelism_threads = local.intra_op_parallelism_threads or 1
    return local


def _timeout_seconds(session: Any, options: Any) -> float:
    given = tf.compat.v1.RunOptions.FromString(c_api.TF_GetBuffer(options)).timeout_in_ms if options else 0
    return float(max(given or session._config.operation_timeout_in_ms, 0) / 1000)


def _callable(session: Any, fetches: Any, feeds: Sequence[Any], options: Any = None) -> Callable[..., Any]:
    def call(*values: Any, **keywords: Any) -> Any:
        return session.run(fetches, dict(zip(feeds, values, strict=False)), **{"options": options, **keywords})

    return call


@contextmanager
def intercepting_sessions(adopt: Callable[[Runtime], Driver], needs_a_tpu: Callable[[Any], bool]) -> Iterator[None]:
    """Each new Session is a local one, whatever its target, and its runs go to the driver that `adopt` gives."""
    drivers: weakref.WeakSet[Any] = weakref.WeakSet()
    closed: weakref.WeakSet[Any] = weakref.WeakSet()  # From the moment at which a Session begins to close.

    def construct(original: Any, session: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        kinds = (target, str | bytes), (graph, tf.Graph), (config, tf.compat.v1.ConfigProto)
        if not all(value is None or isinstance(value, kind) for value, kind in kinds):
            original(session, target, graph, config)  # It says what is wrong.
            return
        original(session, "", tf.Graph(), _local_config(config))
        runtime = Runtime(session, tf.compat.v1.get_default_graph() if graph is None else graph)
        # These outlast the block, and so the Session goes on working.
        session._graph, session._extend_graph = runtime.graph, runtime.catch_up
        setattr(session, _DRIVER, driver := adopt(runtime))
        drivers.add(driver)

    def driver_of(session: Any) -> Any:
        return driver if (driver := getattr(session, _DRIVER, None)) in drivers else None

    def run(original: Any, session: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any) -> Any:
        def in_tensorflow(fetches: Sequence[Any], targets: Sequence[Any]) -> list[Any]:
            return list(original(session, handle, targets, fetches, feeds, *rest))

        if driver := driver_of(session):
            named = {tensor.deref().name: value for tensor, value in feeds.items()}
            request = Request(named, fetches, targets, _timeout_seconds(session, rest[0]), handle)
            return driver.run(request, in_tensorflow)
        if any(map(needs_a_tpu, session.graph.as_graph_def().node)):
            raise InputError(f"The Session at {calling_line()} is older than the simulator. Make it inside the block.")
        return in_tensorflow(fetches, targets)

    def run_or_end(original: Any, session: Any, *args: Any) -> Any:
        """Whether a daemon sees the close before the script ends is chance, so that is no failure of the script."""
        try:
            return original(session, *args)
        except (RuntimeError, tf.errors.CancelledError) as error:
            if not (session in closed and threading.current_thread().daemon):
                raise
            if isinstance(error, RuntimeError):
                raise _Closed(*error.args) from None
            raise _Cancelled(None, None, error.message) from None

    def set_up_partial_run(original: Any, session: Any, *args: Any, **kwargs: Any) -> Any:
        return PartialRun() if driver_of(session) else original(session, *args, **kwargs)

    def make_callable(original: Any, session: Any, fetches: Any, feed_list: Any = None, *args: Any, **kw: Any) -> Any:
        """With a list of feeds, even an empty one, it calls `run`."""
        return original(session, fetches, () if feed_list is None else feed_list, *args, **kw)

    def from_options(original: Any, session: Any, wanted: Any) -> Any:
        if wanted.tensor_connection:
            return original(session, wanted)
        call = _callable(session, (list(wanted.fetch), list(wanted.target)), list(wanted.feed), wanted.run_options)
        return lambda *values, **keywords: call(*values, **keywords)[0]

    def close(original: Any, session: Any) -> None:
        closed.add(session)
        if driver := driver_of(session):
            driver.close()
        original(session)

    def reset(original: Any, target: Any, *args: Any) -> None:
        if not target:  # Any other would be a server's.
            original(target, *args)

    base = partial(wrapping, sessions.BaseSession)
    with (
        base("__init__", construct),
        base("_run", run_or_end),
        base("_do_run", run),
        base("partial_run_setup", set_up_partial_run),
        base("make_callable", make_callable),
        base("_make_callable_from_options", from_options),
        base("close", close),
        wrapping(c_api, "TF_Reset", reset),
    ):
        yield


@contextmanager
def building_graphs(seed: int) -> Iterator[None]:
    """A graph with no seed has this one. In a cluster, loops and branches are functions, as XLA would make them."""

    def seed_of(graph: Any) -> Any:
        return seed if graph._seed is None and not graph.building_function else graph._seed

    def disable_eager_execution(original: Callable[[], None]) -> None:
        """Attaching has made an eager context. A variable that is made in a loop's body must not be lifted into it."""
        original()
        if len(context.context().context_switches.stack) <= 1 and not ops._default_graph_stack.stack:
            context.context()._context_switches = context._ContextSwitchStack(False)

    with (
        wrapping(ops, "disable_eager_execution", disable_eager_execution),
        wrapping(tf.compat.v1, "disable_eager_execution", disable_eager_execution),
        replacing(ops.Graph, "seed", property(seed_of, ops.Graph.seed.fset)),
        wrapping(control_flow_util, "EnableControlFlowV2", lambda original, graph: original(graph) or is_in_cluster()),
    ):
        yield
