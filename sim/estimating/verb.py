"""Choosing how to estimate a program, on each slice."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from tpusim.channels.faults import Fault
from tpusim.devices.faults import InputError
from tpusim.devices.hardware.slices import find_slice
from tpusim.estimating.accounts import explained
from tpusim.estimating.priced import Launches
from tpusim.estimating.report import Estimate, compare
from tpusim.harness import Harness
from tpusim.programs import PathLike, ProgramOptions, check_options, load, locate
from tpusim.report import Report, with_fault
from tpusim.settings import Settings


def estimate_on_each(
    program: PathLike | Callable[..., Any],
    arguments: Sequence[Any],
    slices: Sequence[str] | None,
    settings: Settings,
    options: ProgramOptions,
    max_launches: int,
) -> Estimate:
    if slices is not None and not slices:
        raise InputError("Name at least one slice.")
    if max_launches < 1:
        raise InputError(f"The limit on launches must be at least 1, not {max_launches}.")
    if arguments and not callable(program):
        raise InputError("Only a function takes positional arguments. Give the slice as tpu=, and a script's as args=.")
    on_each = [settings.with_flags(tpu=name) for name in slices] if slices else [settings]
    tpus = [find_slice(own.tpu) for own in on_each]  # A mistyped name is refused before any work is done.
    estimates = []
    for own, tpu in zip(on_each, tpus, strict=True):
        report = Report(tpu=tpu.name, engine=settings.engine)
        if callable(program):
            check_options(options, "a function", set())
            if not find_spec("jax"):
                raise InputError("A function is estimated through JAX. Install tpusim with its `jax` extra.")
            from tpusim.estimating.functions import estimate_function

            try:
                report = estimate_function(program, arguments, tpu, own)
            except Fault as fault:
                report = with_fault(report, fault)
        elif (
            path := locate(program)
        ).suffix.lower() == ".py" or path.is_dir():  # Only running them shows what they launch.
            from tpusim.estimating.scripts import ScriptEstimator

            estimator = ScriptEstimator(max_launches)
            report = estimator.conclude(load(program, own, options)(Harness(estimator=estimator)), tpu)
        else:
            report = load(program, own, options, purpose="estimate")(Harness())
        estimates.append(report if isinstance(report, Estimate) else explained(report, Launches(), tpu.chip))
    return compare(estimates) if len(estimates) > 1 else estimates[0]
