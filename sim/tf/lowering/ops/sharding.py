"""Cutting a tensor into the tiles that a replica's cores would hold, and joining them."""

import itertools
import math
from collections.abc import Sequence

from tpusim.devices.builder.arrays import concatenate, pad, require_same_shape, take_ranges
from tpusim.devices.builder.ops import Op
from tpusim.tf.lowering.ops.variables import assign, read
from tpusim.tf.lowering.rules import Call, Family, require
from tpusim.tf.lowering.values import Variable

family = Family("Tiles")
manual = Family("Manual sharding", on_host=False)


def _tiling(c: Call, counts: Sequence[int], rank: int) -> Sequence[int]:
    """The padding at the end of each axis."""
    paddings: Sequence[int] = c["paddings"] or (0,) * rank
    require(len(counts) == len(paddings) == rank, f"it needs a count and a padding for each of {rank} axes")
    require(
        min(counts, default=1) > 0 <= min(paddings, default=0), "counts must be positive, and paddings not negative"
    )
    require(math.prod(counts) == c["N"], f"the counts {list(counts)} make {math.prod(counts)} tiles, not {c['N']}")
    return paddings


@family("XlaSplitND")
def split(c: Call, x: Op) -> list[Op]:
    """Tiles come in row-major order."""
    counts = c["num_splits"]
    paddings = _tiling(c, counts, x.rank)
    x = pad(x, [(0, padding, 0) for padding in paddings]) if any(paddings) else x
    axes = []
    for size, count in zip(x.shape, counts, strict=True):
        require(size % count == 0, f"{x.type} does not divide into {list(counts)} tiles", "pad it")
        axes.append([range(tile * size // count, (tile + 1) * size // count) for tile in range(count)])
    return [take_ranges(x, ranges) for ranges in itertools.product(*axes)]


@family("XlaConcatND")
def join(c: Call, *tiles: Op) -> Op:
    require_same_shape(*tiles)
    counts, parts = c["num_concats"], list(tiles)
    paddings = _tiling(c, counts, tiles[0].rank)
    for axis, count in reversed(list(enumerate(counts))):
        parts = [concatenate(parts[start : start + count], axis) for start in range(0, len(parts), count)]
    (whole,) = parts
    sizes = [size - padding for size, padding in zip(whole.shape, paddings, strict=True)]
    require(min(sizes, default=0) >= 0, f"the paddings {list(paddings)} are larger than {whole.type}")
    return take_ranges(whole, list(map(range, sizes))) if any(paddings) else whole


@family("ReadVariableXlaSplitND", variables=1)
def read_tiles(c: Call, variable: Variable) -> list[Op]:
    return split(c, read(c, variable))


@family("AssignVariableXlaConcatND", variables=1)
def assign_tiles(c: Call, variable: Variable, *tiles: Op) -> None:
    assign(c, variable, join(c, *tiles))


@manual("XlaSpmdFullToShardShape", "XlaSpmdShardToFullShape")
def whole_shard(c: Call, x: Op) -> Op:
    require(
        c.program.num_cores_per_replica == 1,
        "it has each core of a replica work on a shard of its own, and tpusim does not model manual sharding",
        "write the step for the whole tensor and annotate it with XlaSharding, or use one core per replica",
    )
    full = c.get("full_shape")
    require(full is None or full.admits(x.shape), f"one core holds all of {full}, but its shard is {x.type}")
    return x
