"""The slice as a JAX backend: what its devices say of themselves, and compiling and running for them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from tpusim.channels.faults import Deadlock, Fault, InputError, RuntimeFault
from tpusim.frontends.jax import internals
from tpusim.frontends.jax.jit_function import JitFunction
from tpusim.frontends.jax.loaded import Loaded
from tpusim.frontends.jax.recompilations import Recompilations
from tpusim.frontends.jax.residence import Residence, Residents
from tpusim.runtime.session import Session


class Backend:
    def __init__(self, session: Session) -> None:
        self.residents = Residents(session.machine.heap)
        self.recompilations = Recompilations(session.machine.ledger)
        self.device_count = len(session.tpu.devices)
        self._session = session
        self._channels = count()
        self._lock = threading.RLock()  # A script's threads take turns on the one machine.
        self._running: JitFunction | None = None
        self._is_over = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with internals.standing_in(self):
                yield
        finally:
            self._is_over = True

    def describe(self, core: int) -> dict[str, Any]:
        """The attributes of a TPU device. Methods are functions of no arguments."""
        device, chip = self._session.tpu.devices[core], self._session.tpu.chip
        coords = ",".join(map(str, device.coords))
        name = f"TpuDevice(id={core}, process_index=0, coords=({coords}), core_on_chip={device.core_on_chip})"
        return {
            "platform": "tpu",
            "device_kind": chip.device_kind,
            "coords": list(device.coords),
            "core_on_chip": device.core_on_chip,
            "num_cores": chip.cores_per_device,
            "memory_stats": lambda: self._memory_stats(core),
            "__repr__": lambda: name,
            "__str__": lambda: f"TPU_{core}(process=0,({coords},{device.core_on_chip}))",
        }

    def compile(self, partition: Callable[[], "internals.Partitioned"]) -> Loaded:
        with self.turn():
            return Loaded(self, JitFunction(self._session, partition(), self._channels))

    def run(self, program: JitFunction, arguments: Sequence[Any]) -> list[Residence]:
        with self.turn():
            if self._running:
                raise _launch_from_callback(self._running, program)
            self._running = program
            try:
                return program.run(self.residents, arguments)
            finally:
                self._running = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Sole use of the session, which hears of any fault."""
        if self._is_over:
            raise InputError("This function was compiled for a simulation that has ended. Compile it again.")
        with self._lock:
            try:
                yield
            except Fault as fault:
                self._session.note_fault(fault)
                raise

    def _memory_stats(self, core: int) -> dict[str, int]:
        with self._lock:
            self.residents.claim_arrivals()
            in_use = self._session.machine.heap.resident_bytes(core)
        peak = max(in_use, self._session.machine.ledger.peak_bytes)
        return {"bytes_in_use": in_use, "peak_bytes_in_use": peak, "bytes_limit": self._session.tpu.chip.hbm_bytes}


def _launch_from_callback(running: JitFunction, wanted: JitFunction) -> Fault:
    cause = f"A host callback of {running.place} runs {wanted.place} on the TPU"
    fix = "pass the arrays to the callback as arguments, or move them to jax.devices('cpu')[0] first."
    places = running.place, wanted.place
    if shared := sorted(set(running.cores) & set(wanted.cores)):
        return Deadlock(
            f"{cause}, but core {shared[0]} is taken by the program that called back.", remedy=fix, places=places
        )
    return RuntimeFault(f"{cause}. tpusim does not model a launch from inside a callback.", remedy=fix, places=places)
