"""A report as a short page of text."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tpusim.channels.findings import Finding
from tpusim.devices.common.units import format_bytes
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.report.report import Report

_WIDTH = 110
_ROWS_MAX = 12
_VALUES_MAX = 6
PLUMBING = frozenset({"Const", "Identity", "IdentityN", "NoOp", "Placeholder", "VarHandleOp"})


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}" if seconds < 100 * scale else f"{seconds / scale:.0f} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def summarize(report: Report) -> str:
    return page(_headline(report), report.findings, sections(report))


def page(headline: str, findings: Sequence[Finding], parts: Iterable[tuple[str, Sequence[str]]]) -> str:
    lines = [headline]
    for finding in findings:
        lines += ["", f"[{finding.kind}] {finding.message}"]
    filled = [(title, rows) for title, rows in parts if rows]
    if findings and filled:
        lines.append("")
    for title, rows in filled:
        shown = [*rows[:_ROWS_MAX], f"and {len(rows) - _ROWS_MAX} more"] if len(rows) > _ROWS_MAX + 1 else rows
        lines += [f"{'' if index else title:<10}{row}" for index, row in enumerate(shown)]
    return "\n".join(lines)


def _headline(report: Report) -> str:
    cores = sum(device.kind == "core" for device in report.devices)
    facts = [f"{counted(cores, 'core')} of {report.tpu}" if cores else report.tpu]
    if report.launches:
        facts.append(f"{report.engine} engine")
        if report.executors:
            facts.append(f"{' and '.join(report.executors)} executor")
        facts.append(counted(report.launches, "launch"))
    if report.compilations:
        facts.append(counted(report.compilations, "compilation"))
    return f"{report.status}: {', '.join(facts)}"


def sections(report: Report) -> Iterator[tuple[str, Sequence[str]]]:
    yield "outputs", table([(name, str(ArrayType.of(a)), _preview(a)) for name, a in report.outputs.items()])
    for side in ("core", "host"):
        ops = ", ".join(op for op in report.placement[side] if op not in PLUMBING)
        yield f"{side} ops", textwrap.wrap(ops, _WIDTH - 10)
    traffic = [(each.key, counted(each.messages, "message"), format_bytes(each.bytes)) for each in report.channels]
    yield "channels", table(traffic if report.simulated_seconds else [row[:1] for row in traffic])
    if total := sum(report.time.values()):
        shares = ", ".join(f"{cause.replace('_', ' ')} {part / total:.0%}" for cause, part in report.time.items())
        yield "time", [f"{format_seconds(report.simulated_seconds)} simulated; on the slowest core: {shares}"]
    if report.memory["peak_bytes"]:
        peak, arguments = (format_bytes(report.memory[key]) for key in ("peak_bytes", "argument_bytes"))
        yield "memory", [f"{peak} at the peak on the fullest core, with {arguments} of arguments"]
    if report.launches and report.digest:
        yield "digest", [report.digest]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _preview(array: Array) -> str:
    is_real = "float" in array.dtype.name
    values = [f"{float(value):.5g}" if is_real else str(value) for value in np.asarray(array.flat[:_VALUES_MAX])]
    return textwrap.shorten(" ".join(values), 70, placeholder=" ...") + " ..." * (array.size > _VALUES_MAX)
