"""The host's side of pure_callback, io_callback and jax.debug."""

from collections.abc import Sequence

import jax
import numpy as np

from tpusim.channels.faults import Fault
from tpusim.channels.keys import Channel, Direction
from tpusim.devices.cost.network import host_op_seconds
from tpusim.devices.hardware.chips import Chip
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.devices.machine.requests import Service
from tpusim.frontends.jax.transfers import SIGNAL, Transfer
from tpusim.tf.host.callbacks import callback_mismatch, callback_raised


class Server:
    """Answers one callback, as often as a core calls it."""

    def __init__(self, transfer: Transfer, chip: Chip) -> None:
        self._callback = transfer.callback
        self._sent, self._received = transfer.sent, transfer.received
        self._seconds = host_op_seconds(sum(t.nbytes for t in (*self._sent.values(), *self._received.values())), chip)

    def service(self, core: int, scope: int) -> Service:
        incoming = [Channel(key, core, Direction.TO_HOST, scope) for key in self._sent]
        outgoing = [Channel(key, core, Direction.TO_CORE, scope) for key in self._received]
        return Service(incoming, outgoing, self._call, self._callback.place, self._seconds)

    def _call(self, arguments: Sequence[Array]) -> list[tuple[Array]]:
        """A message for each result."""
        callback = self._callback
        try:
            # Copies, because the callback may write to what it returned once it is called again.
            results = list(map(np.array, callback.function(arguments if callback.argument_types else ())))
        except Fault:
            raise
        except Exception as error:
            raise callback_raised(callback.place, error) from None
        if len(results) != len(callback.result_types):
            raise callback_mismatch(callback.place, f"{len(results)} results", str(len(callback.result_types)))
        return list(map(self._conform, results, callback.result_types)) or [(np.zeros((), SIGNAL.dtype),)]

    def _conform(self, result: Array, declared: ArrayType) -> tuple[Array]:
        if result.dtype != declared.dtype and result.dtype.kind in "iufc":
            result = result.astype(jax.dtypes.canonicalize_dtype(result.dtype))
        if result.dtype != declared.dtype or result.shape != declared.shape:
            returned = "an object that is no array" if result.dtype.hasobject else str(ArrayType.of(result))
            raise callback_mismatch(self._callback.place, returned, str(declared))
        return (result,)
