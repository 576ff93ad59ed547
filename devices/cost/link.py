"""The timing of one direction between a core and its host."""

from tpusim.devices.cost.network import host_transfer_seconds
from tpusim.devices.hardware.chips import Chip


class Link:
    """Messages share the bandwidth and overlap their latencies, so they arrive in the order in which they left."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._latency = host_transfer_seconds(0, chip)
        self.drained_at = 0.0  # When all that has left has arrived.

    def arrival(self, now: float, nbytes: int, slowdown: float = 1.0) -> float:
        free_at = self.drained_at - self._latency
        self.drained_at = max(now, free_at) + slowdown * host_transfer_seconds(nbytes, self._chip)
        return self.drained_at
