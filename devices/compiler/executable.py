"""Compiling an HLO module for a core."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tpusim.devices.compiler.pallas import KernelPlanner
from tpusim.devices.compiler.planner import Planner
from tpusim.devices.compiler.steps import Exchange, Plan, Stretch
from tpusim.devices.cost.compute import Cost
from tpusim.devices.cost.estimate import Prices
from tpusim.devices.cost.memory import Memory
from tpusim.devices.executors import jaxlib_client
from tpusim.devices.hardware.slices import Slice
from tpusim.devices.hlo.ir import PRODUCTS, Computation, Module
from tpusim.devices.hlo.likeness import structure
from tpusim.devices.hlo.loops import trip_count
from tpusim.devices.hlo.participants import Grid
from tpusim.devices.hlo.types import ArrayType, array_types

# Work is counted in array elements. Dispatching one instruction to NumPy costs about as much as this many:
_DISPATCH_WORK = 2_000
# XLA:CPU compiles an instruction in about the time that NumPy needs for half a million elements. A stretch goes to XLA
# if some twenty executions repay that, and if it is large enough to repay loading XLA at all.
_XLA_WORK_PER_INSTRUCTION = 25_000
_XLA_WORK_MIN = 5_000_000
_HEAVY_WORK_MIN = 500_000
_OPEN_TRIPS = 16  # Of a kernel's loop whose end is a value.
_BLAS_OPCODES = PRODUCTS | {"cholesky", "custom-call", "triangular-solve"}


@dataclass(frozen=True, eq=False)
class Executable:
    """A module planned for one grid of cores. Arguments and results are flat lists of arrays."""

    module: Module
    grid: Grid
    lockstep: bool
    plan: Plan
    memory: Memory
    stretches: tuple[Stretch, ...]
    exchanges: tuple[Exchange, ...]
    sent_keys: frozenset[str]
    received_keys: frozenset[str]
    result_types: tuple[ArrayType, ...]
    chosen_bytes: Mapping[int, int] = field(default_factory=dict)  # Of the results whose layouts the user chose.
    cores: tuple[int, ...] = ()  # Of all its participants, if they belong to several hosts.
    signals_others: bool = False  # From a Pallas kernel.
    tunes_convolutions: bool = True  # Or XLA:CPU picks their kernels, as it did for a recording of format 1.

    @staticmethod
    def outline(module: Module, grid: Grid, memory: Memory) -> "Executable":
        """One without its steps, which another process has planned."""
        results = tuple(array_types(module.entry.result_type))
        return Executable(module, grid, True, Plan((), {}, ()), memory, (), (), frozenset(), frozenset(), results)

    @cached_property
    def structure(self) -> int:
        return structure(self.module)

    @cached_property
    def is_heavy(self) -> bool:
        """Whether its time goes to large arrays. Otherwise cores on threads only fight over the interpreter lock."""
        return any(
            each.work >= _HEAVY_WORK_MIN and (each.executor == "xla" or _mean_size(each.computation) >= _DISPATCH_WORK)
            for each in self.stretches
        )

    @cached_property
    def uses_blas(self) -> bool:
        return any(not stretch.computation.opcodes.isdisjoint(_BLAS_OPCODES) for stretch in self.stretches)


def compile_module(
    module: Module,
    grid: Grid,
    tpu: Slice,
    *,
    executor: str,
    precision: str,
    lockstep: bool = True,
    has_run: bool = False,
    is_only_priced: bool = False,
) -> Executable:
    """`lockstep` is false where the cores of a launch run different modules.

    One that `has_run` is from a recording, which still replays once tpusim has learnt that a TPU refuses it.
    """
    if precision == "tpu":
        from tpusim.devices.compiler.precision import refuse_unsupported_types, round_like_tpu

        if not has_run:
            refuse_unsupported_types(module)

    def rounded(computation: Computation) -> Computation:
        return round_like_tpu(computation) if precision == "tpu" else computation

    def as_stretch(computation: Computation, cost: Cost, work: int | None = None) -> Stretch:
        work = _work(computation) if work is None else work
        return Stretch(computation, cost, _choose_executor(computation, work * grid.size, executor), work)

    def make_stretch(computation: Computation, cost: Cost) -> Stretch:
        return as_stretch(rounded(computation), cost, _work(computation))

    prices = Prices(module, tpu, grid)
    kernels = KernelPlanner(prices, tpu.chip, rounded, as_stretch, is_only_priced)
    planner = Planner(grid, prices, make_stretch, kernels.plan)
    plan = planner.plan(module.entry, lockstep)
    return Executable(
        module,
        grid,
        lockstep,
        plan,
        prices.memory,
        (*planner.stretches, *kernels.stretches),
        tuple(planner.exchanges),
        frozenset(planner.sent_keys),
        frozenset(planner.received_keys),
        tuple(array_types(module.entry.result_type)),
        signals_others=kernels.signals_others,
    )


def _work(computation: Computation) -> int:
    total = 0
    for instruction in computation.instructions:
        if instruction.opcode in ("while", "call"):
            trips = trip_count(computation, instruction) if instruction.opcode == "while" else 1
            total += (_OPEN_TRIPS if trips is None else trips) * sum(map(_work, instruction.called))
        elif instruction.opcode == "conditional":
            total += max(map(_work, instruction.called))
        elif instruction.opcode not in ("constant", "get-tuple-element", "parameter", "tuple"):
            total += _DISPATCH_WORK + sum(each.size for each in array_types(instruction.type))
    return total


def _mean_size(computation: Computation) -> float:
    types = (each.type for called in computation.reachable() for each in called.instructions)
    sizes = [each.size for each in types if isinstance(each, ArrayType)]
    return sum(sizes) / (len(sizes) or 1)


def _choose_executor(computation: Computation, work: int, wanted: str) -> str:
    """By the program alone: a timer would make the bits of a result depend on the machine's load."""
    if wanted == "auto":
        size = sum(len(each.instructions) for each in computation.reachable())
        repays = work >= max(_XLA_WORK_MIN, size * _XLA_WORK_PER_INSTRUCTION)
        wanted = "xla" if repays and jaxlib_client.is_available() else "numpy"
    if wanted == "numpy":
        return wanted
    from tpusim.devices.executors import xla

    return "xla" if xla.supports(computation) else "numpy"
