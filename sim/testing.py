"""A pytest plugin: a simulated slice as a fixture, golden recordings, and budgets. docs/testing.md describes it.

pytest loads it in every project where tpusim is installed, so it imports the simulator only when a test uses it.
"""

from __future__ import annotations

import filecmp
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

import pytest

import tpusim

if TYPE_CHECKING:
    from tpusim import Report, Simulator
    from tpusim.api import Options
    from tpusim.frontends.loading import PathLike

__all__ = ["Golden", "assert_within"]

_UPDATE_FLAG = "--tpusim-update"
_FIXTURE_RECORDING = "tpu.tpurec"
_NAME_LENGTH_MAX = 100
_CHANGE = "tpusim_golden"  # A test's properties reach the summary from pytest-xdist's workers too.
_UNCHANGED, _NOW_FAILS = "unchanged", "NOW FAILS"
_NOTHING_RAN = (
    "The simulator ran nothing, so there is nothing to check.\n"
    "  fix: call a step first. JAX or TensorFlow code needs `framework=` in the `tpu` marker."
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tpusim")
    group.addoption(_UPDATE_FLAG, action="store_true", help="rewrite golden recordings from this run")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tpu(slice, framework=None, **choices): set up the `tpu` fixture")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = (each for group in terminalreporter.stats.values() for each in group)
    calls = (each for each in reports if isinstance(each, pytest.TestReport) and each.when == "call")
    if goldens := sorted(cast(Any, value) for each in calls for name, value in each.user_properties if name == _CHANGE):
        changes = [each for each in goldens if each[0] != _UNCHANGED]
        terminalreporter.section(f"tpusim wrote {len(changes)} of {len(goldens)} goldens")
        for change, name, detail in changes:
            terminalreporter.line(f"{change}: {name}" + f"\n  {detail}" * bool(detail), red=change == _NOW_FAILS)


@pytest.fixture
def tpu(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Simulator]:
    """A simulator that records to the test's temporary folder. The `tpu` marker takes Simulator's arguments."""
    marker = request.node.get_closest_marker("tpu")
    arguments, choices = (marker.args, dict(marker.kwargs)) if marker else ((), {})
    framework = choices.pop("framework", None)
    makers: dict[str | None, Any] = {
        None: tpusim.Simulator,
        "jax": tpusim.simulate_jax,
        "tensorflow": tpusim.simulate_tensorflow,
    }
    if framework not in makers:
        pytest.fail(f"The framework must be 'jax' or 'tensorflow', not {framework!r}.", pytrace=False)
    # NumPy, so that a golden does not depend on whether JAX is installed.
    choices = {"executor": "numpy", **choices, "record": tmp_path / _FIXTURE_RECORDING}
    context: AbstractContextManager[Simulator] = makers[framework](*arguments, **choices)
    with context as simulator:
        yield simulator


class Golden:
    """Compares a run with the recording kept for this test, in `goldens/<test file>/` beside the test."""

    def __init__(self, request: pytest.FixtureRequest, scratch: Path) -> None:
        name = _file_name(request.node.nodeid.partition("::")[2])
        self.path = request.path.parent / "goldens" / request.path.stem / f"{name}.tpurec"
        self._request = request
        self._scratch = scratch
        self._is_used = False

    def check(self, subject: Simulator | PathLike, *, tolerance: float = 0.0, **options: Unpack[Options]) -> Report:
        """`subject` is the `tpu` fixture, which this closes, or a program to run with `options`."""
        __tracebackhide__ = True
        if self._is_used:
            pytest.fail("A test has one golden recording. Parametrize the test to keep several.", pytrace=False)
        self._is_used = True
        if isinstance(subject, tpusim.Simulator):
            is_fixture = "tpu" in self._request.fixturenames and self._request.getfixturevalue("tpu") is subject
            if options or not is_fixture:
                pytest.fail("Only the `tpu` fixture's simulator is recorded. Set it up with the marker.", pytrace=False)
            subject.close()
            recording, report = self._scratch / _FIXTURE_RECORDING, subject.report()
        else:
            recording = self._scratch / "run.tpurec"
            options.setdefault("executor", "numpy")
            report = tpusim.run(subject, record=recording, **options)
        if report.status == "unverified" or (report.status == "runtime_error" and not _has_run(report)):
            pytest.fail(str(report), pytrace=False)
        if report.ok and not (report.launches or report.outputs):
            pytest.fail(_NOTHING_RAN, pytrace=False)
        if self._request.config.getoption(_UPDATE_FLAG):
            self._request.node.user_properties.append((_CHANGE, self._update(recording, report, tolerance)))
        elif not self.path.exists():
            pytest.fail(f"There is no golden recording {self.path}. Make it with {_UPDATE_FLAG}.", pytrace=False)
        elif problem := self._difference(recording, tolerance):
            pytest.fail(f"{problem}\nTo replace the golden recording, run with {_UPDATE_FLAG}.", pytrace=False)
        return report

    def _update(self, recording: Path, report: Report, tolerance: float) -> tuple[str, str, str]:
        """What became of the golden, its name, and how it differs."""
        from tpusim.report.folders import shown_path
        from tpusim.support.writing import replacing

        name = shown_path(self.path, self._request.config.rootpath)
        if not self.path.exists():
            change, detail = "new", "" if report.ok else f"It ends with {report.status}."
        elif filecmp.cmp(self.path, recording, shallow=False):
            return _UNCHANGED, name, ""
        elif not report.ok and self._ended_well():
            change, detail = (
                _NOW_FAILS,
                f"It ended well, and now ends with {report.status}: {report.findings[0].message}",
            )
        elif detail := self._difference(recording, tolerance):
            change = "changed"
        else:
            change, detail = "rewritten", "The old one passed too."
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with recording.open("rb") as source, replacing(self.path) as target:
            shutil.copyfileobj(source, target)
        return change, name, detail.partition("\n")[0]

    def _ended_well(self) -> bool:
        from tpusim.recording.reading import open_recording

        with suppress(tpusim.InputError), open_recording(self.path) as golden:
            return golden.status == "ok"
        return False

    def _difference(self, recording: Path, tolerance: float) -> str:
        from tpusim.recording.reading import open_recording
        from tpusim.verbs.replay.diff import diff_recordings

        try:
            with open_recording(self.path) as old, open_recording(recording) as new:
                found = diff_recordings(old, new, tolerance, "golden", "this run")
        except tpusim.InputError as error:
            return str(error)
        return "" if found.ok else f"{found.status}: " + "\n".join(finding.message for finding in found.findings)


def _has_run(report: Report) -> bool:
    return bool(report.launches or report.compilations or report.simulated_seconds)


def _file_name(test: str) -> str:
    """One that every file system takes, and that no other test has."""
    name = test.replace("::", ".").replace("[", "-", 1).removesuffix("]")
    safe = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:_NAME_LENGTH_MAX]
    return safe if safe == name else f"{safe}-{zlib.crc32(test.encode()):08x}"


