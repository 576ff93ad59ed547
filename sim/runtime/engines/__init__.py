"""Where the host and the cores really run. An engine moves orders and results, and decides nothing."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

from tpusim.channels.faults import Fault
from tpusim.devices.hardware.slices import Slice
from tpusim.report.report import Report
from tpusim.runtime.harness import Harness
from tpusim.runtime.session import Session, Status
from tpusim.support.settings import Settings

if TYPE_CHECKING:
    from tpusim.runtime.engines.caller import CallerEngine

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Engine(Protocol):
    def call(
        self, job: Callable[Concatenate[Session, Arguments], Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Run `job` on host 0."""

    def status(self) -> Status:
        """Safe to ask from another thread during a call."""

    def report(self) -> Report: ...

    def close(self) -> None: ...


def run_on_session(session: Session, job: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    try:
        result = job(session, *args, **kwargs)
    except Fault as fault:
        session.note_fault(fault)
        raise
    if recorder := session.harness.observer:
        recorder.job_ended(result)
    return result


def open_engine(settings: Settings, tpu: Slice, harness: Harness) -> Engine:
    if settings.engine == "ray":
        from tpusim.runtime.engines.ray_settings import import_ray

        import_ray(settings.address)
        from tpusim.runtime.engines.ray_engine import RayEngine

        return RayEngine(settings, tpu, harness)
    return open_on_caller(settings, tpu, harness)


def open_on_caller(settings: Settings, tpu: Slice, harness: Harness) -> "CallerEngine":
    from tpusim.runtime.engines.caller import CallerEngine

    return CallerEngine(settings, tpu, harness)
