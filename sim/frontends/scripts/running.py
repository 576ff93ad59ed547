"""Running a Python script as `python` would, with the command line's choices as its simulators' defaults."""

import random
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tpusim.channels.faults import Deadlock, Fault, InputError, RuntimeFault, Unverified
from tpusim.channels.findings import Finding
from tpusim.devices.common.user_frames import claiming, user_frames
from tpusim.devices.hardware.slices import find_slice, joined_name
from tpusim.frontends.frameworks import FRAMEWORKS, attaching_frameworks
from tpusim.frontends.scripts.finding import Script
from tpusim.frontends.scripts.own_files import own_files
from tpusim.frontends.scripts.script_copies import ScriptCopies
from tpusim.frontends.scripts.threads import catching_thread_errors, catching_unread_faults, wait_for_threads
from tpusim.frontends.scripts.uses import ScriptUses
from tpusim.pjrt.errors import as_raised
from tpusim.report.advice import with_little_advice
from tpusim.report.report import Report, merge, with_fault
from tpusim.runtime.harness import Harness
from tpusim.runtime.interrupts import Terminated, has_reader_left, reporting
from tpusim.runtime.leaving import run_exit_handlers
from tpusim.runtime.pod.messages import Doomed, Ended, Settle, TimedOut
from tpusim.runtime.pod.running import run_on_each_host
from tpusim.runtime.pod.seat import Seat
from tpusim.runtime.script_run import ScriptRun
from tpusim.runtime.session import Session
from tpusim.support.settings import Settings

_NOTHING_SIMULATED = Finding(
    "nothing_simulated",
    "The script gave the TPU no work, so nothing was checked.",
    remedy="TensorFlow needs a TPUStrategy, and a scenario has to call a step.",
)
_STANDARD_STREAMS = (1, 2)


class _Ending(NamedTuple):
    fault: Fault | None = None
    exit_code: int = 0
    is_by_timeout: bool = False


def run_scenario(
    settings: Settings, script: Script, arguments: Sequence[str], uses: ScriptUses, harness: Harness
) -> Report:
    def merged() -> Report:
        idle = Report(tpu=joined_name(settings.tpu, settings.slices), engine=settings.engine)
        return merge([each.report() for each in run.simulations] or [idle])

    run, imported_before = ScriptRun(settings, harness), set(sys.modules)
    with reporting(merged), run.entered(show_progress=True), claiming(own_files(script)):
        ending = _execute(script, arguments, settings.seed)
    report, attached = merged(), {each.framework for each in run.simulations}
    if report.launches or report.compilations:  # Then tpusim may have imported a framework itself.
        unchecked = sorted(uses.frameworks - attached)
    else:
        unchecked = sorted(uses.frameworks | (FRAMEWORKS & (sys.modules.keys() - imported_before)))
    if unchecked and not run.has_called_a_verb:
        finding = _on_the_plain_cpu(unchecked[0])
        report = replace(report, findings=(*report.findings, finding))
        if not (ending.fault or report.launches or report.compilations):
            ending = _Ending(Unverified(finding), 1)
    return _conclude(report, ending)


def run_on_host(session: Session, script: Script, arguments: Sequence[str], copies: ScriptCopies) -> Report:
    """With several copies, this one stands for all."""
    session.seat = Seat(0, copies.owners) if copies.owners else None
    session.wants_one_process = copies.is_chosen
    run = ScriptRun(session.settings, session.harness)
    with run.entered(), attaching_frameworks(session), claiming(own_files(script)):
        ending = _execute(script, arguments, session.settings.seed)
    return _conclude(merge([session.report(), *(each.report() for each in run.simulations)]), ending)


def run_on_pod(
    settings: Settings, script: Script, arguments: Sequence[str], copies: ScriptCopies, harness: Harness
) -> Report:
    tpu = find_slice(settings.tpu, settings.slices)
    return _tidied(run_on_each_host(settings, tpu, copies.owners, _run_copy, (script, arguments), harness))


def _run_copy(session: Session, script: Script, arguments: Sequence[str]) -> Ended:
    """In a host's own process. Each draws other random numbers, as real hosts do."""
    assert session.seat is not None
    assert session.seat.member is not None
    member = session.seat.member
    run, ending = ScriptRun(session.settings, session.harness), _Ending()
    error: BaseException | None
    try:
        if script.file and not script.file.exists():
            raise InputError(f"Host {session.seat.number} has no {script.file}. Put it at one path on every Ray node.")
        with run.entered(), attaching_frameworks(session), claiming(own_files(script)):
            seed = (session.settings.seed + (session.seat.number << 20)) % 2**32
            ending = _execute(script, arguments, seed, lambda fault: member.tell(Doomed(fault.copy(), member.now)))
            if not (error := ending.fault and ending.fault.copy()):
                member.is_exiting = True
                run_exit_handlers()  # They may still need the TPU.
                member.ask(Settle(None), f"the end of {script.name}")
    except Fault as fault:
        error, ending = fault.copy(), _Ending(fault, 1)
    except InputError as refusal:
        error = InputError(*refusal.args)
    except KeyboardInterrupt:
        error = KeyboardInterrupt()
    member.is_exiting = True
    report = merge([session.report(), *(each.report() for each in run.simulations)])
    return Ended(replace(report, exit_code=ending.exit_code), error, member.now, ending.is_by_timeout)


