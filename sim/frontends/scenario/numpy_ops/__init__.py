"""NumPy's functions as graph ops. Each reports a bad argument as NumPy would, and the caller adds the line."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from tpusim.frontends.scenario.numpy_ops import arrangement, elementwise, indexing, products, reductions

IMPLEMENTATIONS: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {
        function: implementation
        for module in (arrangement, elementwise, indexing, products, reductions)
        for function, implementation in module.IMPLEMENTATIONS.items()
    }
)
