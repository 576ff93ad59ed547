"""Tensors name the device that they would be on, though all of them are in this process's memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import constant_op, ops
from tensorflow.python.ops import resource_variable_ops

from tpusim.support.patching import replacing, wrapping
from tpusim.tf.private import Compiled, Tensor
from tpusim.tf.private.devices import HOME, SCOPES, current_tpu, only_tpu
from tpusim.tf.private.origins import Origins, runs_on

# Is given a TPU, and the type and shape of something new on it. What it returns lives as long as that does.
Claim: TypeAlias = Callable[[str, Any, tuple[int, ...]], object]

_CLAIM = "_tpusim_claim"
_RESOURCE, _STRING, _VARIANT = (each.as_datatype_enum for each in (tf.resource, tf.string, tf.variant))


@contextmanager
def naming_devices(topology: Any, claim: Claim, is_missing: Callable[[str], bool]) -> Iterator[None]:
    """Enter it after whatever runs ops or calls in TensorFlow's place, so that it sees their results."""
    homes = _Homes(topology, claim, is_missing)
    with ExitStack() as stack:
        for kind in (ops.EagerTensor, ops.SymbolicTensor):
            stack.enter_context(replacing(kind, HOME, ""))  # A missing attribute of a tensor is slow to find.
            stack.enter_context(replacing(kind, "device", property(partial(_device, kind.device))))
        backing_device = property(partial(_backing_device, ops.EagerTensor.backing_device))
        for change in (
            replacing(ops.EagerTensor, "backing_device", backing_device),
            wrapping(ops._EagerTensorBase, "_copy_nograd", homes.copy),
            wrapping(constant_op, "convert_to_eager_tensor", homes.constant),
            wrapping(resource_variable_ops, "_variable_handle_from_shape_and_dtype", homes.variable),
            replacing(pywrap_tfe, "TFE_Py_FastPathExecute", partial(homes.fast_op, pywrap_tfe.TFE_Py_FastPathExecute)),
            replacing(pywrap_tfe, "TFE_Py_Execute", partial(homes.op, pywrap_tfe.TFE_Py_Execute)),
            wrapping(AtomicFunction, "call_flat", homes.call),
        ):
            stack.enter_context(change)
        yield


def home_of(value: Any) -> str:
    """The empty string for what is no tensor, or is where TensorFlow has it."""
    return getattr(value, HOME, "") if type(value) is ops.EagerTensor else ""


def _device(real: Any, tensor: Tensor) -> str:
    return getattr(tensor, HOME) or str(real.__get__(tensor))


def _backing_device(real: Any, tensor: Tensor) -> str:
    """The handle of a TPU's resource is in its host's memory."""
    home: str = getattr(tensor, HOME)
    if home and tensor.dtype == tf.resource:
        return str(tf.DeviceSpec.from_string(home).replace(device_type="CPU", device_index=0).to_string())
    return home or str(real.__get__(tensor))


def _home_of_op(first_input: Any) -> str:
    """An op on a resource runs where the resource is, whatever the scope."""
    if type(first_input) is ops.EagerTensor and first_input._datatype_enum() == _RESOURCE:
        return home_of(first_input)
    return SCOPES.home


class _Homes:
    """Each public method stands in for one of TensorFlow's ways to make a tensor, which it is given first."""

    def __init__(self, topology: Any, claim: Claim, is_missing: Callable[[str], bool]) -> None:
        self._topology = topology
        self._claim = claim
        self._is_missing = is_missing  # Soft placement leaves what is meant for such a device on the CPU.
        self._origins: WeakKeyDictionary[Compiled, Origins] = WeakKeyDictionary()

    def constant(self, original: Callable[..., Tensor], value: Any, *args: Any, **kwargs: Any) -> Tensor:
        tensor = original(value, *args, **kwargs)
        if SCOPES.home and tensor is not value:
            self._settle(tensor, SCOPES.home)
        return tensor

    def copy(self, original: Callable[..., Tensor], tensor: Tensor, ctx: Any = None, device_name: Any = None) -> Tensor:
        with ops.NullContextmanager() if device_name is None else ops.device(device_name):
            return self._settle(original(tensor, ctx), SCOPES.home)

    def variable(self, original: Callable[..., Tensor], shape: Any, dtype: Any, *args: Any, **kwargs: Any) -> Tensor:
        handle = original(shape, dtype, *args, **kwargs)
        if (home := current_tpu()) and not self._is_missing(home):
            setattr(handle, HOME, home)
            if type(handle) is ops.EagerTensor and (shape := tf.TensorShape(shape)).is_fully_defined():
                self._take_memory(handle, home, tf.as_dtype(dtype), tuple(shape))
        return handle

    def fast_op(self, original: Callable[..., Any], runtime: Any, op: str, *args: Any) -> Any:
        """`args` are the op's name, its inputs and its attributes."""
        outputs = original(runtime, op, *args)
        if outputs is not None and (home := _home_of_op(first := args[1] if args[1:] else None)):
            self._settle_op(op, first, [outputs] if type(outputs) is ops.EagerTensor else outputs, home)
        return outputs

    def op(self, original: Callable[..., Any], runtime: Any, device: str, op: Any, inputs: Any, *rest: Any) -> Any:
        outputs = original(runtime, device, op, inputs, *rest)
        if outputs and (home := _home_of_op(first := inputs[0] if inputs else None)):
            self._settle_op(op.decode() if isinstance(op, bytes) else op, first, outputs, home)
        return outputs

    def call(self, original: Callable[..., Any], function: Compiled, *inputs: Tensor) -> Any:
        outputs = original(function, *inputs)
        if outputs and type(outputs[0]) is ops.EagerTensor:
            if (origins := self._origins.get(function)) is None:
                origins = self._origins[function] = Origins(self._topology)
            for position, origin in origins.of_results(function, SCOPES.tpu):
                self._settle(outputs[position], origin if isinstance(origin, str) else home_of(inputs[origin]))
        return outputs

    def _settle_op(self, op: str, first_input: Any, outputs: Sequence[Any], home: str) -> None:
        if runs_on(op, home):
            is_an_alias = op in ("Identity", "ReadVariableOp") and home_of(first_input) == home
            for output in tf.nest.flatten(outputs):
                self._settle(output, home, first_input if is_an_alias else None)

    def _settle(self, tensor: Tensor, home: str, alias_of: Tensor | None = None) -> Tensor:
        if not home or self._is_missing(home) or ((kind := tensor._datatype_enum()) == _STRING and only_tpu(home)):
            return tensor
        setattr(tensor, HOME, home)
        if alias_of is not None:
            setattr(tensor, _CLAIM, vars(alias_of).get(_CLAIM))
        elif kind not in (_RESOURCE, _VARIANT) and only_tpu(home):
            self._take_memory(tensor, home, tensor.dtype, tensor._shape_tuple())
        return tensor

    def _take_memory(self, owner: Tensor, tpu: str, dtype: Any, shape: tuple[int, ...]) -> None:
        setattr(owner, _CLAIM, self._claim(tpu, dtype, shape))
