"""Estimating one launch of one module, whose arguments and results stay on the cores."""

from collections.abc import Sequence
from dataclasses import replace

from tpusim.devices.compiler.precision import refuse_unsupported_types
from tpusim.devices.cost.estimate import Prices
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.ir import Module
from tpusim.devices.hlo.participants import Grid
from tpusim.frontends.files.hlo import HloJob
from tpusim.report.estimate import Estimate
from tpusim.report.report import Report
from tpusim.runtime.session import Session
from tpusim.verbs.estimate.accounts import explained, totalled
from tpusim.verbs.estimate.priced import Launches, Priced


def estimate_module(
    module: Module, place: str, tpu: Slice, grid: Grid, precision: str, cores: Sequence[int] | None = None
) -> Estimate:
    if precision == "tpu":
        refuse_unsupported_types(module)
    priced = Priced(place, tpu.chip, [Prices(module, tpu, grid, cores).estimate()], grid.size)
    launches = Launches([priced])
    report = totalled(Report(tpu=tpu.name, engine="local"), launches, priced.slowest.seconds)
    return explained(replace(report, compilations=1), launches, tpu.chip)


def estimate_hlo(session: Session, job: HloJob) -> Estimate:
    return estimate_module(job.module, f"module '{job.module.name}'", session.tpu, job.grid, session.settings.precision)
