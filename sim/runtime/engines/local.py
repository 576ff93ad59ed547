"""Every core in the caller's process."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tpusim.devices.compiler.executable import Executable
from tpusim.devices.compiler.kernels import compile_kernels
from tpusim.devices.compiler.steps import Exchange
from tpusim.devices.core.core import Core, CoreOptions
from tpusim.devices.core.protocol import Advancing, OnHost, Order, Process
from tpusim.devices.core.shared_results import SharedResults
from tpusim.devices.executors.allocator import keep_freed_memory_of_thread
from tpusim.devices.hlo.sketches import sketch
from tpusim.devices.hlo.types import Array


class LocalCores:
    """Heavy programs run on a thread per CPU, since NumPy and XLA release the interpreter lock."""

    def __init__(self, options: CoreOptions) -> None:
        self._options = options
        self._cores: dict[int, Core] = {}
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = ThreadPoolExecutor(cpus, "tpusim-core", keep_freed_memory_of_thread)

    def load(self, cores: Sequence[int], number: int, executable: Executable) -> None:
        kernels = compile_kernels(executable)
        for core in cores:
            self._cores.setdefault(core, Core(core, self._options)).load(number, executable, kernels)

    def unload(self, cores: Sequence[int], number: int) -> None:
        for core in cores:
            self._cores[core].unload(number)

    def advance(self, core: int, order: Order, ticket: Any, heavy: bool) -> Advancing:
        work = partial(self._cores[core].advance, order, *(ticket or ()))
        return self._threads.submit(work).result if heavy else work

    def combine(self, core: int, exchange: Exchange, group: tuple[int, ...], tickets: Sequence[Any]) -> Sequence[Any]:
        shared = SharedResults()
        return [(share, shared) for share in self._cores[core].combine(exchange.index, group, tickets)]

    def at_hand(self, core: int) -> Core | None:
        return None if self._options.check_values else self._cores.get(core)

    def read(self, core: int, handles: Sequence[int]) -> list[Array]:
        return self._cores[core].read(handles)

    def sketch(self, core: int, handles: Sequence[int]) -> list[bytes]:
        return list(map(sketch, self.read(core, handles)))

    def copy_to_hosts(self, state: Any) -> OnHost:
        return lambda host, function, *arguments: function(state, *arguments)

    def host_processes(self) -> dict[int, Process]:
        return {0: Process(os.getpid(), "local")}

    def core_processes(self) -> dict[int, Process]:
        return dict.fromkeys(self._cores, self.host_processes()[0])

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
