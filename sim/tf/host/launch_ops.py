"""The host's kernels for `_XlaCompile` and `_XlaRun`."""

from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from tpusim.channels.faults import CompileError, RuntimeFault
from tpusim.channels.findings import Code, Finding
from tpusim.devices.machine.requests import Effect, Moment, Task
from tpusim.runtime.session import Session
from tpusim.tf.graph.ir import Body, Node
from tpusim.tf.host.clusters import Cluster, ClusterCompiler
from tpusim.tf.host.dataflow import Blocking, Timed, Values
from tpusim.tf.host.launching import Launcher
from tpusim.tf.host.variables import Variable, variable_footprint


class _Ready(NamedTuple):
    """What a key stands for. `snapshots` has a copy of each variable, made when the key was."""

    launcher: Launcher
    constants: Values
    other_inputs: int
    snapshots: Mapping[Variable, Variable]


def fallback_names(body: Body) -> frozenset[str]:
    """The functions that the host runs only when their `_XlaCompile` declines."""
    return frozenset(node.attrs["function"].name for node in body.nodes if node.op == "_XlaCompile")


def fallback_finding(cluster: Cluster, error: CompileError) -> Finding:
    return Finding(
        "fallback",
        f"{cluster.place} cannot be compiled, so it runs on the host. TensorFlow does the same for an unimplemented "
        f"op, and stops at any other error. {error}",
        places=[cluster.place],
    )


class LaunchOps:
    def __init__(self, compiler: ClusterCompiler, session: Session) -> None:
        self._compiler = compiler
        self._session = session
        self._ready: dict[bytes, _Ready] = {}
        self._keys = count()
        self._refused: set[Node] = set()

    def compile_kernel(self, node: Node, cluster: Cluster) -> Blocking:
        launcher = Launcher(node, cluster, self._compiler, self._session)

        def run(inputs: Values, at: Moment) -> Task[Timed]:
            action = partial(self._compile, node, cluster, launcher, inputs)
            return (yield Effect(at, action, cluster.place, variable_footprint(inputs, writes=False)))

        return Blocking(run)

    def run_kernel(self, node: Node) -> Blocking:
        return Blocking(partial(self._run, node))

    def _compile(self, node: Node, cluster: Cluster, launcher: Launcher, inputs: Values) -> Values:
        key = b""
        if self._try_to_compile(node, cluster, launcher, inputs):
            key, first = b"%d" % next(self._keys), len(cluster.constants)
            snapshots = {each: Variable(each.name, each.mirror) for each in inputs if isinstance(each, Variable)}
            self._ready[key] = _Ready(launcher, inputs[:first], len(inputs) - first, snapshots)
        return [np.array(key, object), np.asarray(bool(key))]

    def _try_to_compile(self, node: Node, cluster: Cluster, launcher: Launcher, inputs: Values) -> bool:
        variables = [each for each in inputs if isinstance(each, Variable)]
        # Compiled code takes its arguments for different variables.
        if cluster.is_lazy and (node in self._refused or len(set(variables)) < len(variables)):
            return False
        try:
            return self._compiler.request(cluster, launcher.arguments(inputs))
        except CompileError as error:
            if not cluster.is_lazy:
                raise
            # The host reports a missing value better, and the next execution may have it.
            if not error.has_only(Code.UNINITIALISED):
                self._refused.add(node)
                self._session.machine.ledger.note(fallback_finding(cluster, error))
            return False

    def _run(self, node: Node, inputs: Values, at: Moment) -> Task[Timed]:
        *values, key = inputs
        ready = self._ready.pop(key.item(), None) if key.size == 1 else None
        if ready is None or len(values) != ready.other_inputs:
            raise RuntimeFault(
                f"{node.origin} was not given a fresh key from an _XlaCompile with the same arguments.",
                remedy="give each _XlaRun an _XlaCompile of its own, and run it only if that succeeded.",
                places=[node.origin],
            )
        before = {variable: snapshot.mirror for variable, snapshot in ready.snapshots.items()}
        values = [ready.snapshots.get(each, each) if isinstance(each, Variable) else each for each in values]
        outputs, at = yield from ready.launcher.run([*ready.constants, *values], at)
        if written := [each for each, snapshot in ready.snapshots.items() if snapshot.mirror is not before[each]]:

            def write_back() -> None:
                for variable in written:
                    variable.mirror = ready.snapshots[variable].mirror

            _, at = yield Effect(at, write_back, str(node.origin), variable_footprint(written, writes=True))
        originals = {snapshot: variable for variable, snapshot in ready.snapshots.items()}
        return [originals.get(each, each) if isinstance(each, Variable) else each for each in outputs], at
