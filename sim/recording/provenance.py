"""What a recording says of the machine that made it: versions, and no paths."""

import platform
from functools import cache

from tpusim.devices.hlo.ir import Module
from tpusim.devices.hlo.wire import messages
from tpusim.devices.hlo.writer import serialize_module


@cache
def software() -> str:
    """All that the bits of a result depend on, as far as it has a name."""
    from importlib.metadata import distributions

    installed = {name: next(iter(distributions(name=name)), None) for name in ("tpusim", "numpy", "jaxlib")}
    return ", ".join([*(f"{name} {each.version}" for name, each in installed.items() if each), platform.machine()])


def portable_module(module: Module) -> bytes:
    proto = messages().Module.FromString(serialize_module(module))
    for computation in proto.computations:
        for instruction in computation.instructions:
            metadata = instruction.metadata
            metadata.source_file = metadata.source_file.replace("\\", "/").rpartition("/")[2]
    data: bytes = proto.SerializeToString(deterministic=True)
    return data
