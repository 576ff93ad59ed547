"""One compiled JAX function: the same per-core program on each of its devices."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax

from tpusim.devices.cost.memory import padded_bytes
from tpusim.devices.hlo.participants import Grid
from tpusim.devices.hlo.reader import parse_module
from tpusim.devices.hlo.types import ArrayType, TupleType
from tpusim.devices.machine.mirrors import Mirror
from tpusim.devices.machine.requests import Assignment, Launch, Task
from tpusim.frontends.jax import internals
from tpusim.frontends.jax.callbacks import Server
from tpusim.frontends.jax.residence import Residence, Residents, aligned_copy
from tpusim.frontends.jax.transfers import expand_callbacks
from tpusim.runtime.session import Session

_SHARED_COPY_BYTES_MIN = 1 << 16  # A smaller replicated result is left for JAX to copy once per device.


class JitFunction:
    """Arguments and results are arrays here. JAX's tokens order nothing that a synchronous launch does not."""

    def __init__(self, session: Session, partitioned: "internals.Partitioned", channels: Iterator[int]) -> None:
        self.source = partitioned
        self.cores = [device.id for device in partitioned.devices]
        self.place = partitioned.name
        self._session = session
        hlo, transfers = expand_callbacks(partitioned.hlo, partitioned.callbacks, channels)
        module = replace(parse_module(hlo), name=partitioned.name)
        self.executable = session.compile(module, Grid(1, len(self.cores)))
        session.compilations += 1
        self._servers = [Server(transfer, session.tpu.chip) for transfer in transfers]
        self._donated = sorted({*module.donors, *(argument for _, argument in module.aliases)})
        result = module.entry.result_type
        self.parameter_types = module.entry.parameter_types
        self.result_types = result.elements if isinstance(result, TupleType) else (result,)
        arrays = [index for index, type_ in enumerate(self.result_types) if isinstance(type_, ArrayType)]
        self._everything = frozenset(range(len(arrays)))
        self._kept = frozenset(i for i, index in enumerate(arrays) if partitioned.memory_kinds[index] == "device")
        # The first core's copy of a replicated result will do for all, and on Ray the others need not travel.
        self._from_first = self._kept & {i for i, index in enumerate(arrays) if partitioned.is_replicated(index)}

    def run(self, residents: Residents, arguments: Sequence[Any]) -> list[Residence]:
        residences = [residents.find(array) or internals.adopt(residents, array) for array in arguments]
        self._check_donations(residences)
        from_others = self._everything - self._from_first
        assignments = [
            Assignment(
                core,
                self.executable,
                [residence.argument(core) for residence in residences],
                self._kept,
                from_others if participant else self._everything,
            )
            for participant, core in enumerate(self.cores)
        ]
        with residents.passing(residences), internals.on_the_host() if self._servers else nullcontext():
            by_core = self._session.run(self._launch(assignments))
        for index in self._donated:
            residents.donate(residences[index])
        return [self._result(index, mirrors) for index, mirrors in enumerate(zip(*by_core, strict=True))]

    def memory_analysis(self) -> dict[str, int]:
        """One core's HBM, under the names of XLA's CompiledMemoryStats."""
        memory = self.executable.memory
        outputs = sum(padded_bytes(each, self._session.tpu.chip) for each in self.executable.result_types)
        return {
            "argument_size_in_bytes": memory.argument_bytes,
            "output_size_in_bytes": outputs,
            "alias_size_in_bytes": max(0, outputs - memory.result_bytes),
            "temp_size_in_bytes": memory.peak_bytes - memory.argument_bytes - memory.result_bytes,
            "generated_code_size_in_bytes": 0,
            "peak_memory_in_bytes": memory.peak_bytes,
        }

    def _launch(self, assignments: Sequence[Assignment]) -> Task[list[list[Mirror]]]:
        machine = self._session.machine
        at, scope = machine.now(), machine.new_scope()
        services = [server.service(core, scope) for server in self._servers for core in self.cores]
        mirrors: list[list[Mirror]] = (yield Launch(at, assignments, scope, self.place, services=services))[0]
        return mirrors

    def _result(self, index: int, mirrors: Sequence[Mirror]) -> Residence:
        first, heap = mirrors[0], self._session.machine.heap
        if index in self._from_first and len(mirrors) > 1:
            value = heap.read(first)
            shared = aligned_copy(value) if value.nbytes >= _SHARED_COPY_BYTES_MIN else value
            for mirror in mirrors:
                # shard_map without check_vma can call a result replicated that is not.
                mirror.value = shared if mirror.digest == first.digest else heap.read(mirror)
        return Residence(dict(zip(self.cores, mirrors, strict=True)), index in self._kept)

    def _check_donations(self, residences: Sequence[Residence]) -> None:
        if self._donated and len(set(residences)) < len(residences):
            for index in self._donated:
                if residences.count(residences[index]) > 1:
                    raise jax.errors.JaxRuntimeError(
                        f"INVALID_ARGUMENT: {self.place} donates the buffer of flattened argument {index}, which is "
                        "passed more than once. Pass a copy of it, or do not donate it."
                    )
