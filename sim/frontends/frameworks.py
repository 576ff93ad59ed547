"""Putting a framework's programs on the simulated slice: for a whole script, or for a `with` block."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Unpack

from tpusim.channels.faults import InputError
from tpusim.devices.hardware.slices import Slice
from tpusim.runtime.engines import Engine, open_on_caller
from tpusim.runtime.harness import Harness
from tpusim.runtime.session import Session
from tpusim.runtime.simulator import Simulator
from tpusim.support.settings import Choices, Settings

FRAMEWORKS = frozenset({"jax", "tensorflow"})


def _attached(framework: str, session: Session) -> AbstractContextManager[None]:
    attach: Callable[[Session], AbstractContextManager[None]] = import_module(f"tpusim.frontends.{framework}").attach
    return attach(session)


class _CallerSimulator(Simulator):
    """The caller's process is host 0, because that is where the framework is."""

    session: Session

    def _open(self, settings: Settings, tpu: Slice, harness: Harness) -> Engine:
        engine = open_on_caller(settings, tpu, harness)
        self.session = engine.session
        return engine


@contextmanager
def _simulate(framework: str, tpu: str | None, record: Path | str | None, choices: Choices) -> Iterator[Simulator]:
    if not find_spec(framework):
        raise InputError(f"{framework} is not installed. Install tpusim with its `{framework}` extra.")
    with _CallerSimulator(tpu, record=record, **choices) as simulator, _attached(framework, simulator.session):
        simulator._simulation.framework = framework
        yield simulator


def simulate_jax(
    tpu: str | None = None, *, record: Path | str | None = None, **choices: Unpack[Choices]
) -> AbstractContextManager[Simulator]:
    """Inside the block, JAX's devices are the slice's. It takes what Simulator takes, and undoes itself."""
    return _simulate("jax", tpu, record, choices)


def simulate_tensorflow(
    tpu: str | None = None, *, record: Path | str | None = None, **choices: Unpack[Choices]
) -> AbstractContextManager[Simulator]:
    """Inside the block, TPUStrategy finds the slice. It takes what Simulator takes, and undoes itself."""
    return _simulate("tensorflow", tpu, record, choices)


class _AfterImport:
    """An import hook that calls back once a framework has been imported."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name in FRAMEWORKS else None
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                self._callback(name)

            loader.exec_module = execute_then_call
        return spec


@contextmanager
def attaching_frameworks(session: Session) -> Iterator[None]:
    """Attach to each framework when the script imports it: it may set the environment first, or never need it."""
    with ExitStack() as stack:
        hook = _AfterImport(lambda framework: stack.enter_context(_attached(framework, session)))
        for framework in sorted(FRAMEWORKS):
            if framework in sys.modules:
                stack.enter_context(_attached(framework, session))
        sys.meta_path.insert(0, hook)
        stack.callback(sys.meta_path.remove, hook)
        yield
