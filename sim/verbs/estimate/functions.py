"""Estimating a JAX function from abstract arguments. It is partitioned for a mesh, with no devices behind that."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from itertools import count
from types import SimpleNamespace
from typing import Any

import jax
from jax.experimental import mesh_utils

from tpusim.channels.faults import InputError
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.participants import Grid
from tpusim.devices.hlo.reader import parse_module
from tpusim.frontends.jax import attach
from tpusim.report.estimate import Estimate
from tpusim.runtime.engines import open_on_caller
from tpusim.runtime.harness import Harness
from tpusim.support.settings import Settings
from tpusim.verbs.estimate.modules import estimate_module


def estimate_function(
    function: Callable[..., Any], arguments: Sequence[Any], tpu: Slice, settings: Settings
) -> Estimate:
    # JAX starts a thread for each device, and one chip is enough for it to lower by the TPU's rules.
    one_chip = Slice(tpu.name, tpu.chip, (1, 1, 1))
    with closing(open_on_caller(settings, one_chip, Harness())) as engine, attach(engine.session):
        # Importing these is safe only once `attach` has checked JAX's version.
        from tpusim.frontends.jax.internals import partition_abstractly
        from tpusim.frontends.jax.transfers import expand_callbacks

        jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
        with _mesh_of(arguments):
            lowered = jitted.trace(*arguments).lower(lowering_platforms=("tpu",))
        partitioned, size, mesh_shape = partition_abstractly(lowered)
    if size > tpu.num_devices:
        raise InputError(f"{partitioned.name} is sharded over {size} devices, but {tpu.name} has {tpu.num_devices}.")
    module = parse_module(expand_callbacks(partitioned.hlo, partitioned.callbacks, count())[0])
    cores = _lay_out(mesh_shape, size, tpu)
    return estimate_module(module, partitioned.name, tpu, Grid(1, size), settings.precision, cores)


def _mesh_of(arguments: Sequence[Any]) -> Any:
    """The arguments' mesh, as the one that a bare PartitionSpec means, unless the caller has set one."""
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
    meshes = {each.mesh.abstract_mesh for each in shardings if isinstance(each, jax.NamedSharding)}
    is_wanted = len(meshes) == 1 and jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(meshes.pop()) if is_wanted else nullcontext()


def _lay_out(mesh_shape: Sequence[int], size: int, tpu: Slice) -> list[int] | None:
    """The device of each partition, as jax.make_mesh would choose them. None means in the order of their ids."""
    if size == 1 or not mesh_shape:
        return None
    kind = tpu.chip.device_kind
    devices = [
        SimpleNamespace(
            id=each.id,
            coords=each.coords,
            core_on_chip=each.core_on_chip,
            platform="tpu",
            device_kind=kind,
            process_index=0,
        )
        for each in tpu.devices[:size]
    ]
    try:
        mesh = mesh_utils.create_device_mesh(mesh_shape, devices, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError):  # The slice's first devices do not form a block.
        return None
    return [device.id for device in mesh.flat]
