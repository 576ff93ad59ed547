"""The slice, as TensorFlow's resolver and TPU initialisation describe one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tpusim.devices.hardware.slices import Slice
from tpusim.frontends.tensorflow.memory import Memory
from tpusim.runtime.session import Session
from tpusim.support.patching import replacing
from tpusim.tf.passes.assignment import serialized_topology
from tpusim.tf.private import copies, homes, system


@contextmanager
def standing_in(tpu: Slice) -> Iterator[None]:
    with ExitStack() as stack:
        topology = _topology(tpu)
        stack.enter_context(system.standing_in_for_system(_metadata(tpu), topology))
        stack.enter_context(copies.finding_copies_by_device(topology))
        for config in (tf.config, tf.compat.v1.config, tf.compat.v2.config):
            for name in ("experimental_connect_to_cluster", "experimental_connect_to_host"):
                stack.enter_context(replacing(config, name, lambda *args, **kwargs: None))
        yield


@contextmanager
def naming_devices(session: Session) -> Iterator[None]:
    """Tensors and variables name their TPU, and count towards its memory."""
    memory, topology = Memory(session), _topology(replace(session.tpu, num_slices=1))
    with (
        homes.naming_devices(topology, memory.claim, memory.lacks),
        system.answering_for_memory(memory.info, memory.reset),
    ):
        yield


def _topology(tpu: Slice) -> Any:
    return tf.tpu.experimental.Topology(serialized_topology(tpu))


def _metadata(tpu: Slice) -> Any:
    per_host = tpu.num_devices // tpu.num_hosts
    of_a_host = [
        ("CPU", 0, 0),
        *(("TPU", index, tpu.chip.hbm_bytes) for index in range(per_host)),
        ("TPU_SYSTEM", 0, 0),
    ]
    devices = tuple(system.device_attributes(host, *each) for host in range(tpu.num_hosts) for each in of_a_host)
    return tf.tpu.experimental.TPUSystemMetadata(tpu.num_devices, tpu.num_hosts, per_host, None, devices)
