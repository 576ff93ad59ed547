"""What JAX gets back when it compiles for the slice."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tpusim.devices.hlo.text import format_module
from tpusim.devices.hlo.types import ArrayType, Type
from tpusim.frontends.jax import internals
from tpusim.frontends.jax.jit_function import JitFunction
from tpusim.frontends.jax.residence import Residence

if TYPE_CHECKING:
    from tpusim.frontends.jax.backend import Backend

_TOKEN_VALUE = ArrayType(np.dtype(bool), (0,))  # How JAX passes a token.


class Loaded:
    """A program in the shape of jaxlib's LoadedExecutable."""

    def __init__(self, backend: "Backend", program: JitFunction) -> None:
        self.program = program
        self.valueless: Sequence[bool] = ()  # For each result that JAX sees.
        self._backend, self._source = backend, program.source
        self._single = {
            kind: [(jax.sharding.SingleDeviceSharding(each, memory_kind=kind), [each]) for each in self._source.devices]
            for kind in self._source.memory_kinds
        }
        self._avals = [jax.core.ShapedArray(_shown(each).shape, _shown(each).dtype) for each in program.result_types]

    def local_devices(self) -> Sequence[Any]:
        return self._source.devices

    def get_parameter_shardings(self) -> Sequence[Any]:
        return self._source.parameter_shardings

    def get_output_shardings(self) -> Sequence[Any]:
        return self._source.result_shardings

    def get_output_memory_kinds(self) -> list[Sequence[str]]:
        return [self._source.memory_kinds]

    def get_parameter_layouts(self) -> list[Any]:
        return self._layouts(self.program.parameter_types)

    def get_output_layouts(self) -> list[Any]:
        return self._layouts(self.program.result_types)

    def get_hlo_text(self) -> str:
        return format_module(self.program.executable.module)

    def cost_analysis(self) -> dict[str, float]:
        costs = [stretch.cost for stretch in self.program.executable.stretches]
        return {"flops": float(sum(c.flops for c in costs)), "optimal_seconds": sum(c.seconds for c in costs)}

    def get_compiled_memory_stats(self) -> SimpleNamespace:
        return SimpleNamespace(**self.program.memory_analysis())

    def execute_sharded(self, arrays: Sequence[Any]) -> SimpleNamespace:
        """Ordered effects' tokens come first among parameters and results. JAX neither gives nor gets them."""
        types = self.program.parameter_types[len(self.program.parameter_types) - len(arrays) :]
        arguments = [array for array, type_ in zip(arrays, types, strict=True) if isinstance(type_, ArrayType)]
        return SimpleNamespace(consume_with_handlers=partial(self._show, self._backend.run(self.program, arguments)))

    def _show(self, residences: Sequence[Residence], handlers: Sequence[Any]) -> list[Any]:
        remaining, results = iter(residences), []
        for position, handler in enumerate(handlers):
            index = len(self._avals) - len(handlers) + position
            places = self._single[self._source.memory_kinds[index]]
            values: list[Any]
            if isinstance(self.program.result_types[index], ArrayType):
                residence = next(remaining)
                values = [mirror.value for mirror in residence.shards.values()]
                handler = handler.pre_wrap(partial(self._bind, residence))
            else:
                values = [np.zeros(_TOKEN_VALUE.shape, _TOKEN_VALUE.dtype)] * len(places)
            shards = [
                internals.show(sharding, device, self._avals[index], value)
                for value, (sharding, device) in zip(values, places, strict=True)
            ]
            results.append(handler(shards[0] if self.valueless[position] else shards))
        return results

    def _bind(self, residence: Residence, array: Any) -> Any:
        self._backend.residents.bind(array, residence)
        return array

    def _layouts(self, types: Sequence[Type]) -> list[Any]:
        device = self._source.devices[0]
        return [device.client.get_default_layout(each.dtype, each.shape, device) for each in map(_shown, types)]


def _shown(type_: Type) -> ArrayType:
    return type_ if isinstance(type_, ArrayType) else _TOKEN_VALUE
