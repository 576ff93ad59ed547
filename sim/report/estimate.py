"""The report of an estimate, as data and as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tpusim.devices.common.units import format_bytes
from tpusim.report.report import Report
from tpusim.report.text import counted, format_seconds, page, sections, table

_PLACES_MAX = 5
_BUFFERS_MAX = 3


@dataclass(frozen=True)
class ProgramEstimate:
    """`seconds`, `flops` and `peak_bytes` are those of one launch on one core."""

    place: str
    launches: int
    cores: int
    seconds: float
    flops: int
    peak_bytes: int


@dataclass(frozen=True)
class LiveBuffers:
    """Buffers of one type and role that are live at the peak. `bytes` is the padded size of each."""

    place: str
    type: str
    role: str
    count: int
    bytes: int


@dataclass(frozen=True)
class Assumption:
    """A figure of the chip that nobody has published, and the share of the time that it bears on."""

    figure: str
    value: Any
    source: str
    share: float


@dataclass(frozen=True, kw_only=True)
class Estimate(Report):
    """docs/estimating.md describes the fields that it adds. With several slices, it is that of the best."""

    hbm_bytes: int = 0
    matrix_utilisation: float = 0.0
    programs: tuple[ProgramEstimate, ...] = ()
    largest_buffers: tuple[LiveBuffers, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    comparison: tuple["Estimate", ...] = ()

    @property
    def cores(self) -> int:
        return max((program.cores for program in self.programs), default=0)

    def to_json(self) -> dict[str, Any]:
        own = Report.to_json(replace(self, comparison=()))
        return own | {"comparison": [each.to_json() for each in self.comparison]}

    def __str__(self) -> str:
        where = f"{counted(self.cores, 'core')} of {self.tpu}" if self.cores else self.tpu
        text = page(f"{self.status}: estimated for {where}", self.findings, _sections(self))
        return "\n".join([*table(list(compared(self.comparison))), "", text]) if self.comparison else text


def compare(estimates: Sequence[Estimate]) -> Estimate:
    """The fastest that is ok, or else the first, holding them all."""
    best = min((each for each in estimates if each.ok), key=lambda each: each.simulated_seconds, default=estimates[0])
    return replace(best, comparison=tuple(estimates))


def compared(estimates: Sequence[Estimate]) -> Iterator[Sequence[str]]:
    yield "slice", "status", "cores", "time", "compute", "collective", "host wait", "launch", "peak memory", "of HBM"
    for each in estimates:
        total, peak = sum(each.time.values()), each.memory["peak_bytes"]
        is_timed = each.ok and each.programs  # A script that fails has the time of only what ran before.
        shares = (f"{each.time[cause] / total:.0%}" for cause in ("compute", "collective", "host_wait", "launch"))
        time = (str(each.cores), format_seconds(each.simulated_seconds), *shares) if is_timed else ("-",) * 6
        memory = (format_bytes(peak), f"{peak / each.hbm_bytes:.0%}") if peak else ("-", "-")
        yield each.tpu, each.status, *time, *memory


def _sections(estimate: Estimate) -> Iterator[tuple[str, Sequence[str]]]:
    shared, total = dict(sections(estimate)), estimate.simulated_seconds
    yield "channels", shared["channels"]
    programs = [
        (each.place, f"{each.launches:,} x {format_seconds(each.seconds)}", format_bytes(each.peak_bytes))
        for each in estimate.programs
    ]
    yield "programs", table(programs)
    if estimate.programs:
        yield "time", [*shared["time"], f"{estimate.matrix_utilisation:.0%} of the chip's peak flops"]
        named = [each for each in estimate.time_by_place if each.place][:_PLACES_MAX]
        yield (
            "longest",
            table([(f"{each.seconds / total:.0%}", each.detail or each.kind, each.place) for each in named]),
        )
    if peak := estimate.memory["peak_bytes"]:
        share = f"{peak / estimate.hbm_bytes:.0%} of its {format_bytes(estimate.hbm_bytes)} of HBM"
        yield "memory", [*shared["memory"], share]
        buffers = [
            (format_bytes(each.bytes * each.count), f"{each.count} x {each.type} {each.role}", each.place)
            for each in estimate.largest_buffers[:_BUFFERS_MAX]
        ]
        yield "largest", table(buffers)
    assumed = [
        (f"{each.figure} = {_figure(each.value)}", f"bears on {each.share:.0%}") for each in estimate.assumptions
    ]
    yield "assumed", table(assumed)


def _figure(value: Any) -> str:
    return ", ".join(value) or "none" if isinstance(value, tuple) else f"{value:g}"
