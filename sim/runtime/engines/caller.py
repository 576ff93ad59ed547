"""Host 0 in the caller's process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from tpusim.devices.core.protocol import Cores
from tpusim.devices.hardware.slices import Slice
from tpusim.report.report import Report
from tpusim.runtime.engines import Result, run_on_session
from tpusim.runtime.engines.local import LocalCores
from tpusim.runtime.harness import Harness
from tpusim.runtime.session import Session, Status, core_options
from tpusim.support.settings import Settings


@contextmanager
def open_cores(settings: Settings, tpu: Slice) -> Iterator[Cores]:
    """They are in this process too, unless the settings ask for Ray."""
    if settings.engine == "ray":
        from tpusim.runtime.engines.ray_settings import import_ray

        import_ray(settings.address)
        from tpusim.runtime.engines.remote_cores import RemoteCores

        with closing(RemoteCores(settings, tpu)) as remote:
            yield remote
    else:
        with closing(LocalCores(core_options(settings, tpu))) as local:
            yield local


class CallerEngine:
    def __init__(self, settings: Settings, tpu: Slice, harness: Harness) -> None:
        with ExitStack() as cleanup:
            cores = cleanup.enter_context((harness.open_cores or open_cores)(settings, tpu))
            self.session = Session(settings, tpu, cores, harness.for_session(settings, tpu, cores))
            self._cleanup = cleanup.pop_all()

    def call(self, job: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        return run_on_session(self.session, job, *args, **kwargs)

    def status(self) -> Status:
        return self.session.status()

    def report(self) -> Report:
        return self.call(Session.report)

    def close(self) -> None:
        self._cleanup.close()
