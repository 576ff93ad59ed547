"""State that outlives a step."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.frontends.scenario.callback import refuse_inside_callback
from tpusim.frontends.scenario.storage import Storage
from tpusim.frontends.scenario.tensor import Operand, Tensor, as_tensor
from tpusim.frontends.scenario.trace import (
    EFFECTS,
    Output,
    Trace,
    blaming,
    current_trace,
    is_tracing,
    mistake,
    refusing,
)
from tpusim.frontends.scenario.values import is_weak, to_array
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Ref


class Variable(Operand):
    """An array that steps read like a tensor and change with `assign`. Its shape and dtype are fixed.

    Each replica has its own copy. With `host=True` there is one copy, on the host, for use in `outside_compilation`.
    """

    def __init__(self, value: ArrayLike, *, host: bool = False) -> None:
        if is_tracing():
            raise mistake("a Variable outlives the step, so it cannot be made inside one.", "make it before the step.")
        with refusing("tpusim.Variable"):
            self._storage = Storage(to_array(value), host)
        self._type = self._storage.type

    def numpy(self, replica: int = 0) -> Array:
        """A copy of the value, between steps. Replicas differ only if a step assigned them different values."""
        if is_tracing():
            raise mistake("numpy() would fix the variable's present value into the step.", "use the variable itself.")
        return self._storage.read(replica).copy()

    def assign(self, value: Any) -> None:
        """Inside a step, sets this replica's copy. Between steps, sets every copy."""
        if is_tracing():
            self._update("AssignVariableOp", value)
            return
        with refusing("assign"):
            array = to_array(value, self.dtype)
            self._check_type(ArrayType.of(array))
        self._storage.write(array)

    def assign_add(self, value: Any) -> None:
        """Adds in a single op, so that replicas which share a host variable lose none of each other's updates."""
        if is_tracing():
            self._update("AssignAddVariableOp", value)
            return
        if is_weak(value):  # NumPy would give it the variable's type without a check.
            with refusing("assign_add"):
                to_array(value, self.dtype)
        self.assign(self.numpy() + value)

    def _check_type(self, given: ArrayType) -> None:
        if given != self._type:
            raise ValueError(f"the variable is {self._type}, but the value is {given}. Reshape or convert the value")

    def _update(self, op: str, value: Any) -> None:
        trace = current_trace("assign")
        handle = self._handle(trace)
        scope = trace.scope if self._storage.is_on_host else trace.core_scope("assigning a mirrored Variable")
        with blaming("assign"):
            tensor = as_tensor(value, self.dtype)
            self._check_type(tensor._type)
        trace.written.add(self._storage)
        scope.add(op, [handle, tensor._output], {"dtype": DType.of(self.dtype)}, types=[], chains=self._chains)

    def _add_rows(self, indices: Any, rows: Any) -> None:
        trace = current_trace("np.add.at")
        handle = self._handle(trace)
        scope = trace.scope if self._storage.is_on_host else trace.core_scope("changing a mirrored Variable")
        with blaming("np.add.at"):
            if (
                isinstance(indices, tuple | slice)
                or not self.shape
                or (indices := as_tensor(indices)).dtype.kind != "i"
            ):
                raise TypeError("it takes one array of signed integers, which picks rows of the variable")
            if (rows := as_tensor(rows, self.dtype)).dtype != self.dtype:
                raise TypeError(f"the variable is {self.dtype}, but the values are {rows.dtype}. Convert them")
        rows = np.broadcast_to(rows, (*indices.shape, *self.shape[1:]))
        indices = np.where(indices < 0, indices + self.shape[0], indices)
        trace.written.add(self._storage)
        attrs = {"dtype": DType.of(self.dtype), "Tindices": DType.of(indices.dtype)}
        scope.add("ResourceScatterAdd", [handle, indices._output, rows._output], attrs, types=[], chains=self._chains)

    @property
    def _chains(self) -> list[str]:
        return [EFFECTS if self._storage.is_on_host else self._storage.name]

    def _read(self) -> Tensor:
        if not is_tracing():
            refuse_inside_callback("read a Variable")
            raise mistake("a Variable acts as a tensor only inside a step.", "between steps, call its numpy().")
        trace = current_trace("a Variable")
        handle, scope = self._handle(trace), trace.scope
        # Host code gets a mirrored variable as it gets any tensor: the core reads it and sends the value.
        while not self._storage.is_on_host and scope.parent is not None and scope.parent.is_on_host:
            scope = scope.parent
        with scope.labelled(scope.host_label if self._storage.is_on_host else ""):
            attrs = {"dtype": DType.of(self.dtype)}
            return Tensor(scope.add("ReadVariableOp", [handle], attrs, types=[self._type], chains=self._chains)[0])

    def _handle(self, trace: Trace) -> Output:
        storage = self._storage
        if storage.is_on_host and not trace.scope.is_on_host:
            raise mistake("a core cannot reach a host Variable.", "use it inside tpusim.outside_compilation.")
        if storage not in trace.handles:
            with blaming("this Variable"):
                storage.bind(trace.simulator)
            copies = [storage.handle(replica) for replica in range(1 if storage.is_on_host else trace.replicas)]
            trace.sources += copies
            refs = [Ref(copy.name) for copy in copies]
            trace.handles[storage] = (
                Output(trace.root, refs[0], self._type, DType.RESOURCE, "")
                if storage.is_on_host
                else trace.replicated_input(f"{storage.name}/handle", refs, self._type, is_handle=True)
            )
        return trace.handles[storage]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at" and ufunc is np.add and inputs[0] is self:
            return self._add_rows(*inputs[1:])
        if kwargs.get("out", (None,))[0] is not self:
            return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        raise mistake("a Variable does not change in place.", "write `w.assign(w - x)` in place of `w -= x`.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._read() if is_tracing() else self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<Variable {self._type}{' on the host' * self._storage.is_on_host}>"
