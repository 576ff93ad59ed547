"""Compiling a graph's clusters, once for each signature."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tpusim.channels.faults import CompileError, InputError, RuntimeFault
from tpusim.devices.compiler.executable import Executable
from tpusim.devices.compiler.partition import CorePart, partition
from tpusim.devices.compiler.steps import Exchange
from tpusim.devices.hlo.hashing import hash_arrays
from tpusim.devices.hlo.participants import Grid
from tpusim.runtime.session import Session
from tpusim.support.recompilation import Signature, recompilation
from tpusim.tf.graph.calls import callee, reachable_functions
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Function, Graph, Node
from tpusim.tf.graph.verify import function_type
from tpusim.tf.graph.writer import fingerprint
from tpusim.tf.host.compile_profile import Profile, megamorphic
from tpusim.tf.host.padded_batches import check_at_bounds, on_padding
from tpusim.tf.host.state import HostState
from tpusim.tf.lowering.function import Argument, Lowered, constant_arguments, lower_function
from tpusim.tf.lowering.precision import at_full_precision
from tpusim.tf.partitioning.program import is_partitioned, partition_replica
from tpusim.tf.passes.clustering.vocabulary import CORE, MUST_COMPILE

if TYPE_CHECKING:
    from tpusim.tf.host.disk_cache import DiskCache

_SHOWN_VALUES_MAX = 8


@dataclass(frozen=True)
class Cluster:
    """A function that runs on cores, and how a node's inputs reach it."""

    place: str
    function: Function
    grid: Grid
    cores: tuple[int, ...]  # By participant.
    argument_inputs: tuple[tuple[int, ...], ...]  # For each replica, which of the node's inputs each argument is.
    constants: frozenset[int]
    sizes: frozenset[int] = frozenset()  # The constants that are the true sizes of padded inputs, and may differ.
    is_lazy: bool = False  # The host can run the function instead.


def find_cluster(node: Node, graph: Graph) -> Cluster | None:
    """The cluster that a node launches: a replicated one, a call that must be compiled, or a launch op's function."""
    if node.op in ("XlaLaunch", "XlaLaunchV2", "_XlaCompile"):
        return _launched(node, graph)
    if node.op == "_Execute":
        attrs = node.attrs
        function = graph.functions[attrs["computation"].name]
        grid, count = Grid(attrs["num_replicas"], attrs["num_cores_per_replica"]), len(function.arguments)
        inputs = [1 + index for index in attrs["argument_inputs"]]  # The program key comes first.
        by_replica = tuple(tuple(inputs[replica * count : (replica + 1) * count]) for replica in range(grid.replicas))
        place = f"cluster '{node.text('cluster')}'"
        sizes = _size_arguments(function, graph)
        constants = sizes.union(attrs["constant_arguments"])
        return Cluster(place, function, grid, attrs["cores"], by_replica, constants, sizes)
    if node.attrs.get(MUST_COMPILE) and (called := callee(node, graph)):
        everything = (tuple(range(len(node.inputs))),)
        return Cluster(str(node.origin), called, Grid(), _own_core(node), everything, constant_arguments(graph, called))
    return None


def _launched(node: Node, graph: Graph) -> Cluster:
    attrs, name = node.attrs, node.attrs["function"].name
    if (function := graph.functions.get(name)) is None:
        raise InputError(f"{node.origin} runs the function '{name}', which the graph's library lacks.")
    takes, gives = function_type(function)
    passed = (*attrs.get("Tconstants", ()), *attrs["Targs"], *[DType.RESOURCE] * attrs.get("Nresources", 0))
    if takes != passed or gives != attrs.get("Tresults", gives):
        raise InputError(f"{node.origin} does not have the types of the function '{name}' that it runs.")
    constants = frozenset(attrs["constants"] if node.op == "XlaLaunchV2" else range(len(attrs["Tconstants"])))
    everything, is_lazy = (tuple(range(len(takes))),), not attrs.get("must_compile", True)
    return Cluster(str(node.origin), function, Grid(), _own_core(node), everything, constants, is_lazy=is_lazy)


def _own_core(node: Node) -> tuple[int]:
    return (node.attrs.get(CORE, 0),)


def _size_arguments(function: Function, graph: Graph) -> frozenset[int]:
    sizes = [function.by_name[n.inputs[2].node] for n in function.nodes if n.op == "XlaSetDynamicDimensionSize"]
    bodies = (function, *reachable_functions(function.nodes, graph)) if sizes else ()
    if any(node.op == "XlaRemoveDynamicDimensionSize" for body in bodies for node in body.nodes):
        return frozenset()  # The program asks for the padding, which a variant would drop.
    return frozenset(size.attrs["index"] for size in sizes if size.op == "_Arg")


