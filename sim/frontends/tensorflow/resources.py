"""The script's variables, tables and iterators, as the host knows them from one call to the next."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from tpusim.channels.faults import DeviceLost
from tpusim.devices.machine.mirrors import Heap
from tpusim.tf import private
from tpusim.tf.host.from_tensorflow.tensors import Resource
from tpusim.tf.private import Tensor
from tpusim.tf.private.eager import handles_among


def makes_a_dataset(op: str) -> bool:
    """An input pipeline keeps the handles that it is given, and uses them whenever it likes."""
    return "Dataset" in op


class _Entry:
    """One resource, and the tensors that are handles to it."""

    def __init__(self, handle: Tensor, heap: Heap) -> None:
        handles: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary({id(handle): handle})
        self.handles = handles
        self.resource = Resource(lambda: next(handles.values()), heap)


class Resources:
    """An entry lasts as long as one of its handles, so deleting a variable frees the cores' memory."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._first_tensor = private.next_tensor_number()
        self._by_tensor: dict[int, tuple[_Entry, weakref.ref[Tensor]]] = {}
        self._by_identity: weakref.WeakValueDictionary[bytes, _Entry] = weakref.WeakValueDictionary()

    def find(self, handle: Tensor) -> Resource:
        key = id(handle)
        if key not in self._by_tensor:
            self._by_tensor[key] = self._entry(handle), weakref.ref(handle, lambda _: self._by_tensor.pop(key, None))
        return self._by_tensor[key][0].resource

    def _entry(self, handle: Tensor) -> _Entry:
        described = private.describe_handle(handle)
        if (entry := self._by_identity.get(described.identity)) is None:
            entry = self._by_identity[described.identity] = _Entry(handle, self._heap)
            # A function can reach it by its name, or a dataset that we never saw being made may hold it.
            if described.is_named or private.tensor_number(handle) < self._first_tensor:
                entry.resource.lend_for_good()
        entry.handles[id(handle)] = handle
        return entry

    def use(self, op: str, handles: Sequence[Tensor], run: Callable[[], Any]) -> Any:
        """TensorFlow has the handles while it runs an op or a function, which may call back and run a step."""
        if makes_a_dataset(op):
            self.lend_for_good(handles)
        resources = list(map(self.find, handles))
        for resource in resources:
            resource.borrowers += 1
        try:
            for resource in resources:
                resource.lend()
            outputs = run()
        finally:
            for resource in resources:
                resource.borrowers -= 1
        for alias in handles_among([outputs]):
            self.find(alias)
        return outputs

    def lend_for_good(self, values: Iterable[Any]) -> None:
        for handle in handles_among(list(values)):
            self.find(handle).lend_for_good()

    def give_back(self) -> None:
        """Afterwards every variable is an ordinary one, with its last value."""
        with suppress(DeviceLost):
            alive = [(entry.resource, handle()) for entry, handle in list(self._by_tensor.values())]
            self._heap.refresh([mirror for resource, _ in alive if (mirror := resource.unsaved)])
            for resource, handle in alive:
                if handle is not None:
                    resource.lend()
        self._by_tensor.clear()
