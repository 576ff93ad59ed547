"""Which argument made JAX compile a user's function again."""

import inspect
import os
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax

from tpusim.devices.common.user_frames import is_users
from tpusim.devices.machine.ledger import Ledger
from tpusim.support.recompilation import Signature, recompilation

_NOT_CALLERS = (str(Path(jax.__file__).parent) + os.sep, str(Path(__file__).parent) + os.sep)
_TEXT_MAX = 80
_CONTEXT = 20


@dataclass(frozen=True)
class Call:
    """What a jitted function's program depends on beside its arrays."""

    definition: str = ""  # As "name at file:line", unless the function is an object of a class that can be called.
    kind: type = object
    statics: Mapping[str, Any] = field(default_factory=dict)
    structure: Any = None
    names: Sequence[str] = ()  # Of the first arrays, where JAX has lost them.


class _Compilation(NamedTuple):
    arguments: Signature
    placements: Signature
    structure: Signature
    meshes: Signature  # JAX counts the mesh as part of an array's type.


def static_arguments(
    signature: inspect.Signature | None, numbers: Sequence[int], args: Sequence[Any]
) -> dict[str, Any]:
    names = dict(enumerate(signature.parameters if signature and numbers else ()))
    positions = (number % len(args) for number in numbers if -len(args) <= number < len(args))
    return {names.get(position, str(position)): args[position] for position in positions}


class Recompilations:
    """A function is known by where it is defined, so one that is jitted anew in a loop is still the same."""

    def __init__(self, ledger: Ledger) -> None:
        self.calls: dict[str, Call] = {}  # The latest of each function, by JAX's name for its source.
        self._ledger = ledger
        self._counts: Counter[str] = Counter()
        self._previous: dict[str, _Compilation] = {}

    def note(self, source: str, names: Sequence[str], avals: Sequence[Any], shardings: Mapping[int, Any]) -> None:
        """Of a compilation. Only the arrays that the program uses have shardings, by position."""
        call = self.calls.get(source, Call(source))
        function, names = call.definition, [*call.names, *names[len(call.names) :]][: len(avals)]
        if " at " not in function and (code := getattr(call.kind.__call__, "__code__", None)):
            function = f"{call.kind.__name__} at {code.co_filename}:{code.co_firstlineno}"
        name, _, location = function.partition(" at ")
        if not _is_users(location):
            return
        labels = [name or f"argument {position}" for position, name in enumerate(names)]
        types = dict(zip(labels, map(_describe_type, avals), strict=True))
        placements = {label: _describe_sharding(shardings[i]) for i, label in enumerate(labels) if i in shardings}
        statics = {f"the static argument {key}": repr(value) for key, value in call.statics.items()}
        meshes = {f"the mesh of {label}": _describe_mesh(aval) for label, aval in zip(labels, avals, strict=True)}
        structure = {"the arguments' pytree structure": str(call.structure)}
        now = _Compilation({**types, **statics}, placements, structure, meshes)
        self._counts[function] += 1
        if before := self._previous.get(function):
            place = f"{name} ({Path(location).name})"
            self._ledger.note(recompilation(place, self._counts[function], *_changes(before, now)))
        self._previous[function] = now


def _is_users(location: str) -> bool:
    """Written by the user, or written elsewhere but jitted and called by them, as a model's `apply` is."""
    if not location or location.startswith(_NOT_CALLERS):
        return False
    if is_users(location):
        return True
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return is_users(next(file for file in files if not file.startswith(_NOT_CALLERS)))


def _describe_type(aval: Any) -> str:
    if not isinstance(aval, jax.core.ShapedArray):
        return str(aval)
    return f"{'weakly typed ' * aval.weak_type}{aval.dtype}[{','.join(map(str, aval.shape))}]"


def _describe_mesh(aval: Any) -> str:
    return str(dict(aval.sharding.mesh.shape) or "none") if isinstance(aval, jax.core.ShapedArray) else "none"


def _describe_sharding(sharding: Any) -> str:
    if not isinstance(sharding, jax.sharding.Sharding):
        return "uncommitted"
    memory = "" if sharding.memory_kind in ("device", None) else f" in {sharding.memory_kind}"
    if not isinstance(sharding, jax.NamedSharding):
        return f"devices {sorted(device.id for device in sharding.device_set)}{memory}"
    mesh = sharding.mesh
    devices = f" on devices {mesh.device_ids.ravel().tolist()}" if isinstance(mesh, jax.sharding.Mesh) else ""
    return f"{sharding.spec} over {dict(mesh.shape)}{devices}{memory}"


def _changes(before: _Compilation, now: _Compilation) -> list[Signature]:
    # An argument that one program ignores has no placement there, which is no change.
    shared = [name for name in before.placements if name in now.placements]
    sides: list[Signature] = [
        {**each.arguments, **{f"the sharding of {name}": each.placements[name] for name in shared}}
        for each in (before, now)
    ]
    if sides[0] == sides[1]:
        sides = [before.meshes, now.meshes] if before.structure == now.structure else [before.structure, now.structure]
    return [
        {name: _excerpt(text, other.get(name, "")) for name, text in side.items()}
        for side, other in (sides, sides[::-1])
    ]


def _excerpt(text: str, other: str) -> str:
    """A long text, around where it first differs from the other."""
    if len(text) <= _TEXT_MAX:
        return text
    differs = next((i for i, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), min(len(text), len(other)))
    start = max(0, differs - _CONTEXT)
    return f"{'...' * bool(start)}{text[start : start + _TEXT_MAX]}{'...' * (start + _TEXT_MAX < len(text))}"
