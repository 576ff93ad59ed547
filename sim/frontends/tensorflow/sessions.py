"""Running a TensorFlow 1 Session: what needs a TPU goes to the slice, and all else stays with TensorFlow."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import tensorflow as tf

from tpusim.channels.faults import DeviceLost, Fault, InputError, RuntimeFault
from tpusim.frontends.tensorflow.calls import Calls
from tpusim.frontends.tensorflow.session_graphs import SessionGraph, Uses, needs_a_tpu
from tpusim.frontends.tensorflow.session_variables import Key, SessionVariables
from tpusim.runtime.session import Session
from tpusim.runtime.threads.turns import Cancelled, Terms, TimedOut
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Ref
from tpusim.tf.graph.vocabulary import ANONYMOUS
from tpusim.tf.host.from_tensorflow.session_kernels import Handle, SessionKernels
from tpusim.tf.host.from_tensorflow.tensors import array_of
from tpusim.tf.private import calling_line, new_tensor, sessions
from tpusim.tf.private.session_runtime import Runtime
from tpusim.tf.private.sessions import PartialRun, Request, RunInTensorFlow
from tpusim.tf.runner import GraphRunner, Unfed

_NO_STEP = Terms(is_step=False)


@contextmanager
def running_sessions(session: Session, calls: Calls) -> Iterator[None]:
    """Afterwards a Session that is still open has its variables' last values."""
    drivers: WeakSet[_Driver] = WeakSet()

    def adopt(runtime: Runtime) -> _Driver:
        drivers.add(driver := _Driver(session, calls, runtime))
        return driver

    with sessions.intercepting_sessions(adopt, needs_a_tpu), sessions.building_graphs(session.settings.seed):
        try:
            yield
        finally:
            for each in list(drivers):
                each.give_back()


class _Step(NamedTuple):
    runner: GraphRunner
    refs: dict[str, Ref]
    dtypes: dict[str, DType]
    handles: dict[Ref, Handle]
    variables: list[Key]


class _Share(NamedTuple):
    """What one side does of a run."""

    fetches: list[str]
    targets: list[str]
    uses: Uses


class _Plan(NamedTuple):
    theirs: _Share | None
    ours: _Share | None = None
    step: _Step | None = None


