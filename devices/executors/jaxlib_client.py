"""XLA:CPU through jaxlib. Every private name of jaxlib that the executors use is here."""

import os
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from tpusim.channels.faults import InputError
from tpusim.devices.hlo.ir import Computation, Instruction, Module
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.devices.hlo.writer import serialize_module

OLDEST_RELEASE, NEWEST_TESTED_RELEASE = (0, 10, 2), (0, 12, 2)
_POOL_SIZE = "PJRT_NPROC"  # The only way to size a CPU client's thread pool.
_OPTIONS = (
    ("xla_allow_excess_precision", False),
    ("xla_cpu_enable_fast_min_max", False),
    ("xla_cpu_multi_thread_eigen", False),
    ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),
)
# What XLA gives to its library by default, less convolutions.
_WITH_EIGEN = ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE")


class Uncompilable(Exception):
    """XLA:CPU refuses a computation, which is no fault of the simulated program."""


def installed_release() -> tuple[int, ...]:
    return tuple(import_module("jaxlib.version").__version_info__)


def _load() -> tuple[Any, Any]:
    remedy = "Install tpusim[jax], or pass --executor numpy."
    try:
        import jax
        import jaxlib.version
    except ImportError:
        raise InputError(f"The XLA executor needs JAX. {remedy}") from None
    if jaxlib.version.__version_info__ < OLDEST_RELEASE:
        oldest = ".".join(map(str, OLDEST_RELEASE))
        raise InputError(f"The XLA executor needs jaxlib {oldest} or later, not {jaxlib.version.__version__}. {remedy}")
    from jaxlib import _jax

    return jax, _jax


class Client:
    """A private CPU client, which JAX knows nothing of. Its kernels are never split between threads."""

    def __init__(self) -> None:
        self._jax, self._native = _load()
        before = os.environ.get(_POOL_SIZE)
        os.environ[_POOL_SIZE] = "1"
        try:
            self._client = self._native.get_tfrt_cpu_client(asynchronous=False, num_devices=1)
        finally:
            if before is None:
                del os.environ[_POOL_SIZE]
            else:
                os.environ[_POOL_SIZE] = before
        self._devices = self._client.devices()
        self._sharding = self._jax.sharding.SingleDeviceSharding(self._devices[0])

    def _options(self, *more: tuple[str, str]) -> Any:
        options = self._native.CompileOptions()
        options.env_option_overrides = [*_OPTIONS, *more]
        return options

    def compile(self, hlo: bytes, convolves_with_eigen: bool = False) -> Any:
        options = self._options(_WITH_EIGEN) if convolves_with_eigen else self._options()
        try:
            return self._client.compile_and_load(self._native.mlir.hlo_to_stablehlo(hlo), self._devices, options)
        except self._jax.errors.JaxRuntimeError as error:
            raise Uncompilable from error

    def compiled_module(self, executable: Any) -> bytes:
        """The HloModuleProto after XLA's passes."""
        return bytes(executable.hlo_modules()[0].as_serialized_hlo_module_proto())

    def save(self, executable: Any) -> bytes:
        return bytes(self._client.serialize_executable(executable))

    def load(self, saved: bytes) -> Any:
        return self._client.deserialize_executable(saved, self._devices, self._options())

    def describe(self, types: Sequence[ArrayType]) -> list[Any]:
        return [self._jax.core.ShapedArray(each.shape, each.dtype) for each in types]

    def run(self, executable: Any, described: Sequence[Any], arguments: Sequence[Array]) -> list[Array]:
        """Results are read-only views of XLA's buffers. An argument that is aligned as they are is not copied."""
        put, sharding, devices = self._native.batched_device_put, self._sharding, self._devices
        buffers = [
            put(description, sharding, [np.asarray(array)], devices, enable_x64=True)
            for description, array in zip(described, arguments, strict=True)
        ]
        results = executable.execute_sharded(buffers).disassemble_into_single_device_arrays()
        return [result._single_device_array_to_np_array_did_copy()[0] for (result,) in results]


@cache
def is_available() -> bool:
    """Whether there is a jaxlib that the executor can use. One that is newer than any tested has to show that."""
    if not find_spec("jaxlib"):
        return False
    if installed_release() <= NEWEST_TESTED_RELEASE:
        return installed_release() >= OLDEST_RELEASE
    x = np.ones(2, np.float32)
    parameter = Instruction("x", "parameter", ArrayType.of(x), attrs={"parameter_number": 0})
    negation = Computation("trial", (parameter, Instruction("y", "negate", parameter.type, (0,))), 1)
    try:
        with shared_clients().borrow() as client:
            executable = client.load(client.save(client.compile(serialize_module(Module("trial", negation)))))
            client.compiled_module(executable)
            return bool(np.array_equal(client.run(executable, client.describe([ArrayType.of(x)]), [x])[0], -x))
    except Exception:
        return False


class Clients:
    """A client for each call in progress. Calls that shared one would queue for its only worker thread."""

    def __init__(self) -> None:
        self._idle: queue.LifoQueue[Client] = queue.LifoQueue()
        self._creating = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[Client]:
        try:
            client = self._idle.get_nowait()
        except queue.Empty:
            with self._creating:
                client = Client()
        try:
            yield client
        finally:
            self._idle.put(client)


@cache
def shared_clients() -> Clients:
    return Clients()