@pytest.fixture
def tpu_golden(request: pytest.FixtureRequest, tmp_path: Path) -> Golden:
    """The golden recording of this test."""
    return Golden(request, tmp_path)


def assert_within(
    run: Simulator | Report,
    *,
    host_round_trips: int | None = None,
    host_bytes: int | None = None,
    recompilations: int | None = None,
    peak_bytes: int | None = None,
    step_seconds: float | None = None,
    steps: int | None = None,
) -> None:
    """Fail if the run failed, did nothing, or used more than a limit.

    Round trips and bytes are totals over all cores and steps. Each launch counts as a step, unless `steps` is given.
    """
    __tracebackhide__ = True
    report = run.report() if isinstance(run, tpusim.Simulator) else run
    budget = {
        "host_round_trips": (report.host_round_trips, host_round_trips),
        "host_bytes": (sum(channel.bytes for channel in report.channels), host_bytes),
        "recompilations": (sum(finding.kind == "recompilation" for finding in report.findings), recompilations),
        "peak_bytes": (report.memory["peak_bytes"], peak_bytes),
        "step_seconds": (report.simulated_seconds / (steps or report.launches or 1), step_seconds),
    }
    excess = [
        f"{name} is {used}, over {limit}"
        for name, (used, limit) in budget.items()
        if limit is not None and used > limit
    ]
    if report.ok and not _has_run(report):
        raise AssertionError(_NOTHING_RAN)
    if excess or report.exit_code:
        raise AssertionError(f"{'; '.join(excess) or 'The run failed'}.\n{report}")