@dataclass(frozen=True)
class Compiled:
    lowered: Lowered
    parts: tuple[CorePart, ...]  # By logical core.
    executables: tuple[Executable, ...]


class ClusterCompiler:
    def __init__(self, graph: Graph, session: Session, shared: dict[object, Any] | None = None) -> None:
        """The compilers of other graphs may have `shared` too. A cluster that is the same in them compiles once."""
        self._shared = shared
        self._graph = graph
        self._session = session
        self._state = session.state(HostState)
        # By cluster, then by signature, then by variant.
        self._compiled: dict[tuple[str, Grid], dict[tuple[object, ...], dict[tuple[object, ...], Compiled]]] = {}
        self._unrounded: set[tuple[object, ...]] = set()  # The signatures compiled with TensorFloat-32 off.
        self._latest: dict[tuple[str, Grid], Signature] = {}
        self._profiles: defaultdict[tuple[str, Grid], Profile] = defaultdict(Profile)
        self._disk: DiskCache | None = None
        if (folder := session.settings.cache) is not None:
            from tpusim.tf.host import disk_cache

            self._disk = disk_cache.DiskCache(Path(folder), graph, session.machine.ledger.note)

    def note_ops(self, cluster: Cluster) -> None:
        """Report the cluster's ops as placed on a core."""
        own = (node for node in cluster.function.nodes if node.op != "XlaHostCompute")
        ops = {node.op for each in (cluster.function, *reachable_functions(own, self._graph)) for node in each.nodes}
        self._state.placement["core"] |= ops - {"_Arg", *self._graph.functions}

    def count_execution(self, cluster: Cluster) -> None:
        name = cluster.function.name, cluster.grid
        profile, compilations = self._profiles[name], len(self._compiled.get(name, ()))
        if profile.count_execution(compilations):
            finding = megamorphic(cluster.place, compilations, profile.executions, is_lazy=cluster.is_lazy)
            self._session.machine.ledger.note(finding)

    def request(self, cluster: Cluster, arguments: Sequence[Argument]) -> bool:
        """Count an execution, and compile unless a lazy cluster should wait. Says whether it is now compiled."""
        self.count_execution(cluster)
        name, key = (cluster.function.name, cluster.grid), _key(arguments)
        if key not in self._compiled.get(name, ()):
            if cluster.is_lazy and not self._profiles[name].wants_lazily(key):
                return False
            self.compile(cluster, arguments)
            self.note_ops(cluster)
        return True

    def compile_replicas(self, cluster: Cluster, signatures: Sequence[Sequence[Argument]]) -> list[Compiled]:
        """A TPU runs one padded program and masks it. Here replicas with other true sizes get their own variant."""
        sizes = [_true_sizes(cluster, arguments) for arguments in signatures]
        distinct = dict(zip(sizes, signatures, strict=True)) if cluster.sizes else {(): signatures[0]}
        variants = {each: self.compile(cluster, arguments) for each, arguments in distinct.items()}
        if len(variants) > 1 and len(set(map(_meetings, variants.values()))) > 1:
            variants = {each: self.compile(cluster, arguments, lockstep=False) for each, arguments in distinct.items()}
            _check_collectives(cluster, list(variants.values()))
        return [variants[each] for each in sizes]

    def compile(self, cluster: Cluster, arguments: Sequence[Argument], *, lockstep: bool = True) -> Compiled:
        name = cluster.function.name, cluster.grid
        if self._shared is not None and name not in self._compiled:
            contents = fingerprint(cluster.function, self._graph), cluster.grid
            self._compiled[name] = self._shared.setdefault(contents, {})
        known = self._compiled.setdefault(name, {})
        variant = _true_sizes(cluster, arguments), lockstep
        seen = _as_a_tpu_sees(cluster, arguments)
        key = _key(seen)
        if key not in known:
            theirs = self._state.tensorflow_kernels
            is_unrounded = theirs is not None and theirs.wants_full_precision()
            known[key] = {variant: self._build(cluster, arguments, lockstep, is_unrounded, is_first=True)}
            if is_unrounded:
                self._unrounded.add((name, key))
            self._session.compilations += 1
            signature = {node.name: describe(each) for node, each in zip(cluster.function.arguments, seen, strict=True)}
            if name in self._latest:
                self._session.machine.ledger.note(
                    recompilation(cluster.place, len(known), self._latest[name], signature)
                )
            self._latest[name] = signature
        if variant not in known[key]:
            known[key][variant] = self._build(cluster, arguments, lockstep, (name, key) in self._unrounded)
        return known[key][variant]

    def _build(
        self,
        cluster: Cluster,
        arguments: Sequence[Argument],
        lockstep: bool,
        is_unrounded: bool,
        *,
        is_first: bool = False,
    ) -> Compiled:
        grid, function = cluster.grid, cluster.function
        is_spread = is_partitioned(function, self._graph, grid)  # An entry has no room for its annotations.

        def lowered_for(given: Sequence[Argument]) -> Lowered:
            lower = partial(
                lower_function,
                self._graph,
                function,
                given,
                num_replicas=grid.replicas,
                num_cores_per_replica=grid.partitions,
            )
            return self._disk.lowered(function, grid, given, lower) if self._disk and not is_spread else lower()

        try:
            lowered = lowered_for(arguments)
        except CompileError as refusal:
            if 0 not in _true_sizes(cluster, arguments):
                raise
            lowered = lowered_for(_as_a_tpu_sees(cluster, arguments))  # An op that refuses an empty axis takes padding.
            for finding in refusal.findings:
                self._session.machine.ledger.note(on_padding(finding))
        if cluster.sizes and is_first:
            for finding in check_at_bounds(self._graph, function, _as_a_tpu_sees(cluster, arguments), grid):
                self._session.machine.ledger.note(finding)
        if is_unrounded:  # After the disk cache, so that one entry serves both settings.
            lowered = at_full_precision(lowered)
        if is_spread:
            return self._partitioned(cluster, lowered, lockstep)
        parts = partition(lowered.module, grid.partitions)
        executables = (self._session.compile(p.module, grid, lockstep=lockstep and len(parts) == 1) for p in parts)
        return Compiled(lowered, parts, tuple(executables))

    def _partitioned(self, cluster: Cluster, lowered: Lowered, lockstep: bool) -> Compiled:
        session, grid = self._session, cluster.grid
        replica = partition_replica(cluster.function, self._graph, lowered, grid, cluster.place)
        for finding in replica.findings:
            session.machine.ledger.note(finding)
        executable = session.compile(replica.parts[0].module, grid, lockstep=lockstep)
        if replica.unsplit and executable.memory.peak_bytes > session.tpu.chip.hbm_bytes:
            cause = (
                f"tpusim cannot tell whether {cluster.place} fits: its whole tensors do not. {replica.unsplit.cause}"
            )
            raise InputError(replace(replica.unsplit, cause=cause))
        return Compiled(lowered, replica.parts, (executable,) * grid.partitions)


