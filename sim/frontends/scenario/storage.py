"""Where a Variable's value lives: here until a step first uses it, and from then on in that step's simulator."""

from typing import TYPE_CHECKING, Any

from tpusim.channels.faults import InputError
from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.frontends.scenario.callback import refuse_inside_callback
from tpusim.frontends.scenario.feeds import placeholder
from tpusim.frontends.scenario.link import link_to
from tpusim.frontends.scenario.trace import claim_name, user_line
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Graph, Node, Ref, Shape
from tpusim.tf.graph.ops import make_node
from tpusim.tf.host.state import HostState

if TYPE_CHECKING:
    from tpusim.runtime.session import Session
    from tpusim.runtime.simulator import Simulator


def _forget_copies(session: "Session", name: str) -> None:
    if not session.harness.on_result:  # Exploring compares every variable's last value.
        session.state(HostState).variables.forget(name)


class Storage:
    def __init__(self, value: Array, is_on_host: bool) -> None:
        self.type = ArrayType.of(value)
        self.is_on_host = is_on_host
        self.name = ""
        self._simulator: Simulator | None = None
        # A value that the simulator has yet to be given.
        self._pending: Array | None = value
        # How many copies, from replica 0 up, are current. Steps with different numbers of replicas may take turns.
        self._copies = 0
        self._graphs: dict[tuple[str, int], Graph] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A callback's closure may hold a variable, and must not take the simulator along to the host's process."""
        return vars(self) | {"_simulator": None, "_pending": None, "_graphs": {}}

    def bind(self, simulator: "Simulator") -> None:
        if self._simulator is None:
            self._simulator = simulator
            self.name = claim_name(simulator, "variable")
            link_to(simulator).release_with(self, _forget_copies, self.name)
        elif self._simulator is not simulator:
            raise InputError("it belongs to another simulator. Make a new Variable for this one")

    def handle(self, replica: int) -> Node:
        name = self.name if self.is_on_host else f"{self.name}/replica_{replica}"
        attrs = {"dtype": DType.of(self.type.dtype), "shape": Shape(self.type.shape), "shared_name": name.encode()}
        return make_node(name, "VarHandleOp", (), attrs)

    def read(self, replica: int) -> Array:
        refuse_inside_callback("read a Variable")
        if self._pending is not None:
            return self._pending
        if replica not in range(self._copies):
            raise InputError(f"{user_line()}: this variable has copies 0 to {self._copies - 1}, not {replica!r}.")
        if ("read", replica) not in self._graphs:
            handle = self.handle(replica)
            read = make_node("read", "ReadVariableOp", (Ref(handle.name),), {"dtype": handle.attrs["dtype"]})
            self._graphs["read", replica] = Graph((handle, read))
        assert self._simulator is not None
        return link_to(self._simulator).run(self._graphs["read", replica], {}, [Ref("read")])[0]

    def write(self, value: Array) -> None:
        refuse_inside_callback("assign a Variable")
        self._pending, self._copies = value, 0

    def prepare(self, replicas: int, will_change: bool) -> None:
        """Makes the copies current that a step with so many replicas is about to use."""
        wanted = 1 if self.is_on_host else replicas
        if self._copies < wanted:
            value = self.read(0)
            targets = [f"assign_{replica}" for replica in range(self._copies, wanted)]
            assert self._simulator is not None
            link_to(self._simulator).run(self._assignments(wanted), {"value": value}, [], targets)
            self._pending, self._copies = None, wanted
        if will_change:
            self._copies = wanted

    def _assignments(self, copies: int) -> Graph:
        if ("assign", copies) not in self._graphs:
            nodes = [placeholder("value", self.type)]
            for replica in range(copies):
                handle = self.handle(replica)
                inputs, attrs = (Ref(handle.name), Ref("value")), {"dtype": handle.attrs["dtype"]}
                nodes += [handle, make_node(f"assign_{replica}", "AssignVariableOp", inputs, attrs)]
            self._graphs["assign", copies] = Graph(tuple(nodes))
        return self._graphs["assign", copies]
