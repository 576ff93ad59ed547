"""Running a Python script as `python` would, with the command line's choices as its simulators' defaults."""

import ast
import random
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from tpusim.advice import with_little_advice
from tpusim.channels.faults import Fault, Finding
from tpusim.devices.faults import InputError, RuntimeFault
from tpusim.files import read_bytes
from tpusim.frontends.frameworks import attaching_frameworks
from tpusim.harness import Harness
from tpusim.report import Report, merge, with_fault
from tpusim.session import Session
from tpusim.settings import Settings
from tpusim.simulator import collecting_simulators
from tpusim.user_frames import user_frames

_NOTHING_SIMULATED = Finding(
    "nothing_simulated",
    "The script gave the TPU no work, so nothing was checked.\n"
    "  fix: TensorFlow needs a TPUStrategy. A script that imports tpusim needs a Simulator, simulate_jax or "
    "simulate_tensorflow.",
)


def is_scenario(path: Path) -> bool:
    """A script that imports tpusim makes its own simulators. Any other runs on host 0, as on a TPU VM."""
    try:
        tree = ast.parse(read_bytes(path), str(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}.") from None
    imported = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return any(name.partition(".")[0] == "tpusim" for name in imported)


def run_scenario(settings: Settings, harness: Harness, path: Path, arguments: Sequence[str]) -> Report:
    with collecting_simulators(settings, harness, show_progress=True) as simulators:
        fault, exit_code = _execute(path, arguments, settings.seed)
    reports = [simulator.report() for simulator in simulators]
    return _conclude(reports or [Report(tpu=settings.tpu, engine=settings.engine)], fault, exit_code)


def run_on_host(session: Session, path: Path, arguments: Sequence[str]) -> Report:
    with collecting_simulators(session.settings, session.harness) as simulators, attaching_frameworks(session):
        fault, exit_code = _execute(path, arguments, session.settings.seed)
    return _conclude([session.report(), *(simulator.report() for simulator in simulators)], fault, exit_code)


def _conclude(reports: Sequence[Report], fault: Fault | None, exit_code: int) -> Report:
    """A fault that the script caught stays among the findings, and is no failure."""
    report = with_fault(merge(reports), fault)
    if not (fault or exit_code or report.findings or report.compilations or report.simulated_seconds):
        report = replace(report, findings=(_NOTHING_SIMULATED,))
    return replace(report, findings=with_little_advice(report.findings), exit_code=exit_code or report.exit_code)


def _execute(path: Path, arguments: Sequence[str], seed: int) -> tuple[Fault | None, int]:
    random.seed(seed)
    np.random.seed(seed)
    try:
        with _as_main(path, arguments):
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return None, stop.code or 0
        print(stop.code, file=sys.stderr)
        return RuntimeFault(f"{path.name} exited with: {stop.code}"), 1
    except Fault as fault:
        return fault, 1
    except InputError:
        raise
    except Exception as error:
        frames, summary = user_frames(error), "".join(traceback.format_exception_only(error)).strip()
        print("Traceback (most recent call last):\n", *traceback.format_list(frames), summary, sep="", file=sys.stderr)
        where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else path.name
        return RuntimeFault(f"{where} raised {summary}"), 1
    finally:
        sys.stdout.flush()
    return None, 0


@contextmanager
def _as_main(path: Path, arguments: Sequence[str]) -> Iterator[None]:
    saved = sys.argv, sys.path.copy()
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = saved
