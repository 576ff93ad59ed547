"""Replica groups, from each of the four forms that a file may hold them in."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpusim.channels.faults import InputError
from tpusim.devices.hlo.types import Array

MAX_DEVICES = 2**20


def read_groups(instruction: Any) -> tuple[tuple[int, ...], ...]:
    try:
        if instruction.HasField("iota_collective_device_list"):
            iota = instruction.iota_collective_device_list
            ids = _iota(iota.iota_reshape_dims, iota.iota_transpose_perm)
            groups = ids.reshape(iota.num_replica_groups, iota.num_devices_per_group).tolist()
        elif instruction.HasField("mesh_axes_replica_group_list"):
            groups = _mesh_groups(instruction.mesh_axes_replica_group_list).tolist()
        else:
            listed = instruction.collective_device_list.replica_groups or instruction.replica_groups
            groups = [group.replica_ids for group in listed]
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"its replica groups are inconsistent ({error})") from None
    members = [member for group in groups for member in group]
    if len(set(members)) != len(members) or min(members, default=0) < 0:
        raise InputError("its replica groups hold a negative or repeated id")
    return tuple(tuple(group) for group in groups if group)


def _iota(sizes: Sequence[int], permutation: Sequence[int]) -> Array:
    if not 0 < math.prod(sizes) <= MAX_DEVICES:
        raise ValueError(f"{math.prod(sizes)} devices, where the limit is {MAX_DEVICES}")
    return np.arange(math.prod(sizes)).reshape(tuple(sizes)).transpose(tuple(permutation)).reshape(-1)


def _mesh_groups(form: Any) -> Array:
    """A group is the devices that differ only along the named axes, or the named factors of axes."""
    mesh = form.mesh
    sizes = [axis.size for axis in mesh.axes]
    if mesh.device_ids:
        ids = np.array(mesh.device_ids)
    elif mesh.HasField("iota_transform"):
        ids = _iota(mesh.iota_transform.reshape_dims, mesh.iota_transform.transpose_perm)
    else:
        ids = _iota(sizes, range(len(sizes)))
    # A span (axis, before, through) is the factor of an axis between two products of its major factors.
    spans = []
    for ref in form.axes:
        axis, part = ref.mesh_axis_index, ref.sub_axis_info
        is_part = ref.HasField("sub_axis_info")
        spans.append((axis, part.pre_size, part.pre_size * part.size) if is_part else (axis, 1, sizes[axis]))
    factors: list[tuple[int, int, int]] = []
    for axis, size in enumerate(sizes):
        cuts = sorted({1, size, *(cut for span in spans if span[0] == axis for cut in span[1:])})
        factors += zip([axis] * len(cuts), cuts, cuts[1:], strict=False)
    shape = [through // before for _, before, through in factors]
    grouped = [factors.index(span) for span in spans if span[1] != span[2]]
    others = [index for index in range(len(factors)) if index not in grouped]
    return ids.reshape(shape).transpose(others + grouped).reshape(-1, math.prod(shape[index] for index in grouped))