def _key(arguments: Sequence[Argument]) -> tuple[object, ...]:
    return tuple(each.type if each.value is None else hash_arrays([each.value]) for each in arguments)


def _as_a_tpu_sees(cluster: Cluster, arguments: Sequence[Argument]) -> list[Argument]:
    return [Argument(each.type) if i in cluster.sizes else each for i, each in enumerate(arguments)]


def _true_sizes(cluster: Cluster, arguments: Sequence[Argument]) -> tuple[int, ...]:
    return tuple(int(size) for index in sorted(cluster.sizes) if (size := arguments[index].value) is not None)


def _meetings(compiled: Compiled) -> tuple[str, ...]:
    return tuple(exchange.signature for executable in compiled.executables for exchange in executable.exchanges)


def _check_collectives(cluster: Cluster, variants: Sequence[Compiled]) -> None:
    def spans_replicas(exchange: Exchange) -> bool:
        return any(len({member // cluster.grid.partitions for member in group}) > 1 for group in exchange.groups)

    exchanges = ([each for x in v.executables for each in filter(spans_replicas, x.exchanges)] for v in variants)
    for first, *others in zip(*exchanges, strict=False):
        if any(other.place == first.place and other.signature != first.signature for other in others):
            raise RuntimeFault(
                f"In {cluster.place}, the replicas' batches differ in size, and so do the values that they bring to "
                f"{first.place}. A TPU would exchange their padding too, without a message.",
                remedy="batch with drop_remainder=True, or reduce over the batch before the collective.",
                places=[cluster.place, first.place],
            )


def describe(argument: Argument) -> str:
    if argument.value is None:
        return str(argument.type or "uninitialised")
    return f"the constant {np.array2string(argument.value, threshold=_SHOWN_VALUES_MAX)}"
