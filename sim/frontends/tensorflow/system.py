"""The slice, as TensorFlow's resolver and TPU initialisation describe one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from tpusim.channels.faults import InputError
from tpusim.devices.hardware.slices import Slice
from tpusim.support.patching import replacing
from tpusim.tf import private
from tpusim.tf.passes.assignment import in_host_order, serialized_topology
from tpusim.tf.private import devices


@contextmanager
def standing_in(tpu: Slice) -> Iterator[None]:
    with ExitStack() as stack:
        topology = tf.tpu.experimental.Topology(serialized_topology(tpu))
        stack.enter_context(devices.standing_in_for_system(_metadata(tpu), topology))
        stack.enter_context(devices.finding_copies_by_device(topology))
        stack.enter_context(private.watching_sessions(_refuse_session))
        for config in (tf.config, tf.compat.v1.config, tf.compat.v2.config):
            for name in ("experimental_connect_to_cluster", "experimental_connect_to_host"):
                stack.enter_context(replacing(config, name, lambda *args, **kwargs: None))
        yield


def _refuse_session(graph: Any) -> None:
    if any(op.type in ("ConfigureDistributedTPU", "TPUReplicateMetadata") for op in graph.get_operations()):
        raise InputError(
            f"{private.calling_line()} runs a graph for a TPU in a TensorFlow 1 Session, which is not simulated. Trace "
            "it in a tf.function, or save it with tf.io.write_graph and give that file to `tpusim run`."
        )


def _metadata(tpu: Slice) -> Any:
    def device(host: int, kind: str, index: int, memory: int) -> SimpleNamespace:
        name = f"/job:localhost/replica:0/task:{host}/device:{kind}:{index}"
        return SimpleNamespace(name=name, device_type=kind, memory_limit_bytes=memory, incarnation=0)

    cores = [device(each.host, "TPU", each.ordinal, tpu.chip.hbm_bytes) for each in in_host_order(tpu)]
    hosts = [device(host, "CPU", 0, 0) for host in range(tpu.num_hosts)]
    return tf.tpu.experimental.TPUSystemMetadata(
        len(cores), len(hosts), len(cores) // len(hosts), None, (*hosts, *cores)
    )
