"""Noticing that an actor or its node is lost, whichever one the run is waiting for."""

import atexit
import textwrap
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError, RayTaskError

from tpusim.channels.faults import DeviceLost, Fault, InputError
from tpusim.channels.waits import name_cores
from tpusim.devices.actors.liveness import LOOK_SECONDS, SILENT_LOOKS, STOPPED_LOOKS, Daemon, Trouble, stopped_among
from tpusim.devices.actors.placement import Placement

_SLOW_LOOKS = 3  # After this many with no answer, it pays to ask another node what its process is doing.
_VERDICT_SECONDS = 30
_REASON_WIDTH = 300
REMEDIES = {
    Trouble.DIED: "check whether that machine was stopped or ran out of memory, and run again.",
    Trouble.STOPPED: "find what suspended it, such as a job scheduler or `kill -STOP`, and run again.",
    Trouble.SILENT: "check whether that machine is frozen or off the network, and run again.",
}


@dataclass(eq=False)
class _Watched:
    actor: Any
    station: int
    node: str
    hosts: Sequence[int]
    cores: Sequence[int]
    ping: Any
    pid: int | None = None
    waited_looks: int = 0
    stopped_looks: int = 0
    unreachable_looks: int = 0


class _Cause(NamedTuple):
    trouble: Trouble
    detail: str
    is_of_node: bool = False


class Loss(NamedTuple):
    lost: DeviceLost
    noticed_at: float

    def fault(self) -> DeviceLost:
        return self.lost.copy()


def _describe(causes: dict[_Watched, _Cause]) -> DeviceLost:
    """A node's trouble comes first, since it explains what became of its actors."""
    trouble, detail, is_of_node = max(causes.values(), key=lambda cause: cause.is_of_node)
    lost = [each for each, cause in causes.items() if cause.trouble is trouble]
    hosts = sorted(host for each in lost for host in each.hosts)
    cores = sorted(core for each in lost for core in each.cores)
    names = [name_cores(hosts).replace("core", "host")] if hosts else []
    devices = " and ".join([*names, name_cores(cores)] if cores else names)
    nodes = ", ".join(dict.fromkeys(each.node[:8] for each in lost))
    if is_of_node and trouble is not Trouble.DIED:
        what = f"The raylet of Ray node {nodes}, which runs {devices}, {trouble.value}."
    else:
        what = f"The process{'es' * (len(lost) > 1)} of {devices} {trouble.value}, on Ray node {nodes}."
    return DeviceLost(what, remedy=REMEDIES[trouble], details=[detail])


class Lookout:
    """An actor that sees the processes of a node other than host 0's."""

    def stopped_among(self, pids: Sequence[int]) -> set[int]:
        return stopped_among(pids)


class _Node:
    def __init__(self, placement: Placement, station: int) -> None:
        self._placement, self._station = placement, station
        self.is_own = placement.nodes[station] == placement.nodes[0]
        self.address = placement.raylets[station]
        self.raylet = Daemon(self.address)
        self._lookout: Any = None
        self._asked: Any = None

    def find_stopped(self, watched: Sequence[_Watched]) -> set[int] | None:
        """None while it is not known."""
        if self.is_own:
            return stopped_among(each.pid for each in watched if each.pid and each.waited_looks)
        if not (pids := [each.pid for each in watched if each.pid and each.waited_looks >= _SLOW_LOOKS]):
            return set()
        stopped = None
        if self._asked:
            if not ray.wait([self._asked], timeout=0)[0]:
                return None
            with suppress(RayError):
                stopped = ray.get(self._asked)
        self._lookout = self._lookout or self._placement.start(Lookout, self._station)
        self._asked = self._lookout.stopped_among.remote(pids)
        return stopped


