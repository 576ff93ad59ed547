"""Naming the string that a script passes to a step. The graph no longer says which argument it was."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from tpusim.channels.faults import CompileError
from tpusim.channels.findings import Code, Finding
from tpusim.frontends.tensorflow.retraces import leaves
from tpusim.tf.private import calling_line


class StringInputs:
    def __init__(self) -> None:
        self._findings: WeakKeyDictionary[Any, list[Finding]] = WeakKeyDictionary()

    def note(self, inputs: Mapping[str, Any]) -> None:
        """A cluster with these inputs is being traced."""
        for path in (path for name, value in inputs.items() for path, leaf in leaves(name, value) if _is_string(leaf)):
            self._findings.setdefault(tf.compat.v1.get_default_graph(), []).append(
                CompileError.finding(
                    f"{path} of the TPU step ({calling_line()}) is a string. It would cross to the cores there, and a "
                    "TPU core cannot hold strings.",
                    remedy="turn it into numbers in the dataset, with Dataset.map, or drop it.",
                    places=[calling_line()],
                )
            )

    def explain(self, error: CompileError, graphs: Iterable[Any]) -> CompileError:
        """Name the string inputs of these graphs, in place of the padding op that the user never wrote."""
        named = [finding for graph in graphs if graph is not None for finding in self._findings.get(graph, ())]
        others = [finding for finding in error.findings if finding.code != Code.PADDED_STRINGS]
        is_about_strings = any(each.code in (Code.PADDED_STRINGS, Code.STRINGS_ON_CORE) for each in error.findings)
        return CompileError(*named, *others) if named and is_about_strings else error


def _is_string(value: Any) -> bool:
    return isinstance(value, str | bytes) or (tf.is_tensor(value) and getattr(value, "dtype", None) == tf.string)
