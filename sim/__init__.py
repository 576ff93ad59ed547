"""Run a TPU program without a TPU, split between host and cores as the real system splits it.

Only the names here are public. docs/reference.md and docs/scenarios.md describe them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpusim.api import compile, diff, estimate, explore, replay, run
    from tpusim.channels.faults import (
        ChannelError,
        CompileError,
        Deadlock,
        DeviceLost,
        Fault,
        InputError,
        OutOfMemory,
        RuntimeFault,
    )
    from tpusim.channels.findings import Finding
    from tpusim.frontends.frameworks import simulate_jax, simulate_tensorflow
    from tpusim.frontends.scenario import (
        Step,
        Tensor,
        TensorSpec,
        Variable,
        all_to_all,
        collective_permute,
        cond,
        cross_replica_sum,
        host_assert,
        host_print,
        infeed,
        logical_core,
        outfeed,
        outside_compilation,
        replica_id,
        replicate,
        sparse_core,
        switch,
        while_loop,
    )
    from tpusim.report.estimate import Estimate
    from tpusim.report.report import Report
    from tpusim.runtime.simulator import Simulator
else:
    # A name is loaded on first use, because pytest imports this package in every project. The lightest come first.
    _HOMES = (
        "channels.findings",
        "channels.faults",
        "report.report",
        "report.estimate",
        "runtime.simulator",
        "api",
        "frontends.frameworks",
        "frontends.scenario",
    )

    def __getattr__(name):
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f"tpusim.{home}"), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module 'tpusim' has no attribute '{name}'")

    def __dir__():
        return __all__


__all__ = [
    "ChannelError",
    "CompileError",
    "Deadlock",
    "DeviceLost",
    "Estimate",
    "Fault",
    "Finding",
    "InputError",
    "OutOfMemory",
    "Report",
    "RuntimeFault",
    "Simulator",
    "Step",
    "Tensor",
    "TensorSpec",
    "Variable",
    "all_to_all",
    "collective_permute",
    "compile",
    "cond",
    "cross_replica_sum",
    "diff",
    "estimate",
    "explore",
    "host_assert",
    "host_print",
    "infeed",
    "logical_core",
    "outfeed",
    "outside_compilation",
    "replay",
    "replica_id",
    "replicate",
    "run",
    "simulate_jax",
    "simulate_tensorflow",
    "sparse_core",
    "switch",
    "while_loop",
]