class _Driver:
    def __init__(self, session: Session, calls: Calls, runtime: Runtime) -> None:
        self._session, self._calls, self._runtime = session, calls, runtime
        self._kernels = SessionKernels(session.machine.heap, session.settings.seed, runtime)
        self._variables = SessionVariables(runtime, self._kernels.variables, session.machine.heap)
        self._plans: dict[tuple[tuple[str, ...], ...], _Plan] = {}
        self._in_pipelines: set[Key] = set()  # An input pipeline reads these whenever it likes.
        self._is_closed = False

    def run(self, request: Request, in_tensorflow: RunInTensorFlow) -> list[Any]:
        fetches, targets = (tuple(each.name for each in part) for part in (request.fetches, request.targets))
        if request.partial is not None:
            return self._run_partly(request.partial, request.feeds, fetches, targets)
        key = tuple(request.feeds), fetches, targets
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(*key)
        values = self._run_theirs(plan.theirs, in_tensorflow) if plan.theirs else {}
        if plan.ours and plan.step:
            values |= self._run_ours(plan.ours, plan.step, request)
        return [values[name] for name in fetches]

    def close(self) -> None:
        """A finaliser may call this, in the middle of any step."""
        self._is_closed, self._plans = True, {}
        self._variables.release()

    def give_back(self) -> None:
        if not self._is_closed:
            with suppress(DeviceLost, ReferenceError):
                self._variables.save()
            self.close()

    def _plan(self, fed: Sequence[str], fetches: Sequence[str], targets: Sequence[str]) -> _Plan:
        """TensorFlow first runs whatever has nothing to do with the TPU's work, such as an initialiser beside it."""
        graph = SessionGraph(self._runtime.graph, self._runtime.definition(), fed)

        def needed(roots: Sequence[str]) -> list[str]:
            return graph.needed(name.partition(":")[0] for name in roots)

        def share(roots: Sequence[str]) -> _Share:
            tensors = [name for name in roots if ":" in name]
            return _Share(tensors, [name for name in roots if name not in tensors], graph.uses(needed(roots)))

        if not (whole := share([*fetches, *targets])).uses.needs_slice:
            return _Plan(whole)
        roots = list(dict.fromkeys([*fetches, *(part for target in targets for part in graph.parts_of(target))]))
        ours = graph.joined_to_the_slice(roots)
        theirs = [name for name in roots if name not in ours]
        with self._calls.on_the_slice(_NO_STEP), sessions.eagerly():
            return _Plan(share(theirs) if theirs else None, share(ours), self._step(graph, needed(ours), share(ours)))

    def _step(self, graph: SessionGraph, names: Sequence[str], share: _Share) -> _Step:
        read = graph.read(names, share.fetches, self._calls.clusters)
        runner = GraphRunner(self._session, read.graph, kernels=self._kernels)
        given = self._kernels.handles(read.handles) if read.handles else []
        handles = {read.refs[name]: each for name, each in zip(read.handles, given, strict=True)}
        variables = (n for n in read.graph.all_nodes() if n.op == "VarHandleOp" and n.text("shared_name") != ANONYMOUS)
        dtypes = {name: read.graph.dtype(ref) for name, ref in read.refs.items()}
        for name in (each for each in dtypes if each not in read.handles or each in share.fetches):
            if dtypes[name] in (DType.RESOURCE, DType.VARIANT):
                raise InputError(f"'{name}' is a {dtypes[name]}, which a run that uses the TPU cannot feed or fetch.")
        return _Step(runner, read.refs, dtypes, handles, self._variables.share(variables))

    def _run_theirs(self, share: _Share, in_tensorflow: RunInTensorFlow) -> dict[str, Any]:
        graph, variables = self._runtime.graph, share.uses.variables
        if share.uses.makes_a_dataset:
            self._in_pipelines |= variables
        if self._variables.is_ahead(variables):
            with self._calls.on_the_slice(_NO_STEP):
                self._variables.save(variables)
        fetches = list(map(graph.get_tensor_by_name, share.fetches))
        try:
            values = in_tensorflow(fetches, list(map(graph.get_operation_by_name, share.targets)))
        finally:
            self._variables.doubt(variables)
        return dict(zip(share.fetches, values, strict=True))

    def _run_partly(
        self, partial: PartialRun, feeds: Mapping[str, Any], fetches: Sequence[str], targets: Sequence[str]
    ) -> list[Any]:
        """Each call is a whole run, which is fed what the earlier ones fetched and their stateful ops gave."""
        known = partial.values | {name: np.array(value) for name, value in feeds.items()}
        graph = SessionGraph(self._runtime.graph, self._runtime.definition(), known)
        wanted = [name for name in fetches if name not in known]
        names = graph.needed(name.partition(":")[0] for name in (*wanted, *targets))
        if (uses := graph.uses(names)).needs_slice:
            raise InputError(f"partial_run ({calling_line()}) is not simulated for work on a TPU. Use Session.run.")
        effects = graph.effects(names)
        if again := sorted(partial.done.intersection(effects)):
            raise InputError(f"partial_run ({calling_line()}) would run '{again[0]}' twice here. Use Session.run.")
        kept = [name for name in graph.reusable(wanted, effects) if name not in known]
        share = _Share(list(dict.fromkeys([*wanted, *kept])), list(targets), uses)
        values = known | self._run_theirs(share, lambda *_: self._runtime.run(known, share.fetches, targets))
        partial.values = known | {name: copy(values[name]) for name in kept}
        partial.done.update(effects)
        return [values[name] for name in fetches]

    def _run_ours(self, share: _Share, step: _Step, request: Request) -> dict[str, Any]:
        terms = Terms(not share.uses.only_feeds, True, request.timeout_seconds or math.inf, lambda: self._is_closed)
        with self._calls.on_the_slice(terms), sessions.eagerly():
            feeds = {step.refs[name]: _fed(value, step.dtypes[name]) for name, value in request.feeds.items()}
            self._variables.load(step.variables)
            fetches = [step.refs[name] for name in share.fetches]
            try:
                values = step.runner.evaluate(feeds | step.handles, fetches, share.targets)
            except Unfed as unfed:
                raise RuntimeFault(f"{unfed.cause} ({calling_line()}).", remedy="put it in feed_dict.") from None
            except (Cancelled, Fault):
                if not self._is_closed:
                    raise
                raise tf.errors.CancelledError(None, None, "The Session was closed during this run.") from None
            except TimedOut:
                raise tf.errors.DeadlineExceededError(None, None, "The run's timeout passed while it waited.") from None
            finally:
                with suppress(Fault):
                    self._variables.save(self._in_pipelines)
        return {name: np.array(value)[()] for name, value in zip(share.fetches, values, strict=True)}


def _fed(value: Any, dtype: DType) -> Any:
    """A copy, since an infeed keeps it and the script may reuse the array."""
    if value.dtype.names == ("resource",):  # The form in which a Session passes one.
        raise InputError(f"A run that uses the TPU ({calling_line()}) cannot be fed a tensor's handle. Feed its value.")
    return array_of(new_tensor(value, dtype.value), dtype) if dtype is DType.STRING else np.array(value, order="C")
