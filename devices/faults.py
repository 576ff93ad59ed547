"""Faults of a program on a device, and input that cannot be used at all."""

from tpusim.channels.faults import Fault


class CompileError(Fault):
    """The program would not compile for a TPU."""

    status = "compile_error"


class OutOfMemory(Fault):
    """The program does not fit in a core's HBM."""

    status = "out_of_memory"


class RuntimeFault(Fault):
    """An op failed on the values that it was given."""

    status = "runtime_error"


class DeviceLost(Fault):
    """The process behind a host or core died."""

    status = "device_lost"


class Unverified(Fault):
    """Nothing was found wrong, but something that matters could not be checked."""

    status = "unverified"


class InputError(ValueError):
    """A file, flag or argument cannot be used, so nothing was simulated. The message names the cause."""


def endless_loop(device: str, place: str, limit: int) -> RuntimeFault:
    return RuntimeFault(
        f"{device} passed the limit of {limit:,} loop iterations at {place}, so the loop may never end.\n"
        "  fix: check its condition, or raise --max-iterations."
    )