def _on_the_plain_cpu(framework: str) -> Finding:
    return Finding(
        "not_simulated",
        f"The script makes its own simulators, and gave none of them work in {framework}. So what it did in "
        f"{framework} ran on the plain CPU, and was not checked.",
        f"if that was meant for the TPU, put it in a `with tpusim.simulate_{framework}():` block.",
    )


def _conclude(report: Report, ending: _Ending) -> Report:
    """A fault that the script caught stays among the findings, and is no failure."""
    return _tidied(replace(with_fault(report, ending.fault), exit_code=ending.exit_code))


def _tidied(report: Report) -> Report:
    if not (report.findings or report.compilations or report.simulated_seconds):
        report = replace(report, findings=(_NOTHING_SIMULATED,))
    return replace(report, findings=with_little_advice(report.findings))


def _execute(
    script: Script, arguments: Sequence[str], seed: int, on_doom: Callable[[Fault], None] = lambda fault: None
) -> _Ending:
    """The first failure decides, since a thread's is often the cause of the main thread's.

    A thread's is shown at once, and goes to `on_doom`, since the main thread may wait for that thread for ever.
    """

    def ending_of(error: BaseException) -> _Ending:
        with showing:
            if id(error) not in shown:
                shown[id(error)] = _ending(error, script.name)
            return shown[id(error)]

    def note_of_a_thread(error: BaseException) -> None:
        errors.append(error)
        with suppress(InputError, KeyboardInterrupt, OSError):  # The main thread raises it.
            if (ending := ending_of(error)).fault and not ending.is_by_timeout:
                on_doom(ending.fault)

    errors, unread = list[BaseException](), list[BaseException]()
    shown, showing = dict[int, _Ending](), threading.RLock()
    older = set(threading.enumerate())
    with (
        _as_main(script, arguments),
        _seeded(seed),
        catching_thread_errors(note_of_a_thread),
        catching_unread_faults(errors.append, unread.append),
    ):
        try:
            _start(script)
        except (KeyboardInterrupt, Terminated):
            raise
        except BaseException as error:
            errors.append(error)
        if all(isinstance(error, SystemExit) for error in errors):  # After a failure, threads may wait for ever.
            wait_for_threads(older)
    if sys.stdout and not sys.stdout.closed:
        sys.stdout.flush()
    endings = list(map(ending_of, errors))
    first = next((ending for ending in endings if ending.fault), _Ending())
    if isinstance(first.fault, Deadlock):  # A feeder that died in a pool is its likely cause.
        for each in unread:
            print("A task in a pool failed, and the script never asked for its result.", file=sys.stderr)
            _show(each)
    return first


def _start(script: Script) -> None:
    if script.file:
        runpy.run_path(str(script.file), run_name="__main__")
        return
    try:
        runpy.run_module(script.name, run_name="__main__", alter_sys=True)
    except ImportError as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        if all(name.partition(".")[0] in ("importlib", "runpy") for name in modules):  # None of its code raised it.
            raise InputError(f"Cannot run {script.name}: {error}.") from None
        raise


def _ending(error: BaseException, name: str) -> _Ending:
    error = as_raised(error)
    if isinstance(error, InputError | KeyboardInterrupt):
        raise error
    if isinstance(error, BrokenPipeError) and any(map(has_reader_left, _STANDARD_STREAMS)):
        raise error
    if isinstance(error, Fault):
        return _Ending(error, 1)
    if isinstance(error, SystemExit):
        if error.code is None or error.code == 0:
            return _Ending()
        if isinstance(error.code, int):
            return _Ending(RuntimeFault(f"{name} exited with status {error.code}."), error.code % 256 or 1)
        print(error.code, file=sys.stderr)
        return _Ending(RuntimeFault(f"{name} exited with: {error.code}"), 1)
    _show(error)
    where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if (frames := user_frames(error)) else name
    return _Ending(RuntimeFault(f"{where} raised {_summary(error)}"), 1, _is_by_timeout(error))


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _show(error: BaseException) -> None:
    frames = traceback.format_list(user_frames(error))
    print("Traceback (most recent call last):\n", *frames, _summary(error), sep="", file=sys.stderr)


def _is_by_timeout(error: BaseException | None) -> bool:
    seen = set()
    while error and not isinstance(error, TimedOut) and id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return isinstance(error, TimedOut)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _as_main(script: Script, arguments: Sequence[str]) -> Iterator[None]:
    saved = sys.argv, sys.path.copy()
    sys.argv = [str(script.file or "-m"), *arguments]
    sys.path.insert(0, str(script.folder))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = saved
