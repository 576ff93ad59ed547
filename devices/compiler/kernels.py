"""Stretches, compiled for the executors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from tpusim.devices.compiler.executable import Executable
from tpusim.devices.compiler.steps import Stretch
from tpusim.devices.executors import numpy as numpy_executor
from tpusim.devices.executors.allocator import keep_freed_memory
from tpusim.devices.hlo.ir import Instruction
from tpusim.devices.hlo.types import Array

Kernel: TypeAlias = Callable[[Sequence[Array]], Any]
Kernels: TypeAlias = dict[Stretch, Kernel]
Watch: TypeAlias = Callable[[str, Instruction, str], None]


def export_machine_code(executable: Executable) -> dict[int, bytes]:
    """Of its XLA stretches, by position. It spares other processes on this kind of CPU their compilation."""
    machine_code = {}
    for position, stretch in enumerate(executable.stretches):
        if stretch.executor == "xla":
            from tpusim.devices.executors import xla

            with suppress(xla.Uncompilable):  # NumPy runs the whole instruction set.
                machine_code[position] = xla.export_kernel(stretch.computation, executable.tunes_convolutions)
    return machine_code


def compile_kernels(
    executable: Executable, watch: Watch | None = None, machine_code: Mapping[int, bytes] | None = None
) -> Kernels:
    """Without a watch, any number of cores can share the result."""
    if executable.is_heavy:
        keep_freed_memory()
    if machine_code is None:
        machine_code = export_machine_code(executable)
    kernels: Kernels = {}
    for position, stretch in enumerate(executable.stretches):
        if position in machine_code:
            from tpusim.devices.executors import xla

            kernels[stretch] = xla.import_kernel(stretch.computation, machine_code[position])
        else:
            kernels[stretch] = numpy_executor.compile_computation(stretch.computation, watch)
    return kernels
