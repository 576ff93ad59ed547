"""A step is compiled for the true sizes of its batches, but a TPU knows only their bounds."""

from collections.abc import Sequence
from dataclasses import replace

from tpusim.channels.faults import CompileError
from tpusim.channels.findings import Code, Finding
from tpusim.devices.hlo.participants import Grid
from tpusim.tf.graph.ir import Function, Graph
from tpusim.tf.lowering.function import Argument, lower_function

_REMEDY = "give the inputs static shapes, as batching with drop_remainder=True does"


def check_at_bounds(graph: Graph, function: Function, arguments: Sequence[Argument], grid: Grid) -> list[Finding]:
    """The sizes among `arguments` have no value. Refuses what XLA then would, and warns of what it might."""
    try:
        lower_function(
            graph,
            function,
            arguments,
            num_replicas=grid.replicas,
            num_cores_per_replica=grid.partitions,
            asks_tensorflow=False,
        )
    except CompileError as error:
        if refused := [each for each in error.findings if each.code == Code.DYNAMIC_SIZE]:
            raise CompileError(*(replace(each, remedy=f"{_REMEDY}, or {each.remedy}") for each in refused)) from None
        return [_warning(each) for each in error.findings if each.code == Code.DISPUTED_SIZE]
    return []


def on_padding(refusal: Finding) -> Finding:
    """For what an op refused of an empty batch."""
    return Finding(
        "dynamic_batch",
        f"A replica's batch is empty, so it ran on padding, as on a TPU. An element that it takes from the batch is "
        f"padding too. With the empty batch itself: {refusal.cause}",
        remedy=f"guard that work with `tf.cond` on the batch's size, or {_REMEDY}.",
        places=refusal.places,
    )


def _warning(refusal: Finding) -> Finding:
    return Finding(
        "dynamic_batch",
        f"{refusal.places[0]} takes its shape from a batch whose size is known only at run time. That works here, but "
        "a TPU may refuse it: its XLA kernel needs a constant shape.",
        remedy=f"{_REMEDY}.",
        places=refusal.places,
    )
