"""A Session's variables stay on the cores between steps. A value is copied when the other side next needs it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tpusim.devices.hlo.types import ArrayType
from tpusim.devices.machine.mirrors import Heap, Mirror
from tpusim.tf.graph.ir import Graph, Node, Ref, Shape
from tpusim.tf.graph.ops import make_node
from tpusim.tf.graph.writer import serialize_graph
from tpusim.tf.host.variables import Variable, Variables
from tpusim.tf.private.session_runtime import Runtime

Key: TypeAlias = tuple[str, str]  # A variable's container and shared name.


@dataclass
class _Shared:
    variable: Variable
    name: str  # Of the nodes that read and write it in the runtime.
    is_text: bool
    agreed: Mirror | None = None  # The value that both sides last had.
    may_be_stale: bool = True

    @property
    def is_ahead(self) -> bool:
        return self.variable.mirror is not self.agreed


class SessionVariables:
    def __init__(self, runtime: Runtime, variables: Variables, heap: Heap) -> None:
        self._runtime, self._variables, self._heap = runtime, variables, heap
        self._shared: dict[Key, _Shared] = {}

    def share(self, handles: Iterable[Node]) -> list[Key]:
        """From now on, steps may use the variables of these VarHandleOps."""
        keys, added = list[Key](), list[Node]()
        for handle in handles:
            keys.append(key := (handle.text("container"), handle.text("shared_name") or handle.name))
            if key not in self._shared:
                name, is_text = f"tpusim.variable.{len(self._shared)}", handle.attrs["dtype"].numpy.hasobject
                self._shared[key] = _Shared(self._variables.lookup(handle), name, is_text)
                added += _accessors(handle, key, name)
        if added:
            self._runtime.add(serialize_graph(Graph(tuple(added))))
        return keys

    def is_ahead(self, keys: Iterable[Key]) -> bool:
        return any(each.is_ahead for each in self._among(keys))

    def save(self, keys: Collection[Key] | None = None) -> None:
        """Give TensorFlow what steps have written to those variables, or to any."""
        if ahead := [each for each in self._among(self._shared if keys is None else keys) if each.is_ahead]:
            mirrors = {each.name: each.variable.mirror for each in ahead if each.variable.mirror}
            self._heap.refresh(mirrors.values())
            feeds = {f"{name}/value:0": np.asarray(mirror.value) for name, mirror in mirrors.items()}
            targets = [f"{each.name}/{'write' if each.name in mirrors else 'clear'}" for each in ahead]
            self._runtime.run(feeds, [], targets)
            for each in ahead:
                each.agreed = each.variable.mirror

    def doubt(self, keys: Iterable[Key]) -> None:
        """TensorFlow may have written to them."""
        for each in self._among(keys):
            each.may_be_stale = True

    def load(self, keys: Iterable[Key]) -> None:
        """One that has not changed keeps its buffers on the cores."""
        if not (stale := [each for each in self._among(keys) if each.may_be_stale and not each.is_ahead]):
            return
        are_set = self._runtime.run({}, [f"{each.name}/is_set:0" for each in stale])
        reads = [f"{each.name}/read:0" for each, is_set in zip(stale, are_set, strict=True) if is_set]
        values = iter(self._runtime.run({}, reads) if reads else ())
        for each, is_set in zip(stale, are_set, strict=True):
            each.may_be_stale, known = False, each.agreed
            if not is_set:
                each.variable.mirror = each.agreed = None
                continue
            value = np.asarray(next(values), object if each.is_text else None)
            if not known or known.type != ArrayType.of(value) or self._heap.read(known).tobytes() != value.tobytes():
                each.variable.mirror = each.agreed = Mirror.of(value)

    def release(self) -> None:
        """Free the cores' memory."""
        for each in list(self._shared.values()):
            each.variable.mirror = each.agreed = None

    def _among(self, keys: Iterable[Key]) -> list[_Shared]:
        return [self._shared[key] for key in dict.fromkeys(keys) if key in self._shared]


def _accessors(handle: Node, key: Key, name: str) -> list[Node]:
    typed, own, value = {"dtype": handle.attrs["dtype"]}, Ref(name), Ref(f"{name}/value")
    attrs = {**typed, "shape": handle.attrs["shape"], "container": key[0].encode(), "shared_name": key[1].encode()}
    return [
        replace(handle, name=name, control=(), attrs=attrs),
        make_node(f"{name}/is_set", "VarIsInitializedOp", [own]),
        make_node(f"{name}/read", "ReadVariableOp", [own], typed),
        make_node(value.node, "Placeholder", (), {**typed, "shape": Shape()}),
        make_node(f"{name}/write", "AssignVariableOp", [own, value], typed),
        make_node(f"{name}/clear", "DestroyResourceOp", [own]),
    ]
