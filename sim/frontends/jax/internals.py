"""Every private name of JAX that the front end uses.

The slice is a second CPU client whose devices say that they are TPUs. It only holds arrays: JAX lowers for it by the
TPU's rules, XLA partitions the result, and the simulator runs that.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax._src import api_util, callback, compiler, config, core, debugging, dispatch, mesh, pjit, pmap, xla_bridge
from jax._src.interpreters import pxla
from jax._src.lib import _jax, xla_client
from jax._src.sharding_impls import _internal_use_concrete_mesh
from jax._src.source_info_util import user_frame
from jaxlib import _hlo, _xla
from jaxlib.mlir import ir

from tpusim.channels.faults import CompileError, InputError
from tpusim.devices.common.user_frames import is_users
from tpusim.devices.hlo.ir import Origin
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.frontends.jax.recompilations import Call, static_arguments
from tpusim.frontends.jax.residence import Residence, Residents, aligned_copy

if TYPE_CHECKING:
    from tpusim.frontends.jax.backend import Backend

# XLA:CPU's passes up to the per-core module, and the one that hands the module to Python.
_PASSES = "async-collective,pre-spmd-partitioner,spmd-partitioner,sharding-removal,cse,dce,apply-xla-transforms"
_CAPTURED = "tpusim_capture"
_PRE_SCHEDULER = 0
_CALLBACK_TARGET = "xla_ffi_python_cpu_callback"


@dataclass(frozen=True, eq=False)
class Callback:
    function: Callable[[Sequence[Array]], Sequence[Any]]
    argument_types: Sequence[ArrayType]
    result_types: Sequence[ArrayType]
    takes_token: bool
    is_awaited: bool  # The core waits for it even if it has no result.
    origin: Origin  # The primitive, the user's function if it has a name, and the line that calls back.
    definition: str  # The function's `file:line`, if it is the user's.

    @property
    def place(self) -> str:
        is_elsewhere = self.definition not in ("", self.origin.source)
        return f"{self.origin}, defined at {self.definition}," if is_elsewhere else str(self.origin)


@dataclass(frozen=True)
class Partitioned:
    """A function's per-core module, and how its arguments and results lie on the devices."""

    name: str
    hlo: bytes
    devices: Sequence[Any]
    callbacks: Sequence[Callback]
    parameter_shardings: Sequence[Any]
    result_shardings: Sequence[Any]
    memory_kinds: Sequence[str]

    def is_replicated(self, result: int) -> bool:
        shardings = self.result_shardings
        return bool(result < len(shardings) and shardings[result].type == _hlo.OpSharding.Type.REPLICATED)


@contextmanager
def standing_in(backend: "Backend") -> Iterator[None]:
    with ExitStack() as undo:
        jax.effects_barrier()
        undo.callback(jax.clear_caches)
        undo.callback(jax.effects_barrier)
        _StandIn(backend, undo).install()
        jax.clear_caches()
        yield


