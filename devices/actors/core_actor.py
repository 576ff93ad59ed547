"""An actor that holds some cores. Each call brings work for any number of them."""

import os
import platform
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]
from threadpoolctl import threadpool_limits

from tpusim.devices.actors.plain_tuples import read_order, write_progress
from tpusim.devices.actors.serialization import Envelope, Ticket, fetch, seal, stow, unseal
from tpusim.devices.compiler.executable import Executable
from tpusim.devices.compiler.kernels import compile_kernels
from tpusim.devices.core.collectives import Payload
from tpusim.devices.core.core import Core, CoreOptions
from tpusim.devices.core.protocol import Process
from tpusim.devices.core.shared_results import SharedResults
from tpusim.devices.executors.allocator import claim_allocator
from tpusim.devices.hlo.sketches import sketch


def this_process() -> Process:
    return Process(os.getpid(), ray.get_runtime_context().get_node_id())


def this_cpu() -> tuple[str, ...]:
    return platform.machine(), *(feature for feature, is_present in __cpu_features__.items() if is_present)


class Loadable(NamedTuple):
    executable: Executable
    machine_code: Mapping[int, bytes]  # Of its XLA stretches, by position.
    cpu: tuple[str, ...]  # What the code is for.


class Combination(NamedTuple):
    """An exchange for `core` to work out. Members with the same address get their shares in one object."""

    core: int
    exchange: int
    group: tuple[int, ...]
    addresses: Sequence[object] | None  # None where all get the same share.


class CoreActor:
    def __init__(self, options: CoreOptions) -> None:
        threadpool_limits(1)
        claim_allocator()
        self._options = options
        self._cores: dict[int, Core] = {}

    def process(self) -> Process:
        return this_process()

    def load(self, envelope: Envelope) -> Envelope:
        (cores, number), stored = unseal(envelope)
        executable, machine_code, cpu = ray.get(stored)
        kernels = compile_kernels(executable, machine_code=machine_code if cpu == this_cpu() else None)
        for core in cores:
            self._cores.setdefault(core, Core(core, self._options)).load(number, executable, kernels)
        return seal(None)

    def unload(self, envelope: Envelope) -> Envelope:
        (cores, number), _ = unseal(envelope)
        for core in cores:
            self._cores[core].unload(number)
        return seal(None)

    def advance(self, envelope: Envelope) -> Envelope:
        orders, tickets = unseal(envelope)
        shares = fetch(tickets) if tickets else {}
        shared = SharedResults() if len(shares) > 1 else None
        progress, payloads = {}, {}
        for core, order in orders.items():
            made, payload = self._cores[core].advance(read_order(order), shares.get(core), shared)
            progress[core] = write_progress(made)
            if payload is not None:
                payloads[core] = payload
        return seal(progress, payloads and stow(payloads))

    def combine(self, envelope: Envelope) -> Envelope:
        """Tickets come and go keyed by the combination's number and the member's position in it."""
        combinations, tickets = unseal(envelope)
        payloads = fetch(tickets)
        shares: dict[tuple[int, int], Ticket] = {}
        for number, (core, exchange, group, addresses) in combinations.items():
            members = range(len(group))
            results = self._cores[core].combine(exchange, group, [payloads[number, member] for member in members])
            if addresses is None:
                shares |= dict.fromkeys(((number, member) for member in members), stow({0: results[0]})[0])
                continue
            by_address: dict[object, dict[int, Payload]] = defaultdict(dict)
            for member, address in enumerate(addresses):
                by_address[address][member] = results[member]
            for together in by_address.values():
                shares |= {(number, member): ticket for member, ticket in stow(together).items()}
        return seal(None, shares)

    def read(self, envelope: Envelope) -> Envelope:
        (core, handles), _ = unseal(envelope)
        return seal(self._cores[core].read(handles))

    def sketch(self, envelope: Envelope) -> Envelope:
        (core, handles), _ = unseal(envelope)
        return seal(list(map(sketch, self._cores[core].read(handles))))
