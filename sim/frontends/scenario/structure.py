"""Nests of tuples, lists, dicts and None, taken apart into their leaves and put together again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import NoneType
from typing import Any


@dataclass(frozen=True)
class Structure:
    """A nest without its leaves. `kind` is the container's type, or None for a leaf."""

    kind: type[Any] | None = None
    children: tuple["Structure", ...] = ()
    # A dict's leaves go by sorted key, so that two dicts match whatever the order of their entries.
    keys: tuple[Any, ...] = ()
    keys_as_written: tuple[Any, ...] = field(default=(), compare=False)

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        if self.kind is NoneType:
            return None
        children = [child._build(leaves) for child in self.children]
        if self.kind is dict:
            return dict.fromkeys(self.keys_as_written) | dict(zip(self.keys, children, strict=True))
        return self.kind(*children) if hasattr(self.kind, "_fields") else self.kind(children)

    def describe(self, leaves: Iterable[object]) -> str:
        """The nest as Python would print it, with the text of each leaf."""
        return repr(self.build(_Verbatim(leaf) for leaf in leaves))


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def take_apart(nest: Any) -> tuple[list[Any], Structure]:
    if isinstance(nest, dict):
        keys = tuple(sorted(nest, key=repr))
        leaves, values = take_apart([nest[key] for key in keys])
        return leaves, Structure(dict, values.children, keys, tuple(nest))
    if not isinstance(nest, tuple | list | None):
        return [nest], Structure()
    parts = [take_apart(item) for item in nest or ()]
    return [leaf for leaves, _ in parts for leaf in leaves], Structure(type(nest), tuple(child for _, child in parts))
