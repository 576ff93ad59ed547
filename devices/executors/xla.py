"""The XLA executor: a computation that needs no other device, compiled for this CPU. NumPy in, NumPy out."""

import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tpusim.devices.executors.compiled import CompiledModule
from tpusim.devices.executors.convolutions import has_filter_gradient, order_axes
from tpusim.devices.executors.corrections import add_corrected
from tpusim.devices.executors.extrema import guard_extrema, keep_negated_zeros, label_extrema, reconcile
from tpusim.devices.executors.folding import flush_constants
from tpusim.devices.executors.jaxlib_client import Client, Uncompilable, shared_clients
from tpusim.devices.executors.pooling import TiledScatter, has_tiled_windows, slice_pooling
from tpusim.devices.hlo.elements import bit_width, kind
from tpusim.devices.hlo.ir import COLLECTIVES, CORE_STATE, KERNEL_ACCESSES, TRANSFERS, Computation, Instruction, Module
from tpusim.devices.hlo.rewrite import Emitter, rewrite
from tpusim.devices.hlo.types import ArrayType, TupleType, Type, Value, array_types, flatten, unflatten
from tpusim.devices.hlo.writer import serialize_module

__all__ = ["Uncompilable", "compile_computation", "export_kernel", "import_kernel", "supports"]

_NUMPY_ONLY = frozenset[str]().union(
    COLLECTIVES,
    CORE_STATE,
    KERNEL_ACCESSES,
    TRANSFERS,
    ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "exp2", "fma", "log2", "mulhi", "sinh"),
    ("custom-call", "dynamic-reshape", "ragged-dot", "set-dimension-size", "stochastic-convert"),
)
# The opcodes that jaxlib refuses, or gets wrong, for each kind of element.
_NUMPY_ONLY_BY_KIND = {"b": ("subtract",), "c": ("cbrt", "maximum", "minimum"), "u": ("abs", "sign")}


@dataclass
class _Built:
    computation: Computation
    client: Client
    executable: Any

    @cached_property
    def module(self) -> CompiledModule:
        return CompiledModule(self.client.compiled_module(self.executable))

    def rounds_like(self, other: "_Built") -> bool:
        return self.module.roundings() == other.module.roundings()


def supports(computation: Computation) -> bool:
    """Whether XLA:CPU can run it. This does not import JAX."""
    return not computation.opcodes & _NUMPY_ONLY and not any(
        each.dtype.hasobject
        or bit_width(each.dtype) < 8
        or instruction.opcode in _NUMPY_ONLY_BY_KIND.get(kind(each.dtype), ())
        for called in computation.reachable()
        for instruction in called.instructions
        for each in array_types(instruction.type)
    )


def compile_computation(computation: Computation) -> Callable[[Sequence[Value]], Value]:
    """A function from the arguments to the result. It releases the GIL, and several threads may call it at once."""
    return import_kernel(computation, export_kernel(computation))


def export_kernel(computation: Computation, tunes_convolutions: bool = True) -> bytes:
    """Machine code for this CPU, for `import_kernel` in any process. Raises Uncompilable."""
    computation = rewrite(keep_negated_zeros(flush_constants(computation)), _for_cpu)
    is_tuned = tunes_convolutions and "convolution" in computation.opcodes
    computation, labels = label_extrema(_with_flat_signature(order_axes(computation) if is_tuned else computation))
    with_eigen = is_tuned and has_filter_gradient(computation)
    with shared_clients().borrow() as client:

        def build(version: Computation) -> _Built:
            return _Built(version, client, client.compile(serialize_module(Module("kernel", version)), with_eigen))

        return pickle.dumps([client.save(each.executable) for each in _keeping_nans(build(computation), labels, build)])


def _keeping_nans(plain: _Built, labels: frozenset[str], build: Callable[[Computation], _Built]) -> list[_Built]:
    """The executable whose bits count. If guarding its extrema changes how it rounds, the guarded one follows."""
    if not labels:
        return [plain]
    sliced = slice_pooling(plain.computation, plain.module.in_library(labels))
    if sliced is not plain.computation and (faster := build(sliced)).rounds_like(plain):
        plain = faster
    guarded, done = plain, set[str]()
    while exposed := guarded.module.in_library(labels - done):
        done |= exposed
        guarded = build(guard_extrema(plain.computation, done))
    return [guarded] if guarded is plain or guarded.rounds_like(plain) else [plain, guarded]


def import_kernel(computation: Computation, data: bytes) -> Callable[[Sequence[Value]], Value]:
    """`data` is run as it is, so it must come from `export_kernel`, never from a user's file."""
    clients, result_type, saved = shared_clients(), computation.result_type, pickle.loads(data)
    types = list(array_types(TupleType(computation.parameter_types)))
    loaded: dict[Client, tuple[list[Any], list[Any]]] = {}

    def run(arguments: Sequence[Value]) -> Value:
        with clients.borrow() as client:
            if client not in loaded:
                loaded[client] = list(map(client.load, saved)), client.describe(types)
            executables, described = loaded[client]
            results, *checks = [client.run(each, described, flatten(tuple(arguments))) for each in executables]
        return unflatten(result_type, iter(reconcile(results, checks[0]) if checks else results))

    return run


def _for_cpu(emitter: Emitter, instruction: Instruction) -> int:
    """Replaces what XLA:CPU would refuse, run slowly, get wrong, or round where the NumPy executor does not."""
    if "precision_config" in instruction.attrs:
        instruction = replace(instruction, attrs={**instruction.attrs, "precision_config": {}})
    if instruction.logical_core is not None:
        instruction = replace(instruction, logical_core=None)
    is_scatter = instruction.opcode == "select-and-scatter" and emitter.type_of(instruction.operands[1]).size
    if is_scatter and has_tiled_windows(instruction):
        return TiledScatter(emitter, instruction).emit()
    return add_corrected(emitter, instruction)


def _with_flat_signature(computation: Computation) -> Computation:
    """A caller that takes arrays only, and returns a flat tuple of arrays."""
    emitter, numbers = Emitter(), itertools.count()
    call = Instruction("kernel", "call", computation.result_type, called=(computation,))

    def gather(type_: Type) -> int:
        if isinstance(type_, ArrayType):
            return emitter.derive(call, "parameter", type_, parameter_number=next(numbers))
        if isinstance(type_, TupleType):
            return emitter.derive(call, "tuple", type_, *map(gather, type_.elements))
        return emitter.derive(call, "after-all", type_)

    def scatter(position: int) -> Iterator[int]:
        type_ = emitter.type_of(position)
        if isinstance(type_, ArrayType):
            yield position
        elif isinstance(type_, TupleType):
            for index, element in enumerate(type_.elements):
                yield from scatter(emitter.derive(call, "get-tuple-element", element, position, tuple_index=index))

    results = scatter(emitter.add(replace(call, operands=tuple(map(gather, computation.parameter_types)))))
    root = emitter.derive(call, "tuple", TupleType(tuple(array_types(call.type))), *results)
    return Computation("main", tuple(emitter.instructions), root)
