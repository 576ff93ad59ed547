"""Choosing what a recording keeps of each array that a core gives. It is always enough to check every value."""

from collections.abc import Callable, Sequence
from typing import Any

from tpusim.devices.core.protocol import Cores
from tpusim.devices.hlo.hashing import hash_arrays
from tpusim.devices.hlo.sketches import sketch
from tpusim.devices.machine.mirrors import Mirror
from tpusim.devices.machine.observations import Observation
from tpusim.recording.encoding import Sampled

REPEATABLE_MAX = 1 << 14
# Most differences show at once, so what a place first gives is kept whole, up to this much in a run.
_WHOLE_BYTES_MAX = 1 << 18
_ALWAYS_WHOLE_BYTES_MAX = 16  # A sketch would be longer.


class Sampler:
    """Replicas' weights, and the outputs that a step passes on, are the same arrays again. Each is kept once."""

    def __init__(self, cores: Cores, literals: list[bytes]) -> None:
        self._cores, self._literals = cores, literals
        self._whole_bytes_left = _WHOLE_BYTES_MAX
        self._numbers: dict[bytes, int] = {}  # Of the samples that may be repeated, by digest.
        self._count = 0

    def start_afresh(self) -> None:
        self._numbers.clear()
        self._count = 0

    def sample(self, observation: Observation, results: Sequence[Mirror], is_first: bool) -> list[Sampled]:
        """Their bytes go to the literals."""
        arrays, literals = observation.arrays, self._literals
        sampled: list[Any] = []
        to_read: list[tuple[int, int, Mirror]] = []  # Of those on the core: positions among samples and literals.
        to_sketch: list[tuple[int, int, Mirror]] = []
        for index, array in enumerate(arrays):
            described: Any = results[index].type if array is None else array
            is_whole = described.nbytes <= _ALWAYS_WHOLE_BYTES_MAX and not described.dtype.hasobject
            digest = b""
            if array is None or not is_whole:
                digest = results[index].digest if results else _digest(observation, index)
                if (number := self._numbers.get(digest)) is not None:
                    sampled.append(self._count - number)
                    continue
                is_whole = is_whole or (is_first and self._has_room_for(described))
            if self._count == REPEATABLE_MAX:
                self.start_afresh()
            self._numbers[digest] = self._count
            self._count += 1
            if array is None:
                (to_read if is_whole else to_sketch).append((index, len(literals), results[index]))
            data = b"" if array is None else array.tobytes() if is_whole else sketch(array)
            literals.append(data)
            sampled.append((described.dtype, described.shape, 0 if is_whole else len(data)))
        for _, position, array in _fetched(self._cores.read, observation.core, to_read):
            literals[position] = array.tobytes()
        for index, position, data in _fetched(self._cores.sketch, observation.core, to_sketch):
            literals[position], sampled[index] = data, (*sampled[index][:2], len(data))
        return sampled

    def _has_room_for(self, described: Any) -> bool:
        if fits := bool(described.nbytes <= self._whole_bytes_left and not described.dtype.hasobject):
            self._whole_bytes_left -= described.nbytes
        return fits


def _digest(observation: Observation, index: int) -> bytes:
    arrays: Sequence[Any] = observation.arrays
    return observation.digest if len(arrays) == 1 else hash_arrays([arrays[index]])


def _fetched(
    fetch: Callable[[int, Sequence[int]], Sequence[Any]], core: int, wanted: Sequence[tuple[int, int, Mirror]]
) -> list[tuple[int, int, Any]]:
    """In one call, since the core may be another process."""
    if not wanted:
        return []
    answers = fetch(core, [mirror.buffers[core].handle for _, _, mirror in wanted])
    return [(index, position, answer) for (index, position, _), answer in zip(wanted, answers, strict=True)]