class Watch:
    """Every actor has one ping outstanding. A dead actor's fails. A busy actor's stays open, and so does a suspended
    one's, so only the state of its process tells those two apart."""

    def __init__(self, placement: Placement) -> None:
        self.loss: Loss | None = None
        self._placement = placement
        self._watched: list[_Watched] = []
        self._nodes: dict[str, _Node] = {}
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tpusim-watch", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Before Ray shuts down under it.

    def add(self, actor: Any, station: int, *, hosts: Sequence[int] = (), cores: Sequence[int] = ()) -> None:
        """The first ping goes ahead of any work, and its answer tells which process to look at."""
        node = self._placement.nodes[station]
        self._watched.append(_Watched(actor, station, node, hosts, cores, actor.process.remote()))

    def get(self, reference: Any) -> Any:
        """`ray.get`, but it raises DeviceLost once any actor is lost."""
        while True:
            self.check()
            try:
                return ray.get(reference, timeout=LOOK_SECONDS / 2)
            except RayError as error:
                cause: BaseException = error
                while isinstance(cause, RayTaskError):
                    cause = cause.cause
                if isinstance(cause, Fault | InputError):
                    raise cause from None
                if isinstance(cause, GetTimeoutError):
                    continue
                if not isinstance(cause, RayError):
                    raise cause from error
                # The error may come from a live actor that needed a lost one, so it does not say which was lost.
                self._ended.wait(_VERDICT_SECONDS)
                if not self.loss:
                    remedy, details = REMEDIES[Trouble.SILENT], [_reason(cause)]
                    lost = DeviceLost("Ray lost a call between two actors.", remedy=remedy, details=details)
                    self.loss = Loss(lost, time.monotonic())

    def check(self) -> None:
        if self.loss:
            raise self.loss.fault()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        causes: dict[_Watched, _Cause] = {}
        while not causes and not self._ended.wait(LOOK_SECONDS):
            causes = self._look()
        if not self._ended.wait(LOOK_SECONDS):  # The actors of a node, or of a host, are not lost at one instant.
            causes |= self._look()
        if causes:
            self.loss = Loss(_describe(causes), time.monotonic())
        self._ended.set()
        for node in self._nodes.values():
            node.raylet.close()

    def _look(self) -> dict[_Watched, _Cause]:
        watched = self._watched.copy()
        causes = self._ping(watched)
        by_node: dict[str, list[_Watched]] = {}
        for each in watched:
            by_node.setdefault(each.node, []).append(each)
        for name, there in by_node.items():
            if name not in self._nodes:
                self._nodes[name] = _Node(self._placement, there[0].station)
            node = self._nodes[name]
            trouble = node.raylet.look()
            if node.is_own:  # The caller watches this raylet, which Ctrl-Z may have suspended along with it.
                trouble = None
            if not trouble and node.raylet.is_doubtful and any(each in causes for each in there):
                trouble = Trouble.SILENT  # Ray gave the node up first, and calls its actors dead.
            if trouble:
                cause = _Cause(trouble, "That node's raylet was at {}:{}.".format(*node.address), is_of_node=True)
                causes |= dict.fromkeys(there, cause)
            elif (stopped := node.find_stopped(there)) is not None:
                for each in there:
                    each.stopped_looks = each.stopped_looks + 1 if each.pid in stopped else 0
                    if each.stopped_looks >= STOPPED_LOOKS:
                        causes[each] = _Cause(Trouble.STOPPED, f"Process {each.pid} is in the stopped state.")
        return causes

    def _ping(self, watched: Sequence[_Watched]) -> dict[_Watched, _Cause]:
        pings, causes = [each.ping for each in watched], {}
        answered = set(ray.wait(pings, num_returns=len(pings), timeout=0)[0]) if pings else set()
        for each in watched:
            each.waited_looks += 1
            if each.ping in answered:
                try:
                    each.pid = ray.get(each.ping).pid
                    each.waited_looks = each.unreachable_looks = 0
                except ActorUnavailableError:  # Ray does not know yet whether it is dead.
                    each.unreachable_looks += 1
                except RayError as error:
                    causes[each] = _Cause(Trouble.DIED, _reason(error))
                    continue
                each.ping = each.actor.process.remote()
            if each.unreachable_looks > SILENT_LOOKS:
                causes[each] = _Cause(Trouble.SILENT, "Ray cannot reach it.")
        return causes


def _reason(error: BaseException) -> str:
    return f"Ray says: {textwrap.shorten(str(error).strip().splitlines()[-1], _REASON_WIDTH)}"
