"""Room on a Ray cluster for one simulator: a placement group with a bundle for each station."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tpusim.channels.faults import DeviceLost, InputError
from tpusim.devices.actors.liveness import Address
from tpusim.devices.actors.packing import Packing

# A core is idle most of the time, and a laptop has fewer CPUs than a slice has cores. So a bundle claims the least
# that Ray can count, which still keeps it off nodes without CPUs. The caller's node may well be one of those.
_BUNDLE, _FIRST_BUNDLE = {"CPU": 0.0001}, {"memory": 1.0}
_PLACEMENT_SECONDS = 30
_PROCESS_BYTES = 100 << 20


@dataclass(frozen=True)
class Placement:
    packing: Packing
    group: Any
    nodes: tuple[str, ...]  # By station.
    raylets: tuple[Address, ...]  # Likewise.
    memory_bytes: float  # Of those nodes together.
    environment: Mapping[str, str] | None = None  # The caller's, if every host is on its machine.

    def start(self, actor_class: type, station: int, *arguments: object, **options: int) -> Any:
        """The actor belongs to the calling process, and dies with it or with the placement group."""
        strategy = PlacementGroupSchedulingStrategy(self.group, station)
        remote: Any = ray.remote(actor_class)
        return remote.options(num_cpus=0, scheduling_strategy=strategy, **options).remote(*arguments)

    def check_room(self, processes: int) -> None:
        if (most := int(self.memory_bytes // _PROCESS_BYTES)) < processes:
            raise InputError(
                f"This run would take {processes} processes, and the memory of its Ray nodes holds about {most}. "
                "Put more cores in each with --cores-per-actor."
            )


def raylet_address(node: Mapping[str, Any]) -> Address:
    """Of an entry of `ray.nodes()`."""
    return node["NodeManagerAddress"], node["NodeManagerPort"]


@contextmanager
def reserved(packing: Packing, ask_head: Callable[[Callable[[], Any]], Any]) -> Iterator[Placement]:
    """Host 0 is on this node, where the user's files are. The other stations are spread over the cluster.

    `ask_head` makes each call that would wait for ever for a lost head, and raises DeviceLost instead.
    """
    others, here = packing.num_stations - 1, ray.get_runtime_context().get_node_id()
    bundles, labels = [_FIRST_BUNDLE, *[_BUNDLE] * others], [{"ray.io/node-id": here}, *[{}] * others]
    group = ask_head(lambda: placement_group(bundles, "SPREAD", bundle_label_selector=labels))
    try:
        if not any(ask_head(lambda: group.wait(1)) for _ in range(_PLACEMENT_SECONDS)):
            raise InputError(
                f"The Ray cluster had no room for the hosts of {packing.tpu.name} in {_PLACEMENT_SECONDS} seconds. "
                "Other jobs hold all its CPUs or this node's memory: wait for them, or add a node."
            )
        table = ask_head(lambda: placement_group_table(group))
        nodes = tuple(node for _, node in sorted(table["bundles_to_node_id"].items()))
        known = {node["NodeID"]: node for node in ask_head(ray.nodes)}
        memory = sum(known[node]["Resources"].get("memory", 0) for node in set(nodes))
        yield Placement(packing, group, nodes, tuple(raylet_address(known[node]) for node in nodes), memory)
    finally:
        if ray.is_initialized():
            with suppress(DeviceLost):
                ask_head(lambda: remove_placement_group(group))
