"""The host's values as TensorFlow's tensors, and back. A variant stays a tensor, which only TensorFlow looks into."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.devices.machine.mirrors import Heap, Mirror
from tpusim.tf import private
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.host.variables import Variable
from tpusim.tf.private import Tensor


def tensor_of(array: Array, dtype: DType) -> Tensor:
    if dtype.name.startswith("Q"):
        array = array.view(tf.as_dtype(dtype.value).as_numpy_dtype)
    return private.new_tensor(np.require(array, requirements="C"), dtype.value)


def array_of(tensor: Tensor, dtype: DType) -> Array:
    contents = private.tensor_contents(tensor)
    return np.asarray(contents, object) if dtype is DType.STRING else np.asarray(contents).view(dtype.numpy)


class Resource(Variable):
    """A resource of TensorFlow's. If it is a variable, its value is copied between the two only on demand.

    Either side may be ahead. After a write of ours, TensorFlow's copy is stale until the handle is lent; once it has
    been lent, the next read of ours looks at TensorFlow's copy, and keeps the cores' buffers if that has not changed.
    """

    def __init__(self, handle: Callable[[], Tensor], heap: Heap) -> None:
        self.borrowers = 0  # While it has any, TensorFlow may use it at any time, as an input pipeline does.
        self._handle = handle
        self._heap = heap
        self._mirror: Mirror | None = None
        self._is_lent = True
        self._is_ahead = False

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        """A handle is named only after its first use."""
        return private.resource_name(self._handle())

    @cached_property
    def spec(self) -> Any:
        """The variable's TensorSpec, or None for any other resource."""
        return private.describe_handle(self._handle()).variable

    @property
    def mirror(self) -> Mirror | None:
        if self._is_lent:
            self._is_lent = self.borrowers > 0
            value = self._read()
            if value is None or not self._holds(value):
                self._mirror = None if value is None else Mirror.of(value)
        return self._mirror

    @mirror.setter
    def mirror(self, mirror: Mirror | None) -> None:
        self._mirror, self._is_ahead, self._is_lent = mirror, True, False
        if self.borrowers or mirror is None:
            self.lend()

    @property
    def unsaved(self) -> Mirror | None:
        """The value that TensorFlow has yet to be given."""
        return self._mirror if self._is_ahead else None

    def lend(self) -> Tensor:
        """The handle, with TensorFlow's copy up to date."""
        handle = self._handle()
        if self._is_ahead and self._mirror:
            dtype = self._dtype(self._mirror.type)
            value = tensor_of(self._heap.read(self._mirror), dtype)
            private.execute("AssignVariableOp", ("dtype", dtype.value), [handle, value], 0)
        elif self._is_ahead:
            private.execute("DestroyResourceOp", ("ignore_lookup_error", True), [handle], 0)
        self._is_ahead, self._is_lent = False, True
        return handle

    def lend_for_good(self) -> None:
        self.borrowers += 1
        self.lend()

    def _dtype(self, type_: ArrayType) -> DType:
        return DType.of(type_.dtype) if self.spec is None else DType(self.spec.dtype.as_datatype_enum)

    def _read(self) -> Array | None:
        if self.spec is None and self._mirror is None:
            return None
        dtype = self._dtype(self._mirror.type) if self._mirror else DType(self.spec.dtype.as_datatype_enum)
        try:
            return array_of(private.execute("ReadVariableOp", ("dtype", dtype.value), [self._handle()], 1)[0], dtype)
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None

    def _holds(self, value: Array) -> bool:
        known = self._mirror
        if known is None or known.type != ArrayType.of(value):
            return False
        return self._heap.read(known).tobytes() == value.tobytes()


def host_value(tensor: Tensor, dtype: DType, heap: Heap) -> Any:
    if dtype is DType.RESOURCE:
        resource = Resource(lambda: tensor, heap)
        resource.lend_for_good()  # The kernel that gave it may have kept it.
        return resource
    return tensor if dtype is DType.VARIANT else array_of(tensor, dtype)


def tensorflow_value(value: Any, dtype: DType) -> Tensor:
    if isinstance(value, Resource):
        return value.lend()
    return value if dtype is DType.VARIANT else tensor_of(value, dtype)


def twin_of(variable: Variable, heap: Heap) -> Resource:
    """A variable of TensorFlow's that has the value of one of ours."""
    type_ = variable.mirror.type if variable.mirror else ArrayType(np.dtype(np.float32), ())
    handle = private.new_variable(type_)
    twin = Resource(lambda: handle, heap)
    twin.mirror = variable.mirror
    return twin
