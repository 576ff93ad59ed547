"""Why a tf.function was traced, and so compiled, again."""

from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from tpusim.channels.findings import Finding
from tpusim.support.recompilation import Signature, recompilation
from tpusim.tf.lowering.from_tensorflow.shapes import shape_of
from tpusim.tf.private import calling_line

_TENSORFLOWS_OWN = ("_load_variables_impl", "_retrieve_variables_impl")  # Traced once for each TPUEmbedding.


class Retraces:
    """Keeps the signatures with which each tf.function has run on the slice."""

    def __init__(self) -> None:
        self._by_function: WeakKeyDictionary[Any, list[Signature]] = WeakKeyDictionary()
        self._by_graph: WeakKeyDictionary[Any, list[Signature]] = WeakKeyDictionary()

    def note(self, function: Any, graph: Any) -> None:
        """`function` is an object that all the traces of one tf.function share."""
        self._by_graph[graph] = self._by_function.setdefault(function, [])

    def compiling(self, graph: Any) -> Iterator[Finding]:
        """This trace is about to run for the first time."""
        if graph is None or graph.name in _TENSORFLOWS_OWN or (history := self._by_graph.get(graph)) is None:
            return
        args, kwargs = graph.structured_input_signature
        named = {"args": args, **kwargs}
        signature = {path: _describe(leaf) for name, value in named.items() for path, leaf in leaves(name, value)}
        # A function that makes variables is traced twice for the same arguments, and a TPU reuses the program.
        if signature not in history:
            history.append(signature)
            if len(history) > 1:
                place = f"{graph.name} ({calling_line()})"
                yield recompilation(place, len(history), history[-2], signature)


def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each with its path, such as `args[0]['caption']`."""
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(f"{path}[{key!r}]", each)
    else:
        yield path, value


def _describe(value: Any) -> str:
    """A distributed value has each of its replicas' types once. An object's repr could hold an address."""
    if isinstance(value, tf.TypeSpec):
        parts = (each for each in tf.nest.flatten(value, expand_composites=True) if isinstance(each, tf.TensorSpec))
        return " or ".join(dict.fromkeys(f"{each.dtype.name}{shape_of(each.shape)}" for each in parts))
    return repr(value) if isinstance(value, bool | int | float | str | None) else f"a {type(value).__name__}"
