"""A pytest plugin: a simulated slice as a fixture, golden recordings, and budgets. docs/testing.md describes it.

pytest loads it in every project where tpusim is installed, so it imports the simulator only when a test uses it.
"""

from __future__ import annotations

import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import pytest

import tpusim

if TYPE_CHECKING:
    from tpusim import Report, Simulator
    from tpusim.api import Options
    from tpusim.programs import PathLike

__all__ = ["Golden", "assert_within"]

_UPDATE_FLAG = "--tpusim-update"
_FIXTURE_RECORDING = "tpu.tpurec"
_NAME_LENGTH_MAX = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tpusim")
    group.addoption(_UPDATE_FLAG, action="store_true", help="rewrite golden recordings from this run")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tpu(slice, framework=None, **choices): set up the `tpu` fixture")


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
        if self._request.config.getoption(_UPDATE_FLAG):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(recording, self.path)
        elif not self.path.exists():
            pytest.fail(f"There is no golden recording {self.path}. Make it with {_UPDATE_FLAG}.", pytrace=False)
        elif problem := self._difference(recording, tolerance):
            pytest.fail(f"{problem}\nTo replace the golden recording, run with {_UPDATE_FLAG}.", pytrace=False)
        return report

    def _difference(self, recording: Path, tolerance: float) -> str:
        from tpusim.recordings.container import read_recording
        from tpusim.recordings.diff import diff_recordings

        try:
            old, new = read_recording(self.path), read_recording(recording)
            found = diff_recordings(replace(old, name="golden"), replace(new, name="this run"), tolerance)
        except tpusim.InputError as error:
            return str(error)
        return "" if found.ok else "\n".join(finding.message for finding in found.findings)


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
    """Fail if the run failed, or used more than a limit. Round trips and bytes are totals over all cores and steps.

    Each launch counts as a step, unless `steps` says how many there were.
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
    if excess or report.exit_code:
        raise AssertionError(f"{'; '.join(excess) or 'The run failed'}.\n{report}")
