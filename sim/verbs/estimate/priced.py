"""A program with its price: all that an estimate knows of one launch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from tpusim.devices.core.clock import CoreClock, results_span
from tpusim.devices.core.protocol import Stream
from tpusim.devices.cost.compute import Cost, OpCost
from tpusim.devices.cost.estimate import Estimate
from tpusim.devices.cost.time_by_place import Kind, Span, Spent
from tpusim.devices.hardware.chips import Chip

_NAMED_SHARE_MIN = 0.01


@dataclass(frozen=True, eq=False)
class Priced:
    place: str
    chip: Chip
    parts: Sequence[Estimate]  # One for each core of a replica that runs a module of its own.
    replicas: int
    is_split: bool = False  # Different modules run side by side, and who waits for whom is not known.
    uploads: Sequence[int] = ()  # The sizes of one core's arguments from the host, and of its results for it.
    downloads: Sequence[int] = ()

    @cached_property
    def slowest(self) -> Estimate:
        return max(self.parts, key=lambda part: part.seconds)

    @cached_property
    def spent(self) -> tuple[Spent, ...]:
        """The slowest core's time after the launch, by place. Places too small to name are summed."""
        estimate = self.slowest
        named, small = [], dict[Kind, list[float]]()
        for entry in map(Spent.of, estimate.places):
            if entry.seconds >= _NAMED_SHARE_MIN * estimate.seconds:
                named.append(entry)
            else:
                small.setdefault(entry.kind, []).append(entry.seconds)
        # Kernels of scalars have no place.
        unplaced = estimate.compute - sum(each.seconds for each in named if each.kind is Kind.COMPUTE)
        small.pop(Kind.COMPUTE, None)
        rest = [Spent(kind, f"{len(each)} other places", sum(each)) for kind, each in small.items()]
        return (*named, *rest, *([Spent(Kind.COMPUTE, "", unplaced)] if unplaced > estimate.seconds * 1e-9 else []))

    @cached_property
    def alone(self) -> list[Span]:
        """One launch on an idle core, up to the span in which its results leave."""
        clock = CoreClock(self.chip)
        clock.begin(Stream.TENSOR_CORE, self.place, 0.0, self.uploads)
        self.run_on(clock)
        return [*clock.progress.spans, results_span(self.place, clock.now, self.downloads, self.chip)]

    def run_on(self, clock: CoreClock) -> None:
        """Pass the time of one launch that has begun."""
        clock.progress.flops += self.slowest.flops
        for each in self.spent:
            if each.kind is Kind.COMPUTE:
                clock.compute(Cost(each.seconds, 0, (OpCost(each.place, each.seconds, each.detail),)))
            elif each.kind is Kind.COLLECTIVE:
                clock.exchange(each.place, clock.now, clock.now + each.seconds)
            else:
                clock.progress.spans.append(Span(each.kind, each.place, clock.now, clock.now + each.seconds))
                clock.wait_until(clock.now + each.seconds, "host_wait")


@dataclass
class Assumed:
    """The places of the host's loops and branches whose course is not known."""

    loops: list[str] = field(default_factory=list)
    branches: list[str] = field(default_factory=list)


Launches: TypeAlias = Counter[Priced]