class _StandIn:
    def __init__(self, backend: "Backend", undo: ExitStack) -> None:
        self._backend, self._residents, self._undo = backend, backend.residents, undo
        self._host = xla_bridge._backends.get("cpu")  # Kept, so that the caller's arrays stay usable.
        self._client: Any = None
        self._mapped = Call()
        self._described: dict[Any, dict[str, Any]] = {}

    def install(self) -> None:
        self._set(xla_bridge, "_backends", {})
        self._set(xla_bridge, "_default_backend", None)
        self._set(xla_bridge, "_discover_and_register_pjrt_plugins", self._start_clients)
        self._set(xla_bridge, "_PLATFORM_NAME", SimpleNamespace(value=""))
        # XLA ends the process if it is told both which passes to run and which to skip.
        self._set(config, "enable_remat_opt_pass", SimpleNamespace(value=True))
        self._set(jax.distributed, "initialize", lambda *args, **kwargs: None)  # One process drives every host.
        for name in ("platform", "_raw_platform"):
            self._describe(_jax.Client, name)
        for name in self._backend.describe(0):
            self._describe(_jax.Device, name)
        self._wrap(callback, "emit_python_callback", self._emit_callback)
        self._wrap(jax.interpreters.mlir, "emit_python_callback", self._emit_callback)
        self._wrap(pjit, "_infer_params", self._trace)
        self._wrap(pmap, "_get_dyn_args", self._map)
        self._wrap(pxla.UnloadedMeshExecutable, "from_hlo", self._build)
        self._wrap(compiler, "compile_or_get_cached", self._compile)
        self._wrap(pxla.UnloadedMeshExecutable, "build_unsafe_call", _without_fast_path)
        self._wrap(xla_client, "batched_device_put", self._put)
        self._wrap(pxla, "batched_device_put", self._commit)
        self._wrap(xla_client, "batched_copy_array_to_devices_with_sharding", self._copy)
        self._wrap(dispatch._DeferredShardArg, "result_handler", self._rewrap)
        self._wrap(_jax.ArrayImpl, "delete", self._delete)
        self._wrap(_jax.ArrayImpl, "_replace_with", self._replace)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        self._set(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def _describe(self, owner: type, name: str) -> None:
        original = vars(owner).get(name)

        def get(instance: Any) -> Any:
            if instance in self._described:
                return self._described[instance][name]
            if original is None:
                raise AttributeError(name)
            return original.__get__(instance)

        self._set(owner, name, property(get))

    def _start_clients(self) -> None:
        """JAX calls this before it looks for backends, and looks for none if it finds these."""
        with xla_bridge._backend_lock:
            if self._client is None:
                self._host = self._host or xla_bridge.make_cpu_client()
                self._client = _jax.get_tfrt_cpu_client(asynchronous=False, num_devices=self._backend.device_count)
                self._described.update({each: self._backend.describe(each.id) for each in self._client.devices()})
                self._described[self._client] = {"platform": "tpu", "_raw_platform": "tpu"}
            xla_bridge._backends.update(cpu=self._host, tpu=self._client)
            xla_bridge._default_backend = self._client

    def _emit_callback(
        self,
        emit: Any,
        ctx: Any,
        callback: Any,
        token: Any,
        operands: Any,
        operand_avals: Any,
        result_avals: Any,
        **options: Any,
    ) -> Any:
        """XLA:CPU partitions only its own form of a callback, so that stands in for the transfers until it has."""
        context, arguments = ctx.module_context, (callback, token, operands, operand_avals, result_avals)
        if tuple(context.platforms) != ("tpu",) or options.get("partitioned"):
            return emit(ctx, *arguments, **options)
        emitted = emit(
            replace(ctx, module_context=context.replace(platforms=("cpu",), backend=None)), *arguments, **options
        )
        types = ([ArrayType(*_physical(aval)) for aval in avals] for avals in (operand_avals, result_avals))
        argument_types, result_types = types
        function, name, definition = _unwrap_callback(callback, operand_avals)
        frame = user_frame(ctx.traceback) if ctx.traceback else None
        source = f"{Path(frame.file_name).name}:{frame.start_line}" if frame else definition
        origin = Origin(getattr(ctx.primitive, "name", "callback"), name, source)
        is_awaited = options.get("returns_token", True)
        context.host_callbacks[-1] = Callback(
            function, argument_types, result_types, bool(token), is_awaited, origin, definition
        )
        return emitted

    def _trace(self, infer: Any, function: Any, info: Any, args: Any, kwargs: Any) -> Any:
        traced = infer(function, info, args, kwargs)
        source = traced[0].params["jaxpr"].jaxpr.debug_info.func_src_info
        if pmap.__file__ in source:
            call = self._mapped
        else:
            statics = static_arguments(info.fun_signature, info.static_argnums, args)
            statics.update((name, kwargs[name]) for name in info.static_argnames if name in kwargs)
            call = Call(source, type(function), statics, traced[0].in_tree)
        self._backend.recompilations.calls[source] = call
        return traced

    def _map(self, split: Any, wrapped: Any, static_argnums: Any, args: Any) -> Any:
        """pmap is about to jit a function of its own, which hides the user's and flattens its arguments."""
        dynamic = split(wrapped, static_argnums, args)
        info = api_util.debug_info("pmap", wrapped.f, args, {}, static_argnums=static_argnums)
        statics = static_arguments(api_util.fun_signature(wrapped.f), static_argnums, args)
        self._mapped = Call(info.func_src_info, type(wrapped.f), statics, None, info.arg_names or ())
        return dynamic

    def _build(self, build: Any, name: str, module: Any, **parts: Any) -> Any:
        if parts["backend"] is not self._client:
            return build(name, module, **parts)
        with self._backend.turn():
            _refuse_layouts(name, [*parts["in_layouts"], *parts["out_layouts"]])
            built = build(name, module, **parts)
            program, arguments = built.xla_executable.program, parts["all_args_info"]
            if program.place != name and arguments:  # Otherwise JAX found the program in its cache.
                program.place = name
                names = arguments.debug_info.safe_arg_names(len(arguments.in_avals))
                shardings = dict(zip(sorted(parts["kept_var_idx"]), parts["in_shardings"], strict=False))
                self._backend.recompilations.note(
                    arguments.debug_info.func_src_info, names, arguments.in_avals, shardings
                )
            return built

    def _compile(
        self, compile_: Any, client: Any, module: Any, grid: Any, options: Any, callbacks: Any, devices: Any, *rest: Any
    ) -> Any:
        if client is not self._client:
            return compile_(client, module, grid, options, callbacks, devices, *rest)
        return self._backend.compile(partial(_partition, module, options, callbacks, devices))

    def _put(self, put: Any, aval: Any, sharding: Any, shards: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
        if not devices or devices[0].client is not self._client or not isinstance(aval.dtype, np.dtype):
            return put(aval, sharding, shards, devices, *args, **kwargs)
        # As on a TPU, and unlike on a CPU, the script is free to write to its own array afterwards.
        dtype, _ = _physical(aval)
        copies = {key: aligned_copy(np.asarray(each, dtype)) for key, each in {id(s): s for s in shards}.items()}
        values = [copies[id(shard)] for shard in shards]
        array = put(aval, sharding, values, devices, *args, **kwargs)
        by_core = {device.id: value for device, value in zip(devices, values, strict=True)}
        self._residents.add_from_host(array, by_core, sharding.memory_kind == "device")
        return array

    def _commit(self, put: Any, aval: Any, sharding: Any, shards: Any, *args: Any, **kwargs: Any) -> Any:
        """An array that is put on its own device keeps its buffer."""
        array = put(aval, sharding, shards, *args, **kwargs)
        if (
            len(shards) == 1
            and not self._residents.find(array)
            and sharding._device_assignment[0].client is self._client
        ):
            self._residents.bind(array, self._residents.find(shards[0]) or adopt(self._residents, shards[0]))
        return array

    def _copy(self, copy: Any, arrays: Any, device_lists: Any, shardings: Any, semantics: Any) -> Any:
        results = copy(arrays, device_lists, shardings, semantics)
        for array, result, how in zip(arrays, results, semantics, strict=True):
            if result is not array and how == _jax.ArrayCopySemantics.REUSE_INPUT:
                source, target = ((x.sharding._internal_device_list, x.sharding.memory_kind) for x in (array, result))
                if source == target and source[0][0].client is self._client:
                    self._residents.bind(result, self._residents.find(array) or adopt(self._residents, array))
        return results

    def _rewrap(self, rewrap: Any, deferred: Any, array: Any) -> Any:
        result = rewrap(deferred, array)
        if residence := self._residents.find(array):
            self._residents.bind(getattr(result, "_base_array", result), residence)  # A PRNG key wraps its array.
        return result

    def _delete(self, delete: Any, array: Any) -> None:
        self._residents.forget(array)
        delete(array)

    def _replace(self, replace_with: Any, array: Any, other: Any) -> None:
        replace_with(array, other)
        self._residents.forget(array)
        if residence := self._residents.find(other):
            self._residents.bind(array, residence)


def show(sharding: Any, devices: Sequence[Any], aval: Any, value: Array) -> Any:
    """A single-device array over the value's own memory, if that is aligned. No Residence stands behind it."""
    return _jax.batched_device_put(aval, sharding, [value], devices, enable_x64=True)


def adopt(residents: Residents, array: Any) -> Residence:
    """An array that reached the slice by a copy between devices, or that JAX put together from others."""
    shards = {shard.device.id: aligned_copy(np.asarray(shard)) for shard in array._arrays}
    return residents.add_from_host(array, shards, array.sharding.memory_kind == "device")


@contextmanager
def on_the_host() -> Iterator[None]:
    """Callbacks run on the launching thread, but must not see its device or its mesh."""
    with (
        jax.default_device(jax.devices("cpu")[0]),
        jax.transfer_guard("allow"),
        core.eval_context(),
        _internal_use_concrete_mesh(mesh.empty_concrete_mesh),
        mesh.use_abstract_mesh(mesh.empty_abstract_mesh),
    ):
        yield


def callback_index(instruction: Any, module: Any) -> int | None:
    """Which of the lowering's callbacks an HloInstructionProto calls, if any."""
    if instruction.custom_call_target != _CALLBACK_TARGET:
        return None
    payload = instruction.backend_config_payload
    shared = module.payloads[payload.id] if payload.HasField("id") else b""
    return int(re.findall(rb"index = (\d+)", instruction.backend_config + payload.value + shared)[0])


def _unwrap_callback(function: Any, avals: Sequence[Any]) -> tuple[Callable[[Sequence[Array]], Any], str, str]:
    """The user's function without JAX's wrapper, which logs a traceback and is slow; its name; and its line."""
    if getattr(function, "__module__", "") not in (callback.__name__, debugging.__name__):
        return lambda arrays: function(*arrays), "", ""
    flat = inspect.getclosurevars(function).nonlocals["callback"]
    host = jax.devices("cpu")[:1]
    upload = partial(show, jax.sharding.SingleDeviceSharding(host[0]), host)
    described = [core.ShapedArray(*reversed(_physical(aval))) for aval in avals]
    users = getattr(flat, "callback_func", None)
    takes_leaves = users and flat.in_tree == jax.tree.structure(((0,) * len(avals), {}))
    target: Any = users if takes_leaves else flat

    def call(arrays: Sequence[Array]) -> Any:
        result = target(*map(upload, described, arrays))
        return (result,) if type(result) is np.ndarray else jax.tree.leaves(result)

    code = getattr(users, "__code__", None)
    if code and is_users(code.co_filename):
        return call, code.co_name, f"{Path(code.co_filename).name}:{code.co_firstlineno}"
    return call, getattr(users, "__name__", ""), ""


def _physical(aval: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    aval = core.physical_aval(aval)
    return np.dtype(bool) if aval.dtype == jax.dtypes.float0 else aval.dtype, aval.shape


def _refuse_layouts(name: str, layouts: Sequence[Any]) -> None:
    for layout in layouts:
        order = list(getattr(layout, "major_to_minor", ()))
        if order != sorted(order) or getattr(layout, "tiling", None):
            raise CompileError(
                f"{name} asks for {layout}, but tpusim does not model layouts that a program chooses.",
                remedy="leave the layout out, or use Layout.AUTO.",
            )


def partition_abstractly(lowered: Any) -> tuple[Partitioned, int, Sequence[int]]:
    """Also the number of partitions and the mesh's shape. One device stands for them all, since nothing runs."""
    module, parts = lowered._lowering.stablehlo(), lowered._lowering.compile_args
    inputs, outputs = parts["in_shardings"], parts["out_shardings"]
    size, device = parts["num_devices"], jax.devices()[0]
    _refuse_layouts(lowered._lowering._name, [*parts["in_layouts"], *parts["out_layouts"]])
    open_ends = pxla.get_prop_to_input_output(inputs, outputs, len(parts["ordered_effects"]))
    options = pxla.create_compile_options(module, False, *open_ends, device.client, np.full(size, device, object), {})
    shardings = (*inputs, *outputs, *(parts["intermediate_shardings"] or ()))
    shape = next((each.mesh.axis_sizes for each in shardings if isinstance(each, jax.NamedSharding)), ())
    return _partition(module, options, parts["host_callbacks"], _jax.DeviceList((device,))), size, shape


def _partition(module: Any, options: Any, callbacks: Sequence[Callback], devices: Any) -> Partitioned:
    """Run XLA:CPU as far as the per-core module, and stop it there, before it optimises or generates code."""
    attributes, captured = module.operation.attributes, []
    name = attributes["sym_name"]

    def capture(hlo: bytes) -> None:
        parsed = _hlo.HloModule.from_serialized_hlo_module_proto(hlo)
        if parsed.name == _CAPTURED:  # Another thread may be compiling for the host.
            captured.append((hlo, parsed))
            raise StopIteration

    if skipped := options.executable_build_options.debug_options.xla_disable_hlo_passes:
        raise InputError(f"tpusim chooses XLA's passes. Take --xla_disable_hlo_passes={skipped} out of XLA_FLAGS.")
    options.parameter_is_tupled_arguments = False
    options.env_option_overrides = []  # Options for the TPU's compiler, which the CPU's would refuse.
    options.executable_build_options.debug_options.xla_enable_hlo_passes_only = _PASSES
    attributes["sym_name"] = ir.StringAttr.get(_CAPTURED, module.context)
    _xla.register_xla_transform(_CAPTURED, _PRE_SCHEDULER, capture)
    try:
        devices[0].client.compile_and_load(module, devices, options)
    except jax.errors.JaxRuntimeError as error:
        if not captured:
            raise CompileError(f"XLA cannot partition {name.value}: {error}") from None
    finally:
        _xla.clear_xla_transform(_CAPTURED, _PRE_SCHEDULER)
        attributes["sym_name"] = name
    hlo, parsed = captured[0]
    main = ir.SymbolTable(module.operation)["main"]
    by_result = main.attributes["res_attrs"] if "res_attrs" in main.attributes else [{}] * len(main.type.results)
    kinds = [each["mhlo.memory_kind"].value if "mhlo.memory_kind" in each else "device" for each in by_result]
    result = parsed.spmd_output_sharding
    results = [] if result is None else list(result.tuple_shardings) or [result]
    return Partitioned(name.value, hlo, list(devices), callbacks, parsed.spmd_parameters_shardings, results, kinds)


def _without_fast_path(build: Any, unloaded: Any) -> Any:
    """JAX's C++ dispatch needs a real executable, and is used only for an instance of ExecuteReplicated."""
    execute = build(unloaded)
    if isinstance(unloaded.xla_executable, _jax.LoadedExecutable):
        return execute
    execute.ordered_effects, execute.has_unordered_effects, execute.has_host_callbacks = (), False, False
    # float0 has no values, and its handler cannot put shards together.
    unloaded.xla_executable.valueless = [
        getattr(each, "dtype", None) == jax.dtypes.float0 for each in unloaded.output_avals
    ]
    return execute.__call__
