"""The scenario API: write a replicated step with NumPy's functions, and run it as the graph TensorFlow would build."""

from tpusim.frontends.scenario.collectives import (
    all_to_all,
    collective_permute,
    cross_replica_sum,
    logical_core,
    replica_id,
)
from tpusim.frontends.scenario.control_flow import cond, switch, while_loop
from tpusim.frontends.scenario.feeds import infeed, outfeed
from tpusim.frontends.scenario.host import host_assert, host_print, outside_compilation
from tpusim.frontends.scenario.looping import sparse_core
from tpusim.frontends.scenario.step import Step, replicate
from tpusim.frontends.scenario.tensor import Tensor
from tpusim.frontends.scenario.values import TensorSpec
from tpusim.frontends.scenario.variable import Variable

__all__ = [
    "Step",
    "Tensor",
    "TensorSpec",
    "Variable",
    "all_to_all",
    "collective_permute",
    "cond",
    "cross_replica_sum",
    "host_assert",
    "host_print",
    "infeed",
    "logical_core",
    "outfeed",
    "outside_compilation",
    "replica_id",
    "replicate",
    "sparse_core",
    "switch",
    "while_loop",
]
