"""The timing of one direction between a core and its host."""

from tpusim.devices.cost.network import host_transfer_seconds
from tpusim.devices.hardware.chips import Chip


class Link:
    """Messages share the bandwidth and overlap their latencies, so they arrive in the order in which they left."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._latency = host_transfer_seconds(0, chip)
        self._free_at = 0.0

    def arrival(self, now: float, nbytes: int, slowdown: float) -> float:
        arrives_at = max(now, self._free_at) + slowdown * host_transfer_seconds(nbytes, self._chip)
        self._free_at = arrives_at - self._latency
        return arrives_at
